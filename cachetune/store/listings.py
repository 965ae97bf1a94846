"""Tells when a folder has to be listed again, at the cost of one `stat`."""

import math
import time
from typing import NamedTuple, Protocol

TICK_SECONDS = 0.02
COARSE_TICK_SECONDS = 2.0
"""For file systems that keep whole seconds."""
RETRY_SECONDS = 1.0


class Stamp(NamedTuple):
    """Changes when a file in the folder is added, replaced or removed, unless that is in the same tick."""

    inode: int = 0
    changed_ns: int = 0

    @property
    def is_recent(self) -> bool:
        tick = TICK_SECONDS if self.changed_ns % 10**9 else COARSE_TICK_SECONDS
        return abs(time.time() - self.changed_ns / 1e9) < tick


class Listable(Protocol):
    def stamp(self, folder: str) -> Stamp: ...
    def children(self, folder: str) -> list[str]:
        """Raises `OSError`, but not for a folder that is missing."""


class Listing:
    def __init__(self, layer: Listable, folder: str) -> None:
        self._layer, self._folder = layer, folder
        self._stamp: Stamp | None = None
        self._taken: Stamp | None = None
        self._unsure = False
        self._size = 0
        self._uses_left: int | None = None
        self._retry_at = math.inf

    def _is_due(self) -> bool:
        if self._uses_left:
            self._uses_left -= 1
        return self._unsure or self._uses_left == 0 or time.monotonic() >= self._retry_at

    def changed(self) -> list[str] | None:
        """The folder's children, unless they are as last accepted or cannot be listed now."""
        stamp = self._layer.stamp(self._folder)
        if stamp == self._stamp and not self._is_due():
            return None
        self._stamp, self._uses_left, self._retry_at = None, None, math.inf
        self._taken, self._unsure = stamp, stamp.is_recent
        try:
            children = self._layer.children(self._folder)
        except OSError:
            return None
        self._size = len(children)
        return children

    def accept(self) -> None:
        """The caller has dealt with what `changed` gave."""
        self._stamp = self._taken

    def retry_soon(self) -> None:
        """A child could not be read, which may pass without any change to the folder."""
        self._retry_at = min(self._retry_at, time.monotonic() + RETRY_SECONDS)

    def note_own_write(self, before: Stamp) -> None:
        """Spare a listing. Another process may have written at that moment, so one still follows.

        A longer listing is put off for longer, which keeps the cost of each use the same.
        """
        if before == self._stamp:
            self._stamp, self._unsure = self._layer.stamp(self._folder), False
            if self._uses_left is None:
                self._uses_left = self._size // 16
