"""One key of a sweep: its candidates compile, are screened as they become ready, and the best race."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from cachetune._triton.failures import no_viable_config
from cachetune.compiler import builds
from cachetune.compiler.schedule import Priority
from cachetune.core import Failure, FailureKind, Key, Trial, Tuning, costs, counters, events
from cachetune.core.errors import first_line
from cachetune.runner import verdicts
from cachetune.runner.candidate import Candidate, failures_of, survivors
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.verdicts import Verdict
from cachetune.runtime import configs
from cachetune.tools.sweep import launches
from cachetune.tools.sweep.plan import Plan
from cachetune.tools.sweep.runner import FunctionRunner
from cachetune.tuning import strategies
from cachetune.tuning.lineup import builds_of
from cachetune.tuning.strategies.strategy import SearchState

_TICK_SECONDS = 0.05
_PATIENCE_SECONDS = 0.2
"""How long candidates that are ready wait for more to join their part."""
_LARGEST_PART = 48
"""Timing more at once would leave the workers without new jobs."""
_BUILDS_PER_WORKER = 3
_FINALISTS = 8
_DRIFT = 1.4


@dataclasses.dataclass(frozen=True)
class Share:
    """This process's part of the machine."""

    workers: int
    start: float = 0.0
    """Where in each batch it begins. Processes that begin apart find each other's binaries in the store."""


@dataclasses.dataclass(frozen=True)
class Known:
    """Of the configs, from other keys."""

    hints: Sequence[str]
    built: Collection[str]
    barred: Mapping[str, Failure]


def _is_waiting(candidate: Candidate) -> bool:
    return candidate.build is not None and candidate.build.outcome is None


class Search:
    def __init__(
        self,
        plan: Plan,
        key: Key,
        runner: FunctionRunner,
        crash_log: CrashLog,
        known: Known,
        share: Share,
    ) -> None:
        self._plan, self._key, self._runner = plan, key, runner
        self._crash_log, self._share = crash_log, share
        self._listed = [Candidate(name, config) for name, config in plan.configs.items()]
        places = {name: place for place, name in enumerate(plan.configs)}
        points = [configs.parameters(each.config) for each in self._listed]
        hinted, ready = [places[name] for name in known.hints], {places[name] for name in known.built}
        self._state = SearchState(points, {}, hinted, share.workers, built=ready)
        self._hinted = known.hints[:1]
        self._compile_seconds: dict[Candidate, float] = {}
        self._screened: list[Candidate] = []
        self._ready: list[Candidate] = []
        self._leaders: list[Candidate] = []
        self._timing_seconds = 0.0
        self._started = events.SearchStarted(key.kernel, key.values, len(self._listed), key.digest)
        for candidate in self._listed:
            accused = crash_log.accused.get(candidate.name)
            is_sure = accused is not None and accused.kind is not FailureKind.SUSPECT
            candidate.failure = accused if is_sure else known.barred.get(candidate.name)

    def _unsettled(self) -> list[Candidate]:
        return [each for each in survivors(self._listed) if not each.has_run]

    def _proposed(self) -> list[Candidate]:
        if self._plan.strategy is None:
            return self._unsettled()
        places = {candidate: place for place, candidate in enumerate(self._listed)}
        times: dict[int, float | None] = {places[each]: None for each in self._listed if each.failure}
        times |= {places[each]: each.timing.ms for each in survivors(self._screened) if each.timing}
        seconds = {places[each]: seconds for each, seconds in self._compile_seconds.items()}
        state = dataclasses.replace(self._state, times=times, compile_seconds=seconds)
        return [self._listed[place] for place in strategies.new_proposals(self._plan.strategy, state)]

    def _in_order(self, batch: Sequence[Candidate]) -> list[Candidate]:
        """The hint, then the slowest to compile, so that no long compile is left to the end."""
        ordered = sorted(batch, key=lambda each: -costs.config_cost(each.config.all_kwargs()))
        start = int(self._share.start * len(ordered))
        return sorted(ordered[start:] + ordered[:start], key=lambda each: each.name not in self._hinted)

    def _attempt(self, candidate: Candidate, *, is_pool_idle: bool) -> None:
        is_first = candidate.build is None
        self._runner.attempt(candidate, self._crash_log)
        if candidate.has_run and candidate.failure is None:
            self._ready.append(candidate)
        elif is_first and is_pool_idle and _is_waiting(candidate):
            self._runner.compile_ahead(candidate)

    def _advance(self, awaited: Sequence[Candidate]) -> list[Candidate]:
        """Try each that waits for nothing, until enough compiles are queued. Gives those that are left."""
        queued = {each.build for each in awaited if _is_waiting(each)}
        for candidate in awaited:
            if candidate.build is not None:
                so_far = self._compile_seconds.get(candidate, 0.0)
                self._compile_seconds[candidate] = max(so_far, candidate.build.seconds)
            has_room = len(queued) < _BUILDS_PER_WORKER * self._share.workers
            if has_room and not (_is_waiting(candidate) or candidate.has_run or candidate.failure):
                self._attempt(candidate, is_pool_idle=len(awaited) < self._share.workers)
                if _is_waiting(candidate):
                    queued.add(candidate.build)
        self._crash_log.end_first_launches()
        return [each for each in survivors(awaited) if not each.has_run]

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        events.emit(events.SearchAdvanced(self._started, "timing"))
        started = time.perf_counter()
        yield
        self._timing_seconds += time.perf_counter() - started

    def _screen(self) -> None:
        """Those that are ready get a few samples each. Many tie, and most of those are beaten later."""
        part, self._ready = self._ready, []
        self._screened += part
        if self._plan.verify:
            self._runner.reject_wrong(self._screened)
        part = survivors(part)
        if part:
            with self._timing():
                self._leaders.append(self._runner.screen(part))
            counters.add("configs_timed", len(part))

    def _final(self) -> Verdict:
        """The fastest race at length. So do the parts' leaders, as the clock may drift between parts."""
        earlier = {each: each.timing for each in survivors(self._screened) if each.timing is not None}
        fastest = sorted(earlier, key=lambda each: earlier[each].ms)[:_FINALISTS]
        limit = _DRIFT * earlier[fastest[0]].ms
        leaders = [each for each in survivors(self._leaders) if earlier[each].ms < limit]
        with self._timing():
            verdict = self._runner.race(list(dict.fromkeys([*fastest, *leaders])))
        verdicts.rescale(earlier, fastest[0])
        return verdict

    def _revised(self, awaited: Sequence[Candidate]) -> list[Candidate]:
        """What the strategy no longer wants compiles on while workers are idle, as the next key may."""
        wanted = self._in_order(self._proposed())
        for build in builds_of(each for each in awaited if each not in wanted):
            build.reschedule(Priority.SPECULATIVE)
        for build in builds_of(wanted):
            build.reschedule(Priority.NORMAL)
        return wanted

    def _work_through(self, batch: Sequence[Candidate]) -> None:
        """An output check goes by the majority, so it waits for the whole batch."""
        in_parts = self._plan.verify is not True
        revises = in_parts and strategies.revises(self._plan.strategy)
        awaited, last_part = self._in_order(batch), time.monotonic()
        while awaited or self._ready:
            events.emit(events.SearchAdvanced(self._started, "compiling"))
            awaited = self._advance(awaited)
            if not (awaited or in_parts) and self._runner.is_tied():  # more configs may settle it
                awaited = self._unsettled()[: self._share.workers]
            is_due = len(self._ready) >= _LARGEST_PART or time.monotonic() > last_part + _PATIENCE_SECONDS
            if self._ready and (not awaited or (in_parts and is_due)):
                self._screen()
                last_part = time.monotonic()
                awaited = self._revised(awaited) if revises else awaited
            elif waiting := builds_of(filter(_is_waiting, awaited)):
                builds.wait_for_any(waiting, _TICK_SECONDS)

    def _decide(self) -> Verdict:
        while batch := self._proposed():
            self._work_through(batch)
        while not survivors(self._screened) and self._unsettled():  # all that a strategy favoured have failed
            self._work_through(self._unsettled()[:_LARGEST_PART])
        if not survivors(self._screened):
            failures = failures_of(self._listed)
            self._crash_log.acquit(*failures)  # then the inputs were at fault
            raise no_viable_config(self._plan.name, failures)
        return self._final()

    def _trial(self, candidate: Candidate) -> Trial:
        """Its compile time leaves out the binaries that it shares with an earlier config."""
        binaries = [each.binary for each in self._runner.launches.get(candidate, ()) if each.binary]
        own = {binary.key: binary.compile_ms for binary in binaries if binary.config == candidate.name}
        trial = dataclasses.replace(candidate, build=None).trial(self._plan.reference)
        return dataclasses.replace(trial, compile_ms=math.fsum(own.values()) if binaries else None)

    def _record(self, verdict: Verdict, seconds: float) -> Tuning:
        winner = verdict.finalists[0]
        tried = [each for each in self._listed if each.failure or each.timing]
        has_accident = any(failure.kind.accidental for failure in failures_of(tried).values())
        made = self._runner.launches[winner]
        return Tuning(
            key=self._key,
            winner=winner.name,
            trials=tuple(map(self._trial, tried)),
            decisions={self._plan.list_digest: winner.name},
            created=time.time(),
            provisional=verdict.noisy or has_accident,
            compile_seconds=seconds - self._timing_seconds,
            timing_seconds=self._timing_seconds,
            times_hold=has_accident and not verdict.noisy,
            name=self._plan.name,
            shapes=launches.shapes_of(made),
            kernels=launches.kernels_of(made),
        )

    def run(self) -> tuple[Tuning, Sequence[launches.Launch]]:
        """With the winner's launches. Raises `NoViableConfigError`."""
        started = time.perf_counter()
        events.emit(self._started)
        try:
            verdict = self._decide()
        except BaseException as error:
            summary = first_line(error).rstrip(":") or type(error).__name__
            events.emit(events.SearchFinished(self._started, time.perf_counter() - started, error=summary))
            raise
        tuning = self._record(verdict, time.perf_counter() - started)
        counters.add("searches")
        counters.add("compile_seconds", tuning.compile_seconds)
        counters.add("timing_seconds", tuning.timing_seconds)
        seconds, failures = time.perf_counter() - started, failures_of(self._listed)
        events.emit(
            events.SearchFinished(self._started, seconds, tuning.winner, tuning.winner_ms, None, failures)
        )
        return tuning, self._runner.launches[verdict.finalists[0]]
