"""Guards: facts that a remembered launch depends on, cheap enough to check on every call.

The C dispatcher reads the same tuples.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Guard(NamedTuple):
    """A dict's item or an object's attribute is `expected`, or, with no name, a list's length equals it."""

    owner: Any
    name: Any
    expected: Any


def _read(owner: Any, name: Any) -> Any:
    if isinstance(owner, list):
        return owner[name] if name < len(owner) else None
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def watch(owner: Any, name: Any) -> Guard:
    """Holds while this item or attribute is the same object. A missing one counts as `None`."""
    inherited = getattr(type(owner), name, None) if isinstance(name, str) else None
    state = getattr(owner, "__dict__", None)
    if type(state) is dict and not hasattr(inherited, "__set__"):
        found = state.get(name)
        # An instance's own dict is quicker to read, and that is where an assignment shows.
        if found is not None or (inherited is not None and not hasattr(inherited, "__get__")):
            return Guard(state, name, found)
    return Guard(owner, name, _read(owner, name))


def watch_length(items: list[Any]) -> Guard:
    return Guard(items, None, len(items))


def hold(guards: Iterable[Guard]) -> bool:
    return all(
        len(owner) == expected if name is None else _read(owner, name) is expected
        for owner, name, expected in guards
    )
