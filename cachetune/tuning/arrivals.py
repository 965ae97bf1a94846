"""Loads a batch's binaries as they are compiled, and says when enough of them have come for a race."""

import time
from collections.abc import Sequence

from cachetune.compiler import builds
from cachetune.compiler.schedule import Priority
from cachetune.core import ConfigFailure
from cachetune.runner.candidate import Candidate, survivors
from cachetune.runtime.backends.base import Backend
from cachetune.tuning.lineup import builds_of

_TICK_SECONDS = 0.05
_PATIENCE_SECONDS = 0.2
"""How long loaded candidates wait for more to join their race."""
_REST = 3
"""While compiles are left, a race is followed by a pause this many times as long, as some are costly."""


class Arrivals:
    def __init__(self, backend: Backend, batch: Sequence[Candidate]) -> None:
        self._backend = backend
        self.awaited = list(batch)
        self.ready: list[Candidate] = []
        """Loaded or failed, and not raced yet."""
        self._set_aside: list[Candidate] = []
        self._order = {candidate: place for place, candidate in enumerate(batch)}
        self._ready_since = self._rested = 0.0

    def _has_come(self, candidate: Candidate) -> bool:
        if candidate.failure is not None or candidate.build is None:
            return True
        if candidate.build.outcome is None:
            return False
        try:
            candidate.program = self._backend.load(candidate.build, trial=True)
        except ConfigFailure as error:
            candidate.failure = error.failure
        return True

    def collect(self) -> None:
        """Wait a moment for the next binary, and load all that have come."""
        if self.awaited and len(builds_of(survivors(self.awaited))) == len(self.awaited):
            builds.wait_for_any(builds_of(self.awaited), _TICK_SECONDS)
        if not self.ready:
            self._ready_since = time.monotonic()
        for waiting in (self.awaited, self._set_aside):
            for candidate in list(waiting):
                if self._has_come(candidate):
                    waiting.remove(candidate)
                    self.ready.append(candidate)

    def is_worth_a_race(self, leaders: int) -> bool:
        """Whether to race those that are ready, with this many from the last race, before the rest come."""
        now, fresh = time.monotonic(), len(survivors(self.ready))
        if not fresh or now < self._rested:
            return False
        return fresh >= max(len(self.awaited), 2 - leaders) or now > self._ready_since + _PATIENCE_SECONDS

    def take(self) -> list[Candidate]:
        """Those that are ready, in the order in which they were asked for."""
        ready, self.ready = self.ready, []
        return sorted(ready, key=self._order.__getitem__)

    def note_race(self, seconds: float) -> None:
        self._rested = time.monotonic() + _REST * seconds

    def revise(self, wanted: Sequence[Candidate]) -> None:
        """Wait for these from now on. One that is no longer wanted still races if it comes in time."""
        for candidate in wanted:
            self._order.setdefault(candidate, len(self._order))
        kept, ready = set(wanted), set(self.ready)
        for build in builds_of(each for each in self.awaited if each not in kept):
            build.reschedule(Priority.SPECULATIVE)
        self._set_aside = [each for each in [*self._set_aside, *self.awaited] if each not in kept]
        self.awaited = [each for each in wanted if each not in ready]
