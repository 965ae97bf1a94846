"""The one owner of what a process holds: its pool, builds, stores, backends, counters and locks."""

import atexit
import os
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_held: dict[tuple["Part[Any]", tuple[Hashable, ...]], Any] = {}


class Part(Generic[T]):
    """Calling it gives this process's one `make(*arguments)`, which is made on first use.

    A forked child makes its own, unless the part is `inherited`. `at_fork` is given the parent's,
    in the child, to let go of its files and processes. Of two threads that make a part at once only
    one's is kept, so `make` must start nothing.
    """

    def __init__(
        self,
        make: Callable[..., T],
        *,
        inherited: bool = False,
        at_fork: Callable[[T], None] = lambda _: None,
        at_exit: Callable[[T], None] = lambda _: None,
    ) -> None:
        self._make = make
        self.inherited, self.at_fork, self.at_exit = inherited, at_fork, at_exit

    def __call__(self, *arguments: Hashable) -> T:
        slot = (self, arguments)
        if slot not in _held:
            _held.setdefault(slot, self._make(*arguments))
        return _held[slot]


def _after_fork() -> None:
    for part, arguments in list(_held):
        if not part.inherited:
            part.at_fork(_held.pop((part, arguments)))


def _before_exit() -> None:
    for (part, _), made in _held.copy().items():
        part.at_exit(made)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_before_exit)
