"""Times launches on a GPU with events, from cold caches and with the host's latency kept out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cachetune._torch import spin
from cachetune.runtime.backends.base import Sample

_MAX_FLUSHES = 16
_ATTEMPTS = 3
_MOST_CYCLES_PER_MS = 2.5e6


class EventClock:
    """Overwriting the buffer empties the caches, and also holds the stream while the launch is being queued.

    If the GPU reaches a sample's first event before its last is queued, the time includes the host's.
    That sample is taken again, behind more flushes.
    """

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer.view(torch.int32)
        self._stream = torch.cuda.current_stream()
        self._events: list[tuple[Any, Any]] = []
        self._flushes = 1

    def _queue(self, sample: Sample, start: Any, end: Any, flushes: int) -> bool:
        sample.before()
        for _ in range(flushes):
            self._buffer.zero_()
        start.record(self._stream)
        sample.launch()
        end.record(self._stream)
        held = not start.query()
        sample.after()
        return held

    def measure(self, samples: Sequence[Sample], *, may_repeat: bool = True) -> list[float]:
        while len(self._events) < len(samples):
            self._events.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
        events = self._events[: len(samples)]
        for sample, (start, end) in zip(samples, events, strict=True):
            flushes = self._flushes if may_repeat else _MAX_FLUSHES
            for attempt in range(_ATTEMPTS):
                if self._queue(sample, start, end, flushes) or flushes >= _MAX_FLUSHES:
                    break
                flushes = min(_MAX_FLUSHES, flushes * 4)
                if attempt:  # once is a hiccup; twice is a slow launch
                    self._flushes = min(_MAX_FLUSHES, self._flushes * 2)
        self._stream.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    def hold(self, ms: float) -> Callable[[], bool]:
        """Keep the stream busy for at least this long. The result says whether it still is."""
        spin(int(ms * _MOST_CYCLES_PER_MS))
        released = torch.cuda.Event()
        released.record(self._stream)
        return lambda: not released.query()

    def close(self) -> None:
        del self._buffer
