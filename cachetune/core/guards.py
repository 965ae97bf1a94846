"""Guards: facts that a remembered launch depends on, cheap enough to check on every call.

The C dispatcher reads the same tuples.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Guard(NamedTuple):
    """A list's or a dict's item, or an object's attribute, is `expected`.

    With no name, `expected` is a list's length, or a tuple of the very objects that a container holds.
    """

    owner: Any
    name: Any
    expected: Any


NEVER = Guard([], None, 1)
"""For a fact that cannot be watched."""


def _read(owner: Any, name: Any) -> Any:
    if isinstance(owner, list):
        return owner[name] if name < len(owner) else None
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def watch(owner: Any, name: Any) -> Guard:
    """Holds while this item or attribute is the same object. A missing one counts as `None`."""
    if isinstance(owner, (dict, list)):
        return Guard(owner, name, _read(owner, name))
    inherited = getattr(type(owner), name, None) if isinstance(name, str) else None
    state: Any = getattr(owner, "__dict__", None)
    has_own = type(state) is dict and not hasattr(inherited, "__set__")
    plain_default = inherited is not None and not hasattr(inherited, "__get__")
    # An instance's own dict is quicker to read, and that is where an assignment shows.
    if has_own and (name in state or plain_default):
        return Guard(state, name, state.get(name))
    return Guard(owner, name, _read(owner, name))


def watch_length(items: list[Any]) -> Guard:
    return Guard(items, None, len(items))


def _contents(container: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(container, dict):
        return tuple(itertools.chain.from_iterable(dict.items(container)))
    return tuple(container)


def watch_contents(container: list[Any] | dict[Any, Any] | set[Any]) -> Guard:
    """Holds while it has the same objects in the same order."""
    return Guard(container, None, _contents(container))


def _holds(owner: Any, name: Any, expected: Any) -> bool:
    if name is not None:
        return _read(owner, name) is expected
    if isinstance(expected, int):
        return len(owner) == expected
    found = _contents(owner)
    return len(found) == len(expected) and all(map(operator.is_, found, expected))


def hold(guards: Iterable[Guard]) -> bool:
    return all(itertools.starmap(_holds, guards))


def _test(guard: Guard) -> tuple[str, tuple[Any, ...]]:
    """An expression that is true while the guard holds, and the values of its three names."""
    owner, name, expected = guard
    if name is not None and isinstance(owner, dict):
        return "{0}.get({1}) is {2}", guard
    if name is not None and not isinstance(owner, list):
        return "getattr({0}, {1}, None) is {2}", guard
    if name is None and isinstance(expected, int):
        return "len({0}) == {2}", guard
    if name is None and isinstance(owner, dict):
        same = "all(map(is_, {0}, {1})) and all(map(is_, {0}.values(), {2}))"
        return f"len({{0}}) == len({{1}}) and {same}", (owner, expected[::2], expected[1::2])
    if name is None:
        return "len({0}) == len({2}) and all(map(is_, {0}, {2}))", guard
    return "read({0}, {1}) is {2}", guard


@functools.lru_cache(maxsize=1024)
def _checker_maker(tests: tuple[str, ...]) -> Callable[..., Callable[[], bool]]:
    names = [(f"a{number}", f"b{number}", f"c{number}") for number in range(len(tests))]
    body = " and ".join(test.format(*three) for test, three in zip(tests, names, strict=True))
    parameters = ", ".join(itertools.chain.from_iterable(names))
    return eval(f"lambda {parameters}: lambda: {body or True}", {"is_": operator.is_, "read": _read})


def checker(guards: Iterable[Guard]) -> Callable[[], bool]:
    """Does what `hold` does as one expression, which is quicker, for guards that each launch checks."""
    tests = list(map(_test, guards))
    make = _checker_maker(tuple(expression for expression, _ in tests))
    return make(*(value for _, values in tests for value in values))
