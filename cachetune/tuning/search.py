"""One search: which candidates are tried, their compiles, their races, and the record of it all."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence

from cachetune import _torch
from cachetune._triton import hooks
from cachetune._triton.failures import no_viable_config
from cachetune.compiler import builds
from cachetune.core import ConfigFailure, Failure, Trial, Tuning, counters, events
from cachetune.core.errors import first_line
from cachetune.core.records import STRIKES
from cachetune.runner import extents
from cachetune.runner.candidate import Candidate, failures_of, survivors
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.extents import Extents
from cachetune.runner.runner import Verdict
from cachetune.runtime import configs
from cachetune.runtime.call import Resolved
from cachetune.tuning import doubts, lookup
from cachetune.tuning.problem import Problem
from cachetune.tuning.strategies.strategy import SearchState, Strategy
from cachetune.tuning.suspects import Suspects

LEADERS = 3
"""How many of the best known configs race again when the list of configs has changed."""
_LAST_RESORT_BATCH = 64


def under_profiler() -> bool:
    return hooks.profiling() or _torch.profiling()


class Search:
    def __init__(self, problem: Problem, previous: Tuning | None) -> None:
        self._problem, self._previous, self._ranks = problem, previous, problem.ranks
        self._settled = lookup.settled_trials(self._ranks.local(previous), problem)
        self._due = lookup.due(self._ranks.local(previous), problem)
        rejected = lookup.rejected(self._ranks.local(previous), problem)
        self._candidates: dict[str, Candidate] = {}
        for name, config in problem.candidates.items():
            verified = name in self._settled and self._settled[name].verified
            self._candidates[name] = Candidate(name, config, failure=rejected.get(name), verified=verified)
        self._tried: list[Candidate] = []
        self._verdict = Verdict(None)
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def _untried(self) -> list[Candidate]:
        tried = set(self._tried)
        return [candidate for candidate in self._candidates.values() if candidate not in tried]

    def _times(self) -> dict[str, float | None]:
        """What a strategy is told, in the order in which it became known."""
        times = {name: trial.ms for name, trial in self._settled.items() if name in self._candidates}
        times |= dict.fromkeys(failures_of(self._untried()))
        for candidate in self._tried:
            times[candidate.name] = None if candidate.failure or not candidate.timing else candidate.timing.ms
        return times

    def _proposals(self, strategy: Strategy) -> Iterator[list[Candidate]]:
        candidates = list(self._candidates.values())
        index = {name: position for position, name in enumerate(self._candidates)}
        points = [configs.parameters(candidate.config) for candidate in candidates]
        hints = [index[name] for name in self._ranks.local(lookup.nearby_winners(self._problem)) or ()]
        workers = self._ranks.batch_size(builds.worker_count(self._problem.settings))
        while True:
            times = {index[name]: ms for name, ms in self._times().items()}
            proposed = list(strategy.propose(SearchState(points, times, hints, workers)))
            for position in proposed:
                if position not in range(len(candidates)):
                    raise ValueError(
                        f"the search strategy proposed {position!r}, but there are {len(index)} candidates"
                    )
            batch = [candidates[position] for position in dict.fromkeys(proposed) if position not in times]
            if not batch:
                return
            yield batch

    def _batches(self) -> Iterator[list[Candidate]]:
        """Each is asked for once the one before it has raced."""
        fastest = lookup.fastest_first(self._settled.values(), self._problem)
        leaders = [self._candidates[name] for name in fastest[:LEADERS]]
        strategy = self._problem.policy.strategy
        if strategy is None:
            newcomers = [each for name, each in self._candidates.items() if name not in self._settled]
            yield newcomers + leaders
        else:
            again = [each for name, each in self._candidates.items() if name in self._due]
            if again or leaders:
                yield again + leaders
            yield from self._proposals(strategy)
        # What worked for other arguments, or what a strategy favoured, may all have failed.
        while self._verdict.winner is None and self._untried():
            yield self._untried()[:_LAST_RESORT_BATCH]

    def _admit(self, name: str, resolved: Resolved) -> None:
        call = self._problem.call
        self._ranks.check_grid(self._problem.launcher.binder.grid(call, resolved))
        self._candidates[name].note_supplied(call, resolved)

    def _compile(self, batch: Sequence[Candidate], urgent: str | None = None) -> None:
        wanted = {each.name: each.config for each in survivors(batch) if each.build is None}
        for name, started in self._problem.batch().start(wanted, urgent, self._admit).items():
            if isinstance(started, Failure):
                self._candidates[name].failure = started
            else:
                self._candidates[name].build = started

    def _builds(self) -> list[builds.Build]:
        return [candidate.build for candidate in self._candidates.values() if candidate.build is not None]

    def prefetch(self, urgent: str) -> list[builds.Build]:
        """Start the compiles of the first batch and, ahead of them, this one. Gives those under way."""
        self._compile([*next(self._batches(), []), self._candidates[urgent]], urgent)
        return [build for build in self._builds() if build.outcome is None]

    def _load(self, batch: Sequence[Candidate], started: events.SearchStarted) -> None:
        """Load each binary as it arrives."""
        waiting = {candidate: candidate.build for candidate in survivors(batch) if candidate.build}
        while waiting:
            events.emit(events.SearchAdvanced(started, "compiling", len(batch) - len(waiting), len(batch)))
            next(iter(waiting.values())).wait(0.2)
            for candidate, build in list(waiting.items()):
                if build.outcome is not None:
                    del waiting[candidate]
                    try:
                        candidate.program = self._problem.backend.load(build, trial=True)
                    except ConfigFailure as error:
                        candidate.failure = error.failure
        self._ranks.share_failures(batch)

    @contextlib.contextmanager
    def _spending(self, counter: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self._seconds[counter] += seconds
        counters.add(counter, seconds)

    def _find_winner(
        self, crash_log: CrashLog, suspects: Suspects, started: events.SearchStarted
    ) -> Candidate:
        with contextlib.ExitStack() as protected:
            protected.enter_context(self._problem.backend.beside_captures())
            runner = protected.enter_context(self._problem.runner())
            for batch in self._batches():
                with self._spending("compile_seconds"):
                    self._compile(batch)
                    self._load(batch, started)
                events.emit(events.SearchAdvanced(started, "timing", 0, len(batch)))
                with self._spending("timing_seconds"):
                    suspects.clear(batch)
                    self._verdict = runner.run(batch, crash_log, leader=self._verdict.winner)
                crash_log.acquit(*(candidate.name for candidate in survivors(batch)))
                self._tried += batch
            with self._spending("timing_seconds"):
                protected.close()
        if self._verdict.winner is None:
            failures = failures_of(self._candidates.values())
            crashed = [name for name, failure in failures.items() if failure.kind.fatal]
            if len(crashed) > 1:  # then the data was at fault
                crash_log.acquit(*crashed)
            raise no_viable_config(self._problem.key.kernel, failures)
        return self._verdict.winner

    def _new_trials(self) -> dict[str, Trial]:
        trials, tried = {}, set(self._tried)
        for name, candidate in self._candidates.items():
            earlier, failure = self._settled.get(name), candidate.failure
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
        )

    def run(self) -> Tuning:
        """Raises `NoViableConfigError`, `CannotTime` or `MemoryError`."""
        problem, key, clock = self._problem, self._problem.key, time.perf_counter()
        data = extents.measure(problem.call, problem.backend)
        # `previous` may be a mount's settled tuning, which hides the strikes in the local one.
        latest = None if self._previous is None else problem.store.get_tuning(key) or self._previous
        crash_log = CrashLog(self._ranks.local(problem.store), key, data)
        suspects = Suspects(problem, self._ranks.local(self._previous), crash_log, data)
        started = events.SearchStarted(key.kernel, key.values, len(self._candidates))
        events.emit(started)
        try:
            winner = self._find_winner(crash_log, suspects, started)
        except BaseException as error:
            if not isinstance(error, Exception):
                builds.abandon(self._builds())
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
