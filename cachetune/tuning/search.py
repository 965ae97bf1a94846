"""One search: the races of its candidates as their binaries come, and the record of it all."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence

from cachetune import _torch
from cachetune._triton import hooks
from cachetune._triton.failures import no_viable_config
from cachetune.compiler import builds
from cachetune.compiler.schedule import Priority
from cachetune.core import Trial, Tuning, counters, events, log
from cachetune.core.errors import first_line
from cachetune.core.records import STRIKES
from cachetune.runner import extents, verdicts
from cachetune.runner.candidate import Candidate, failures_of, survivors
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.extents import Extents
from cachetune.runner.verdicts import Verdict
from cachetune.tuning import doubts, strategies
from cachetune.tuning.arrivals import Arrivals
from cachetune.tuning.lineup import Lineup, builds_of
from cachetune.tuning.problem import Problem
from cachetune.tuning.suspects import Suspects

_LAST_RESORT_BATCH = 64


class Unfinished(Exception):
    """A search that may not wait needs binaries that are still compiling."""

    def __init__(self, leader: str, awaited: list[builds.Build]) -> None:
        super().__init__("it goes on when its next configs are compiled")
        self.leader, self.awaited = leader, awaited


def under_profiler() -> bool:
    return hooks.profiling() or _torch.profiling()


def warn_profiled() -> None:
    log.once("profiler", "a profiler is active, so winners are not stored until it has stopped")


class Search:
    """Unless it `waits`, a staged search stops with `Unfinished` where its second stage is not compiled."""

    def __init__(self, problem: Problem, previous: Tuning | None, *, waits: bool = True) -> None:
        self._problem, self._previous, self._ranks, self._waits = problem, previous, problem.ranks, waits
        self._lineup = Lineup(problem, previous)
        self._candidates = self._lineup.candidates
        self._runner = problem.runner()
        self._started = events.SearchStarted(
            problem.key.kernel, problem.key.values, len(self._candidates), problem.key.digest
        )
        self._verdict = Verdict()
        self._leaders: Sequence[Candidate] = ()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def _spending(self, counter: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self._seconds[counter] += seconds
        counters.add(counter, seconds)

    def _race(self, batch: Sequence[Candidate], crash_log: CrashLog, suspects: Suspects) -> None:
        """Against the leaders so far. The times of earlier races are put on this one's scale."""
        events.emit(events.SearchAdvanced(self._started, "timing"))
        self._ranks.share_failures(batch)
        earlier = {each: each.timing for each in self._lineup.tried if each.timing is not None}
        leader = self._verdict.winner
        with self._spending("timing_seconds"):
            suspects.clear(batch)
            self._verdict = self._runner.run(batch, crash_log, self._leaders)
        crash_log.acquit(*(candidate.name for candidate in survivors(batch)))
        self._lineup.tried += batch
        if not self._runner.judged:
            verdicts.rescale(earlier, leader)

    def _work_through(
        self, batch: Sequence[Candidate], crash_log: CrashLog, suspects: Suspects, *, proposed: bool = False
    ) -> None:
        """Race what is ready while the rest compiles. A suspect's twin must not run before the suspect."""
        in_parts = self._runner.takes_parts and not suspects.accused
        revises = proposed and in_parts and strategies.revises(self._problem.strategy)
        arrivals = Arrivals(self._problem.backend, batch)
        while arrivals.awaited or arrivals.ready:
            events.emit(events.SearchAdvanced(self._started, "compiling"))
            with self._spending("compile_seconds"):
                self._lineup.compile(arrivals.awaited, Priority.NORMAL)
                arrivals.collect()
            if proposed and arrivals.awaited:
                self._stop_unless_waiting()
            is_early = bool(arrivals.awaited)
            if not is_early or (in_parts and arrivals.is_worth_a_race(len(self._leaders))):
                started, part = time.perf_counter(), arrivals.take()
                if part:
                    self._race(part, crash_log, suspects)
                    # A noisy race decides nothing if another is to come.
                    unsure = is_early and self._verdict.noisy
                    self._leaders = survivors([*self._leaders, *part]) if unsure else self._verdict.finalists
                    arrivals.note_race(time.perf_counter() - started)
            if revises:
                arrivals.revise(self._lineup.proposed())

    def _stop_unless_waiting(self) -> None:
        leader = self._verdict.winner
        if not self._waits and leader is not None and strategies.revises(self._problem.strategy):
            awaited = self._lineup.under_way()
            for build in awaited:
                build.reschedule(Priority.AHEAD)
            raise Unfinished(leader.name, awaited)

    def _find_winner(self, crash_log: CrashLog, suspects: Suspects) -> Candidate:
        lineup = self._lineup
        with contextlib.ExitStack() as protected:
            protected.enter_context(self._problem.backend.beside_captures())
            protected.enter_context(self._runner)
            self._work_through(lineup.unsteered(), crash_log, suspects)
            while batch := lineup.proposed():
                self._work_through(batch, crash_log, suspects, proposed=True)
            # What worked for other arguments, or what a strategy favoured, may all have failed.
            while self._verdict.winner is None and lineup.untried():
                self._work_through(lineup.untried()[:_LAST_RESORT_BATCH], crash_log, suspects)
            builds.cancel(lineup.under_way())
            with self._spending("timing_seconds"):
                self._verdict = self._runner.judge(self._verdict)
                protected.close()
        if self._verdict.winner is None:
            failures = failures_of(self._candidates.values())
            crashed = [name for name, failure in failures.items() if failure.kind.fatal]
            if len(crashed) > 1:  # then the data was at fault
                crash_log.acquit(*crashed)
            raise no_viable_config(self._problem.key.kernel, failures)
        return self._verdict.winner

    def _new_trials(self) -> dict[str, Trial]:
        trials, tried = {}, set(self._lineup.tried)
        for name, candidate in self._candidates.items():
            earlier, failure = self._lineup.settled.get(name), candidate.failure
            if earlier is not None and failure is not None and failure.kind.transient:
                continue  # the earlier trial holds for the calls that the config fits
            if candidate in tried or (failure is not None and earlier is None):
                reference = self._problem.reference or (earlier.reference if earlier else None)
                trials[name] = candidate.trial(reference)
        return trials

    def _record(self, winner: str, new: dict[str, Trial], strikes: dict[str, int], data: Extents) -> Tuning:
        problem = self._problem
        previous = self._previous or Tuning(problem.key, winner, (), {}, 0.0)
        trials = {trial.config: trial for trial in previous.trials} | new
        doubted = doubts.kinds(tuple(trials.values()))
        listed = {name: kind for name, kind in doubted.items() if name in problem.candidates}
        # A list that was decided without a config which now runs has to be decided again.
        recovered = doubts.kinds(previous.trials).keys() - doubted.keys()
        decisions = {} if previous.noisy or recovered else previous.decisions
        return Tuning(
            key=problem.key,
            winner=winner,
            trials=tuple(trials.values()),
            decisions={**decisions, problem.list_digest: winner},
            created=time.time(),
            provisional=self._verdict.noisy or doubts.any_open(listed, strikes, data),
            compile_seconds=previous.compile_seconds + self._seconds["compile_seconds"],
            timing_seconds=previous.timing_seconds + self._seconds["timing_seconds"],
            times_hold=bool(listed) and not self._verdict.noisy,
            strikes={name: strikes.get(name, 0) for name in doubted},
            limits=doubts.limits(problem.settings) if doubted else {},
            extents=data if doubted else {},
            name=problem.launcher.kernel.qualified_name,
            shapes=problem.shapes,
        )

    def run(self) -> Tuning:
        """Raises `NoViableConfigError`, `CannotTime`, `MemoryError` or `Unfinished`."""
        problem, key, clock = self._problem, self._problem.key, time.perf_counter()
        data = extents.measure(problem.call, problem.backend)
        # `previous` may be a mount's settled tuning, which hides the strikes in the local one.
        latest = None if self._previous is None else problem.store.get_tuning(key) or self._previous
        crash_log = CrashLog(self._ranks.local(problem.store), key, data)
        suspects = Suspects(problem, self._ranks.local(self._previous), crash_log, data)
        started = self._started
        events.emit(started)
        try:
            winner = self._find_winner(crash_log, suspects)
        except BaseException as error:
            if not isinstance(error, Exception):
                builds.abandon(builds_of(self._candidates.values()))
            summary = first_line(error).rstrip(":") or type(error).__name__
            events.emit(events.SearchFinished(started, time.perf_counter() - clock, error=summary))
            raise
        finally:
            crash_log.close()
            for candidate in self._candidates.values():
                if candidate.program is not None:
                    candidate.program.close()
        counters.add("searches")
        ms = winner.timing.ms if winner.timing else None
        failures = failures_of(
            each for each in self._candidates.values() if each.name not in suspects.skipped
        )
        seconds = time.perf_counter() - clock
        events.emit(events.SearchFinished(started, seconds, winner.name, ms, failures=failures))
        trials = self._new_trials()
        seen = tuple(trial for name, trial in trials.items() if name not in suspects.skipped)
        strikes = doubts.count_strikes(latest, seen) | dict.fromkeys(crash_log.convicted, STRIKES)
        return self._record(winner.name, trials, strikes, data)
