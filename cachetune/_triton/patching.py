"""Wraps attributes of Triton for a while, beside other libraries that wrap the same ones."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of `owner.name` to `wrapper(previous, ...)`. An empty hook slot counts as doing nothing.

    If someone has wrapped it again by the end of the block, it stays in place and only passes calls on.
    """
    found, active = getattr(owner, name), True
    previous = (lambda *args, **kwargs: None) if found is None else found

    @functools.wraps(previous, updated=())
    def ours(*args: Any, **kwargs: Any) -> Any:
        return wrapper(previous, *args, **kwargs) if active else previous(*args, **kwargs)

    setattr(owner, name, ours)
    try:
        yield
    finally:
        active = False
        if getattr(owner, name) is ours:
            setattr(owner, name, found)


class Shared:
    """A context manager that is set up for its first user and undone after its last."""

    def __init__(self, set_up: Callable[[contextlib.ExitStack], None]) -> None:
        self._set_up, self._users = set_up, 0
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as stack:
                    self._set_up(stack)
                    self._stack = stack.pop_all()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()
