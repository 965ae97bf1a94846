"""Times a function's work on the GPU, without the time that its Python takes."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from cachetune.core import log
from cachetune.runner.candidate import Candidate
from cachetune.runtime.backends.base import Clock, Sample
from cachetune.runtime.backends.clock import EventClock
from cachetune.tools.sweep.launches import Watch

_MARGIN = 1.3
_SLACK_MS = 0.05
"""For the clock's own flush and events."""
_PROBES = (1, 4, 16)


@dataclasses.dataclass(eq=False)
class _Plain(Sample):
    candidate: Candidate
    work: Callable[[], Any]
    result: Any = None

    def before(self) -> None:
        pass

    def launch(self) -> None:
        self.result = self.work()

    def after(self) -> None:
        pass


class _Stream:
    """Keeps the GPU behind the host, so that it finds all of a sample's work queued."""

    def __init__(self, clock: EventClock) -> None:
        self._clock = clock
        self._is_held: Callable[[], bool] = bool
        self.least_ms = 0.0
        """Any sample keeps the GPU busy for this long."""
        self.was_behind = False

    def hold(self, ms: float) -> None:
        """The last sample's work counts, if it had not begun."""
        self._is_held = self._clock.hold(max(0.0, ms - self.was_behind * self.least_ms))

    def note_queued(self) -> None:
        self.was_behind = self._is_held()


@dataclasses.dataclass(eq=False)
class _Held(Sample):
    candidate: Candidate
    work: Callable[[], Any]
    stream: _Stream
    usual_ms: float
    own_ms: float = math.inf
    """The host's least so far. A wait for the held stream would otherwise lengthen each next hold."""
    factor: float = _MARGIN
    was_ever_held: bool = False

    def before(self) -> None:
        host_ms = self.usual_ms if self.own_ms == math.inf else self.own_ms
        self.stream.hold(self.factor * host_ms + _SLACK_MS)

    def launch(self) -> None:
        started = time.perf_counter()
        self.work()
        self.own_ms = min(self.own_ms, (time.perf_counter() - started) * 1000)

    def after(self) -> None:
        self.stream.note_queued()
        self.was_ever_held |= self.stream.was_behind


class Timer:
    """For one key. If the function waits for the GPU, only its Triton launches are timed, one by one."""

    def __init__(self, name: str, work_of: Callable[[Candidate], Callable[[], Any]], watch: Watch) -> None:
        self._name, self._work_of, self._watch = name, work_of, watch
        self._whole: bool | None = None
        self._usual_ms = 0.0
        self._least_ms = math.inf

    def _can_be_queued(self, clock: EventClock, candidate: Candidate) -> bool:
        sample = _Held(candidate, self._work_of(candidate), _Stream(clock), 0.0)
        sample.launch()
        for sample.factor in _PROBES:
            sample()
            if sample.stream.was_behind:
                self._usual_ms = sample.own_ms
                return True
        message = f"{self._name} waits for the GPU, as with .item(), so only its Triton launches are timed"
        log.once(message, log.printable(message))
        return False

    def _by_launch(self, clock: Clock, candidate: Candidate) -> float:
        times: list[float] = []

        def timed(launch: Callable[[], Any]) -> Any:
            sample = _Plain(candidate, launch)
            times.extend(clock.measure([sample], may_repeat=False))
            return sample.result

        work = self._work_of(candidate)
        with self._watch.around_each(timed):
            work()
        return sum(times or clock.measure([_Plain(candidate, work)]))

    def _held(self, clock: EventClock, stream: _Stream, samples: Sequence[_Held]) -> list[float]:
        stream.least_ms = 0.0 if self._least_ms == math.inf else self._least_ms
        stream.was_behind = False
        times = clock.measure(samples)
        self._least_ms = min(self._least_ms, *times)
        waiting = next((each.candidate.name for each in samples if not each.was_ever_held), None)
        if waiting is not None:
            message = f"{self._name} waits for the GPU with [{waiting}], whose time thus includes the host's"
            log.once((self._name, "waits"), log.printable(message))
        return times

    def measure(
        self, clock: Clock, candidates: Sequence[Candidate]
    ) -> Callable[[Sequence[int]], list[float]]:
        """What a race of these candidates measures with."""
        if isinstance(clock, EventClock) and self._whole is None:
            self._whole = self._can_be_queued(clock, candidates[0])
        if not (isinstance(clock, EventClock) and self._whole):
            return lambda order: [self._by_launch(clock, candidates[index]) for index in order]
        stream = _Stream(clock)
        samples = [_Held(each, self._work_of(each), stream, self._usual_ms) for each in candidates]
        return lambda order: self._held(clock, stream, [samples[index] for index in order])
