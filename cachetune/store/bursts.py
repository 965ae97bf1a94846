"""Spares a burst of misses the cost of a note each, since only a kernel's latest miss is kept."""

import dataclasses
import time
from collections.abc import Callable, Hashable

from cachetune.core import process

NOTES_PER_SECOND = 16


@dataclasses.dataclass
class _Burst:
    started: float
    notes: int = 0
    held_back: Callable[[], None] | None = None


def _write_held_back(bursts: dict[Hashable, _Burst]) -> None:
    for burst in list(bursts.values()):
        write, burst.held_back = burst.held_back, None
        if write is not None:
            write()


_bursts = process.Part(dict[Hashable, _Burst], at_exit=_write_held_back)


def hold_back(topic: Hashable, write: Callable[[], None]) -> bool:
    """Whether there have been enough notes for now. Then `write` is called at exit, if it is the last."""
    now, burst = time.monotonic(), _bursts().get(topic)
    if burst is None or now - burst.started >= 1:
        burst = _bursts()[topic] = _Burst(now)
    burst.notes += 1
    if burst.notes > NOTES_PER_SECOND:
        burst.held_back = write
    return burst.held_back is not None


def supersede(topic: Hashable) -> None:
    """A later miss has been noted."""
    burst = _bursts().get(topic)
    if burst is not None:
        burst.held_back = None
