"""Guards: facts that a remembered launch depends on, cheap enough to check on every call.

The C dispatcher reads the same tuples.
"""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Guard(NamedTuple):
    """A dict's item, or an object's attribute, is `expected`.

    With no name, `expected` is a list's length, or a tuple of the very objects that a container holds.
    """

    owner: Any
    name: Any
    expected: Any


NEVER = Guard([], None, 1)
"""For a fact that cannot be watched."""

_MOST_SPELT_OUT = 32
_ABSENT = object()


def _read(owner: Any, name: Any) -> Any:
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def watch(owner: Any, name: Any) -> Guard:
    """Holds while this item or attribute is the same object. A missing one counts as `None`."""
    if isinstance(owner, dict):
        return Guard(owner, name, _read(owner, name))
    inherited = getattr(type(owner), name, _ABSENT)
    state: Any = getattr(owner, "__dict__", None)
    has_own = type(state) is dict and not hasattr(inherited, "__set__")
    plain_default = inherited is not _ABSENT and not hasattr(inherited, "__get__")
    # An instance's own dict is quicker to read, and that is where an assignment shows.
    if has_own and (name in state or plain_default):
        return Guard(state, name, state.get(name))
    return Guard(owner, name, _read(owner, name))


def watch_length(items: list[Any]) -> Guard:
    return Guard(items, None, len(items))


def _contents(container: Iterable[Any]) -> tuple[Any, ...]:
    """Unpacking into a list is one step, also without the GIL. Another thread's edit would end a loop."""
    if isinstance(container, dict):
        return tuple(itertools.chain.from_iterable([*dict.items(container)]))
    return (*container,)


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


def _test(guard: Guard, name_of: Callable[[object], str]) -> str:
    """An expression that is true while the guard holds."""
    owner, name, expected = guard
    held = name_of(owner)
    if name is not None:
        read = "{}.get({})" if isinstance(owner, dict) else "getattr({}, {}, None)"
        return f"{read.format(held, name_of(name))} is {name_of(expected)}"
    if isinstance(expected, int):
        return f"len({held}) == {expected}"
    if type(owner) is list and len(expected) <= _MOST_SPELT_OUT:
        items = [f"{held}[{place}] is {name_of(item)}" for place, item in enumerate(expected)]
        return " and ".join([f"len({held}) == {len(expected)}", *items])
    names = expected[::2]
    if type(owner) is dict and len(names) <= _MOST_SPELT_OUT and all(type(each) is str for each in names):
        pairs = zip(names, expected[1::2], strict=True)
        items = [f"{held}[{name_of(each)}] is {name_of(item)}" for each, item in pairs]
        return " and ".join([f"[*{held}] == {name_of(list(names))}", *items])
    return f"holds({held}, None, {name_of(expected)})"


@functools.lru_cache(maxsize=1024)
def _code(expression: str) -> types.CodeType:
    """Another thread may take an item away after its container has been measured."""
    namespace: dict[str, Any] = {}
    exec(f"def hold():\n try: return {expression}\n except LookupError: return False", namespace)
    return namespace["hold"].__code__


def checker(guards: Iterable[Guard]) -> Callable[[], bool]:
    """Does what `hold` does as one expression, which is quicker, for guards that each launch checks."""
    namespace: dict[str, object] = {"holds": _holds}

    def name_of(value: object) -> str:
        name = f"value{len(namespace)}"
        namespace[name] = value
        return name

    expression = " and ".join(_test(guard, name_of) for guard in guards)
    # Python adapts code to the globals that it runs with, so each function gets a copy.
    return types.FunctionType(_code(expression or "True").replace(), namespace)
