"""The candidates of one search: which of them are tried next, and their compiles."""

import dataclasses
from collections.abc import Iterable, Sequence

from cachetune.compiler import builds, capacity
from cachetune.compiler.schedule import Priority
from cachetune.core import Failure, Tuning
from cachetune.runner.candidate import Candidate, failures_of, survivors
from cachetune.runtime import configs
from cachetune.runtime.call import Resolved
from cachetune.tuning import carry_over, lookup, strategies
from cachetune.tuning.problem import Problem
from cachetune.tuning.strategies.strategy import SearchState

LEADERS = 3
"""How many of the best known configs race again when the list of configs has changed."""


class Lineup:
    def __init__(self, problem: Problem, previous: Tuning | None) -> None:
        self._problem, self._ranks = problem, problem.ranks
        known = self._ranks.local(previous)
        self.settled = lookup.settled_trials(known, problem)
        self._due = lookup.due(known, problem)
        rejected = lookup.rejected(known, problem)
        self.candidates: dict[str, Candidate] = {}
        for name, config in problem.candidates.items():
            verified = name in self.settled and self.settled[name].verified
            self.candidates[name] = Candidate(name, config, failure=rejected.get(name), verified=verified)
        self.tried: list[Candidate] = []
        self._listed = list(self.candidates.values())
        self._index = {name: position for position, name in enumerate(self.candidates)}
        self._unchanging: SearchState | None = None
        self._compile_seconds: dict[int, float] = {}

    def untried(self) -> list[Candidate]:
        tried = set(self.tried)
        return [candidate for candidate in self._listed if candidate not in tried]

    def _times(self) -> dict[int, float | None]:
        """In the order in which they became known."""
        times = {name: trial.ms for name, trial in self.settled.items() if name in self.candidates}
        times |= dict.fromkeys(failures_of(self.untried()))
        for candidate in self.tried:
            times[candidate.name] = None if candidate.failure or not candidate.timing else candidate.timing.ms
        return {self._index[name]: ms for name, ms in times.items()}

    def _hints(self) -> Iterable[str]:
        return self._ranks.local(carry_over.hints(self._problem)) or ()

    def _state(self) -> SearchState:
        if self._unchanging is None:
            points = [configs.parameters(candidate.config) for candidate in self._listed]
            hints = [self._index[name] for name in dict.fromkeys(self._hints())]
            workers = self._ranks.batch_size(capacity.worker_count(self._problem.settings))
            self._unchanging = SearchState(points, {}, hints, workers)
        for index, candidate in enumerate(self._listed):
            if candidate.build is not None and self._ranks.alone:
                # A compile that has been stopped and starts again is no less of a straggler.
                self._compile_seconds[index] = max(
                    candidate.build.seconds, self._compile_seconds.get(index, 0)
                )
        seconds = dict(self._compile_seconds)
        return dataclasses.replace(self._unchanging, times=self._times(), compile_seconds=seconds)

    def unsteered(self) -> list[Candidate]:
        """What races whatever a strategy says: the best of an earlier search, and those that are due."""
        fastest = lookup.fastest_first(self.settled.values(), self._problem)
        leaders = [self.candidates[name] for name in fastest[:LEADERS]]
        if self._problem.strategy is None:
            first = next(iter(self._hints()), None)
            unsettled = [each for each in self._listed if each.name not in self.settled]
            return sorted(unsettled, key=lambda each: each.name != first) + leaders
        return [each for each in self._listed if each.name in self._due] + leaders

    def proposed(self) -> list[Candidate]:
        """Those that the strategy now asks for, and that have no result yet."""
        strategy = self._problem.strategy
        if strategy is None:
            return []
        return [self._listed[index] for index in strategies.new_proposals(strategy, self._state())]

    def opening(self) -> list[Candidate]:
        """What the search needs before any race."""
        return self.unsteered() + self.proposed()

    def likely_later(self) -> list[Candidate]:
        """What it may want after that, the likeliest first."""
        strategy = self._problem.strategy
        if strategy is None:
            return []
        return [self._listed[index] for index in strategies.likely_later(strategy, self._state())]

    def _admit(self, name: str, resolved: Resolved) -> None:
        call = self._problem.call
        if call.grid is not None:
            self._ranks.check_grid(self._problem.launcher.binder.grid(call, resolved))
        self.candidates[name].note_supplied(call, resolved)

    def compile(self, batch: Sequence[Candidate], priority: Priority, urgent: str | None = None) -> None:
        """Start the compiles that the batch lacks, and give this priority to those that it has."""
        for build in builds_of(batch):
            build.reschedule(priority)
        wanted = {each.name: each.config for each in survivors(batch) if each.build is None}
        for name, started in self._problem.batch().start(wanted, priority, urgent, self._admit).items():
            if isinstance(started, Failure):
                self.candidates[name].failure = started
            else:
                self.candidates[name].build = started

    def under_way(self) -> list[builds.Build]:
        return [build for build in builds_of(self._listed) if build.outcome is None]


def builds_of(candidates: Iterable[Candidate]) -> list[builds.Build]:
    return [candidate.build for candidate in candidates if candidate.build is not None]
