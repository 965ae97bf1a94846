"""Chooses a config for each call, hands it to the launcher, and keeps the choice until a guard fails."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton.autotuner import watch_attribute
from cachetune._triton.failures import no_viable_config
from cachetune._triton.kernel import memory_key
from cachetune.core import ConfigFailure, Failure, events, guards, settings
from cachetune.core.errors import CompileVetoed
from cachetune.runner.ranks import declarations
from cachetune.runtime import dry_runs, routing
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, dtypes
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.routes import Reply
from cachetune.runtime.launcher import Foreseen, Launcher, Pick
from cachetune.store import open_store
from cachetune.tuning import ahead, lookup, modes, progress
from cachetune.tuning.memory import Memory, without_memory
from cachetune.tuning.problem import Choice, Policy, Problem, Source

events.subscribe(progress.listen)

_WITHOUT_TUNING = (Source.PINNED, Source.TABLE, Source.ONLY_CANDIDATE)
"""No stored winner names their binaries."""


@dataclasses.dataclass(frozen=True)
class TunedPick(Pick):
    """What a recording needs to know of a call."""

    tuner: "Tuner"
    candidates: Mapping[str, Config]


@dataclasses.dataclass(frozen=True)
class WarmingUp(events.LaunchEvent):
    """A call asks for its candidates' binaries, and for no launch."""

    tuner: "Tuner"
    call: Call
    candidates: Mapping[str, Config]


def _by_accident(failed: Mapping[str, Failure]) -> bool:
    return any(failure.kind.accidental for failure in failed.values())


class Tuner:
    """Call `launcher.dispatcher` to launch. It comes here only with calls that it has no route for.

    It serves for as long as `fits()`. Then the owner makes another, which takes over from `previous`.
    """

    def __init__(self, policy: Policy, binder: Binder | None = None, previous: "Tuner | None" = None) -> None:
        self.policy, self.kernel = policy, policy.kernel
        self._built_on = tuple(policy.built_on())
        self.fits = native.checker(self._built_on)
        self._remembered: Memory | None = None if previous is None else previous._remembered
        self._churn = progress.ChurnWatch(self.kernel.name, set(policy.key_names) - policy.buckets.keys())
        self.launcher = Launcher(
            self.kernel,
            binder,
            on_miss=self._on_miss,
            by_value=[*policy.key_names, *policy.checked_names],
            owner=policy.owner,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner has `None` in its place, and makes a tuner of its own."""
        return type(None), ()

    @hide_from_dynamo
    def _on_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Reply:
        if not self.fits():
            named = kwargs if grid is None else {"grid": grid, **kwargs}
            return self.policy.hand_over(args, named), None
        memory = self._memory()
        call = self.launcher.binder.bind(args, kwargs, grid)
        run = dry_runs.current()
        if run is not None:
            return self.foresee(call, run), None
        with contextlib.suppress(CompileVetoed):
            return (self.policy.warm_up(call), None) if call.warmup else self._launch(call, memory)
        return None, None

    def foresee(self, call: Call, run: dry_runs.DryRun) -> Any:
        """Take a call of a dry run. Gives what the call is to return."""
        return run.take(functools.partial(self._compile_ahead, call, run))

    def _compile_ahead(self, call: Call, run: dry_runs.DryRun) -> None:
        problem = self.problem(call)
        pinned = None if call.warmup else self.policy.pinned(call)
        if pinned is not None:
            problem = dataclasses.replace(problem, candidates=lookup.pinned(pinned).candidates)
        first = Choice(next(iter(problem.candidates)), problem.candidates, Source.STAND_IN)
        if not call.warmup:
            events.emit(Foreseen(call, self.pick(first)))
        ahead.compile_for(problem, run)
        state = vars(self.policy.owner)
        if "best_config" not in state:  # libraries read it after every call
            state["best_config"] = first.config
            run.undo.callback(state.pop, "best_config", None)

    def _launch(self, call: Call, memory: Memory) -> Reply:
        backend = self.launcher.backend_for(call)
        failed: dict[str, Failure] = {}
        while True:
            choice = self._choose(call, backend, failed)
            if choice is None:
                self.policy.skipped()
                return None, None
            self.policy.owner.best_config = choice.config
            # Taken before the launch, whose hooks may edit what they watch.
            watched = (*memory.state_of(choice.config).guards, *self.policy.call_guards(call))
            try:
                launch = self.launcher.launch(call, self.pick(choice), backend)
                break
            except ConfigFailure as error:  # a winner for other sizes or constexprs need not fit these
                failed[choice.name] = error.failure
        if choice.source in _WITHOUT_TUNING:
            open_store(memory.loaded.settings).keep(launch.program.binary)
        with contextlib.suppress(IndexError):  # another thread may be first
            record = choice.on_launch.pop()
            record(launch.program.binary)
        passing = _by_accident(failed) or any(failure.kind.transient for failure in failed.values())
        if choice.retry is not None or passing:
            return launch.program.compiled, None
        return launch.program.compiled, routing.route(self.launcher, launch, memory.loaded, watched)

    def pick(self, choice: Choice) -> Pick:
        replaceable = len(choice.candidates) > 1
        return TunedPick(choice.name, choice.config, replaceable, self, choice.candidates)

    def _choose(self, call: Call, backend: Backend, failed: Mapping[str, Failure]) -> Choice | None:
        pinned = None if failed else self.policy.pinned(call)
        if pinned is not None:
            return lookup.pinned(pinned)
        choice = self._recall(call, backend, failed)
        if choice is None or (choice.retry is not None and choice.retry()):
            problem = self.problem(call, backend, failed)
            choice = modes.decide(problem, attempts=0 if choice is None else choice.attempts)
            if choice is not None:
                self.adopt(problem, choice, failed)
        return choice

    def _recall(self, call: Call, backend: Backend, failed: Mapping[str, Failure]) -> Choice | None:
        """The choice that was made for calls like this, under the name that its config has now."""
        memory = self._memory()
        choice = memory.recall(self._slot(call, backend, failed), self.policy.stamp(call))
        if choice is None or memory.state_of(choice.config).is_called(choice.name):
            return choice
        if self.policy.verify_under(memory.loaded.settings) or len(memory.listed) == 1:
            return None
        renamed = memory.renamed(choice)
        return None if renamed.name in failed else renamed

    def _slot(self, call: Call, backend: Backend, failed: Mapping[str, Failure]) -> Hashable:
        """Equal for calls with the same unbucketed key, for which the same configs have failed."""
        values = self.policy.key_values(call.given, bucketed=False)
        keyed = [(name, without_memory(value)) for name, value in values.items()]
        options = [(name, value) for name, value in call.given.items() if name not in self.kernel.parameters]
        kinds = dtypes(self.kernel, call.given)
        alone = len(self.policy.owner.configs) == 1
        model = (backend.name, backend.target, backend.sm_count)
        return model, kinds, memory_key([*keyed, *options]), alone, tuple(sorted(failed))

    def problem(
        self, call: Call, backend: Backend | None = None, failed: Mapping[str, Failure] | None = None
    ) -> Problem:
        """The choice that this call poses, between the pruned configs that have not `failed`."""
        if self._memory().source != self.kernel.fingerprint.digest:  # a change that no launch watches for
            self.launcher.start_afresh()
        memory, failed = self._memory(), failed or {}
        backend = backend or self.launcher.backend_for(call)
        pruned = self.policy.candidates(call)
        candidates = memory.candidates(pruned, without=failed)
        if not candidates:
            raise no_viable_config(self.kernel.name, failed)
        if call.warmup:
            events.emit(WarmingUp(self, call, candidates))
        key = self.policy.winner_key(backend, call.given)
        now = settings.current()
        # What is decided after a fault of the machine serves this call alone.
        tunings = {} if _by_accident(failed) else memory.tables.tunings
        whole = memory.candidates(pruned, without=()) if failed else None
        return Problem(self.policy, self.launcher, call, backend, now, key, candidates, tunings, whole)

    def adopt(self, problem: Problem, choice: Choice, failed: Mapping[str, Failure] | None = None) -> None:
        """Make `choice` the answer to calls like the problem's."""
        call, failed = problem.call, failed or {}
        if choice.source is Source.SEARCH:
            self._churn.note(problem.key)
        ahead.withdraw(problem, choice)
        if not failed or choice.entry is not None:
            lookup.note_origin(problem, choice)
        try:
            if choice.source is not Source.STAND_IN and not failed:
                self.policy.decided(call, problem.key, choice)
        finally:  # a user's hook may have raised
            if not _by_accident(failed):
                self._memory().keep(
                    self._slot(call, problem.backend, failed), choice, self.policy.stamp(call)
                )

    def _memory(self) -> Memory:
        old = self._remembered
        if old is not None and self.launcher.is_current(old.loaded):
            return old
        owner = self.policy.owner
        watched = [guards.watch(declarations, "epoch"), *watch_attribute(owner, "configs")]
        loaded = self.launcher.start_afresh([*self._built_on, *watched, *self.policy.guards()])
        now = loaded.settings
        basis = (now.dir, now.verify, now.search, self.policy.basis())
        memory = Memory(loaded, self.kernel.fingerprint.digest, basis, owner.configs, old)
        self._remembered = memory
        return memory
