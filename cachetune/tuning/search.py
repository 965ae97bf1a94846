"""One search: which candidates enter, their compiles, their races, and the record of it all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from cachetune._triton.failures import no_viable_config
from cachetune.compiler import builds as compiler
from cachetune.core import counters, events
from cachetune.core.records import Binary, ConfigFailure, FailureKind, Trial, Tuning
from cachetune.runner import declarations
from cachetune.runner import protection as arguments
from cachetune.runner.crash_log import SUSPECT, Journal
from cachetune.runner.trials import Entrant, Team, open_arena
from cachetune.runtime import call as calls
from cachetune.runtime import configs
from cachetune.runtime.call import Call, Resolved
from cachetune.tuning import lookup as history
from cachetune.tuning.problem import Policy, Problem
from cachetune.tuning.strategies.strategy import SearchState

LEADERS = 3
"""How many of the best known configs race again when the list of configs has changed."""

_TEAM_BATCH = 8


def preview(policy: Policy, call: Call, config: configs.Config) -> Resolved:
    """The call as this config would launch it, with the caller's arguments left alone.

    A config's hook may set a descriptor's block shape, which is part of the signature. So where
    there are descriptors, the hook runs on copies of them that have no data.
    """
    if config.pre_hook is None or not arguments.has_descriptor(tuple(call.given.values())):
        return policy.resolve(call, config)
    originals: dict[int, Any] = {}

    def hooked(device: str | None) -> dict[str, Any]:
        def substitute(tensor: Any) -> Any:
            blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
            duplicate = blank if device else tensor.detach().clone()
            originals[id(duplicate)] = (tensor, duplicate)
            return duplicate

        given = {name: arguments.map_tensors(value, substitute) for name, value in call.given.items()}
        config.pre_hook(calls.hook_values(call.with_values(given), config))
        return given

    try:
        given = hooked("meta")
    except (RuntimeError, NotImplementedError):  # the hook needs data after all
        given = hooked(None)
    restored = {
        name: arguments.map_tensors(value, lambda tensor: originals.get(id(tensor), (tensor,))[0])
        for name, value in given.items()
    }
    return policy.resolve(call.with_values(restored), config)


class Contest:
    def __init__(self, problem: Problem, previous: Tuning | None) -> None:
        self._problem = problem
        self._team = Team(declarations.declared(problem.policy.kernel.jit).gather)
        self._previous = previous
        self._known = {} if self._team.shared else history.settled_trials(previous, problem)
        self._entrants = {name: Entrant(name, config) for name, config in problem.candidates.items()}
        self._tried: list[Entrant] = []
        self._winner: Entrant | None = None
        self._noisy = False
        self._seconds = {"compile_seconds": 0.0, "timing_seconds": 0.0}
        for name in self._known.keys() & self._entrants.keys():
            self._entrants[name].verified = self._known[name].verified
        for name, failure in ({} if self._team.shared else history.rejected(previous, problem)).items():
            if name in self._entrants:
                self._entrants[name].failure = failure

    def _leaders(self) -> list[Entrant]:
        timed = [
            (trial.ms, name) for name, trial in self._known.items() if trial.ms and name in self._entrants
        ]
        return [self._entrants[name] for _, name in sorted(timed)[:LEADERS]]

    def _proposals(self) -> Iterator[list[Entrant]]:
        problem, entrants = self._problem, list(self._entrants.values())
        assert problem.policy.strategy is not None
        index = {entrant.name: position for position, entrant in enumerate(entrants)}
        points = [configs.parameters(entrant.config) for entrant in entrants]
        hints = [] if self._team.shared else [index[name] for name in history.nearby_winners(problem)]
        workers = _TEAM_BATCH if self._team.shared else compiler.worker_count(problem.settings)
        while True:
            times = {index[name]: trial.ms for name, trial in self._known.items() if name in index}
            times |= {index[e.name]: None for e in entrants if e.failure is not None and e not in self._tried}
            times |= {index[e.name]: None if e.failure or not e.timing else e.timing.ms for e in self._tried}
            proposed = list(problem.policy.strategy.propose(SearchState(points, times, hints, workers)))
            if bad := [position for position in proposed if position not in range(len(entrants))]:
                raise ValueError(
                    f"the search strategy proposed {bad[0]!r}, but there are {len(entrants)} candidates"
                )
            if not (
                batch := [entrants[position] for position in dict.fromkeys(proposed) if position not in times]
            ):
                return
            yield batch

    def batches(self) -> Iterator[list[Entrant]]:
        """Each is asked for once the one before it has raced."""
        if self._problem.policy.strategy is None:
            yield [e for e in self._entrants.values() if e.name not in self._known] + self._leaders()
        else:
            yield from filter(None, [self._leaders()])
            yield from self._proposals()
        # What worked for other arguments, or what a strategy favoured, may all have failed.
        while self._winner is None and (rest := [e for e in self._entrants.values() if e not in self._tried]):
            yield rest[:64]

    def enter(self, batch: Sequence[Entrant], urgent: str | None = None) -> list[compiler.Build]:
        """Start the batch's compiles, slowest first so that no worker is left with a long one at the end."""
        problem = self._problem
        for entrant in sorted(
            batch, key=lambda e: (e.name != urgent, -compiler.expected_cost(e.config.all_kwargs()))
        ):
            if entrant.build is None and entrant.failure is None:
                try:
                    resolved = preview(problem.policy, problem.call, entrant.config)
                    grid = calls.launch_grid(problem.call.grid, problem.policy.grid_values(resolved))
                    if not all(grid) and not self._team.shared:
                        raise ConfigFailure(
                            FailureKind.GRID, "its grid is empty, so it would win by doing nothing"
                        )
                    entrant.note_supplied(problem.call, resolved)
                    entrant.variant = problem.policy.variant(problem.backend.target, resolved)
                    entrant.build = problem.backend.request(
                        entrant.variant, entrant.name, problem.settings, urgent=entrant.name == urgent
                    )
                except ConfigFailure as error:
                    entrant.failure = error.failure
        return [entrant.build for entrant in batch if entrant.build is not None]

    def prefetch(self, urgent: str) -> list[compiler.Build]:
        """Start the compiles of the first batch and, ahead of them, of this candidate."""
        return self.enter([*next(self.batches(), []), self._entrants[urgent]], urgent)

    def _load(self, batch: Sequence[Entrant], started: events.SearchStarted) -> None:
        problem, waiting = self._problem, [entrant for entrant in batch if entrant.failure is None]
        while waiting:
            events.emit(events.SearchAdvanced(started, "compiling", len(batch) - len(waiting), len(batch)))
            assert waiting[0].build is not None
            waiting[0].build.ready.wait(0.2)
            for entrant in list(waiting):
                assert entrant.variant is not None and entrant.build is not None
                if entrant.build.ready.is_set():
                    waiting.remove(entrant)
                    try:
                        entrant.program = problem.backend.load(
                            entrant.variant, entrant.build, problem.settings, trial=True
                        )
                    except ConfigFailure as error:
                        entrant.failure = error.failure
        self._team.share_failures(batch)

    def _likeness(self, entrant: Entrant) -> Hashable:
        """Equal for entrants that launch the same code in the same way."""
        assert entrant.program is not None
        binary = entrant.program.binary
        if self._team.shared or not binary.code:
            return entrant.name
        launch = [binary.metadata.get(name) for name in ("shared", "num_warps", "num_ctas")]
        return binary.code, repr(launch), repr(entrant.config.kwargs), id(entrant.config.pre_hook)

    def _race(self, batch: Sequence[Entrant], journal: Journal) -> None:
        groups: dict[Hashable, list[Entrant]] = {}
        for entrant in [*filter(None, [self._winner]), *batch]:
            if entrant.failure is None:
                groups.setdefault(self._likeness(entrant), []).append(entrant)
        if not (field := [group[0] for group in groups.values()]):
            return
        with open_arena(self._problem, field, self._team) as arena:
            for entrant in batch:
                arena.report(entrant)
            arena.qualify(field, journal)
            self._winner = None
            if field := [entrant for entrant in field if entrant.failure is None]:
                self._winner, self._noisy = arena.race(field)
                arena.finish(self._winner)
        counters.add("configs_timed", sum(entrant in batch for entrant in field))
        for first, *alike in groups.values():
            for entrant in alike:
                entrant.timing, entrant.failure, entrant.verified = (
                    first.timing,
                    first.failure,
                    first.verified,
                )

    @contextlib.contextmanager
    def _spending(self, counter: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[counter] += (seconds := time.perf_counter() - started)
        counters.add(counter, seconds)

    def _compete(self, journal: Journal, started: events.SearchStarted) -> None:
        retrying = self._previous is not None and self._previous.provisional
        for name, failure in journal.barred(self._entrants.keys(), retrying=retrying).items():
            self._entrants[name].failure = failure
        for batch in self.batches():
            with self._spending("compile_seconds"):
                self.enter(batch)
                self._load(batch, started)
            events.emit(events.SearchAdvanced(started, "timing", 0, len(batch)))
            with self._spending("timing_seconds"):
                self._race(batch, journal)
            self._tried += batch

    def _trial(self, entrant: Entrant) -> Trial:
        trial = Trial(entrant.name, configs.parameters(entrant.config), failure=entrant.failure)
        if entrant.failure is None and (times := entrant.timing) and math.isfinite(times.ms):
            low, high = (time if math.isfinite(time) else times.ms for time in (times.low_ms, times.high_ms))
            trial = dataclasses.replace(trial, ms=times.ms, low_ms=low, high_ms=high, samples=times.samples)
        binary = entrant.build and entrant.build.outcome
        if isinstance(binary, Binary) and binary.metadata:
            shared = binary.metadata.get("shared")
            trial = dataclasses.replace(
                trial, binary=binary.key.digest, compile_ms=binary.compile_ms, shared=shared
            )
        if entrant.program is not None:
            trial = dataclasses.replace(
                trial, registers=entrant.program.registers, spills=entrant.program.spills
            )
        earlier = self._known.get(entrant.name)
        reference = self._problem.reference or (earlier and earlier.reference) or None
        return dataclasses.replace(trial, verified=entrant.verified, reference=reference)

    def _record(self, winner: Entrant) -> Tuning:
        previous, entrants = self._previous, self._entrants.values()
        trials = {trial.config: trial for trial in previous.trials} if previous else {}
        tried = [e for e in entrants if e in self._tried or (e.failure and e.name not in self._known)]
        trials |= {entrant.name: self._trial(entrant) for entrant in tried}
        decisions = dict(previous.decisions) if previous and not previous.provisional else {}
        return Tuning(
            key=self._problem.key,
            winner=winner.name,
            trials=tuple(trials.values()),
            decisions={**decisions, self._problem.list_digest: winner.name},
            created=time.time(),
            provisional=self._noisy or any(entrant.failure == SUSPECT for entrant in entrants),
            compile_seconds=self._seconds["compile_seconds"]
            + (previous.compile_seconds if previous else 0.0),
            timing_seconds=self._seconds["timing_seconds"] + (previous.timing_seconds if previous else 0.0),
        )

    def run(self) -> Tuning:
        """Raises `NoViableConfigError`, `CannotTime` or `MemoryError`."""
        key, clock = self._problem.key, time.perf_counter()
        journal = Journal(self._problem.store, key, enabled=not self._team.shared)
        events.emit(started := events.SearchStarted(key.kernel, key.values, len(self._entrants)))
        try:
            self._compete(journal, started)
            failures = {name: e.failure for name, e in self._entrants.items() if e.failure is not None}
            if self._winner is None:
                raise no_viable_config(key.kernel, failures)
        except BaseException as error:
            if not isinstance(error, Exception):
                compiler.abandon(entrant.build for entrant in self._entrants.values() if entrant.build)
            summary = str(error).partition("\n")[0].rstrip(":") or type(error).__name__
            events.emit(events.SearchFinished(started, time.perf_counter() - clock, error=summary))
            raise
        finally:
            journal.close()
            for entrant in self._entrants.values():
                if entrant.program is not None:
                    entrant.program.close()
        counters.add("searches")
        winner = self._winner
        ms = winner.timing.ms if winner.timing else None
        events.emit(
            events.SearchFinished(started, time.perf_counter() - clock, winner.name, ms, None, failures)
        )
        return self._record(winner)
