"""Guards: facts that a remembered launch depends on, cheap enough to check on every call.

The C dispatcher reads the same tuples.
"""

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


def checker(guards: Iterable[Guard]) -> Callable[[], bool]:
    """Does what `hold` does, with its loops in C, for guards that every launch checks."""
    items, attributes, contents, lengths, others = [], [], [], [], []
    for guard in guards:
        owner, name, expected = guard
        if name is None and isinstance(expected, int):
            lengths.append(guard)
        elif name is None and isinstance(owner, dict):
            lengths.append(Guard(owner, None, len(expected) // 2))
            contents += [
                Guard(dict.keys(owner), None, expected[::2]),
                Guard(dict.values(owner), None, expected[1::2]),
            ]
        elif name is None:
            lengths.append(Guard(owner, None, len(expected)))
            contents.append(guard)
        elif type(owner) is dict:
            items.append(guard)
        elif isinstance(owner, (dict, list)):
            others.append(guard)
        else:
            attributes.append(guard)
    sized, sizes = [guard.owner for guard in lengths], [guard.expected for guard in lengths]
    dicts, keys = [guard.owner for guard in items], [guard.name for guard in items]
    objects, names = [guard.owner for guard in attributes], [guard.name for guard in attributes]
    containers, missing = [guard.owner for guard in contents], itertools.repeat(None)
    wanted = [guard.expected for guard in (*items, *attributes)]
    wanted += [item for guard in contents for item in guard.expected]

    def all_hold() -> bool:
        found = itertools.chain(
            map(dict.get, dicts, keys), map(getattr, objects, names, missing), *containers
        )
        same = list(map(len, sized)) == sizes and all(map(operator.is_, found, wanted))
        return same and (not others or hold(others))

    return all_hold
