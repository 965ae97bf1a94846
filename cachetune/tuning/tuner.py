"""Chooses a config for each call, hands it to the launcher, and keeps the choice until a guard fails."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton.failures import no_viable_config
from cachetune._triton.kernel import memory_key
from cachetune.core import ConfigFailure, Failure, Guard, Key, Tuning, events, guards, settings
from cachetune.runner.ranks import declarations
from cachetune.runtime import configs
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, dtypes
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch.dispatcher import Reply
from cachetune.runtime.launcher import MAX_REMEMBERED, Launcher, Loaded, Pick
from cachetune.tuning import lookup, modes, progress
from cachetune.tuning.problem import Choice, Policy, Problem, Source

events.subscribe(progress.listen)


@dataclasses.dataclass(frozen=True)
class TunedPick(Pick):
    """What a recording needs to know of a call."""

    tuner: "Tuner"
    candidates: Mapping[str, Config]


@dataclasses.dataclass
class _Memory:
    """Valid while `loaded` is current and `guards` hold. The next keeps its winners if `basis` is equal."""

    loaded: Loaded
    guards: tuple[Guard, ...]
    basis: Hashable
    places: dict[int, Guard] = dataclasses.field(default_factory=dict)
    """By config, the guard that it is still at its place in the owner's list."""
    choices: dict[Hashable, Choice] = dataclasses.field(default_factory=dict)
    tunings: dict[Key, Tuning] = dataclasses.field(default_factory=dict)
    candidates: dict[Hashable, dict[str, Config]] = dataclasses.field(default_factory=dict)


class Tuner:
    """Call `launcher.dispatcher` to launch. It comes here only with calls that it has no route for."""

    def __init__(self, policy: Policy, binder: Binder | None = None) -> None:
        self.policy, self.kernel = policy, policy.kernel
        self._remembered: _Memory | None = None
        self._churn = progress.ChurnWatch(self.kernel.name, set(policy.key_names) - policy.buckets.keys())
        self.launcher = Launcher(
            self.kernel,
            binder,
            on_miss=self._on_miss,
            by_value=[*policy.key_names, *policy.checked_names],
            published=vars(policy.owner),
        )

    @hide_from_dynamo
    def _on_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Reply:
        memory = self._memory()
        call = self.launcher.binder.bind(args, kwargs, grid)
        if call.warmup:
            return self.policy.warm_up(call), None
        backend, routable = self.launcher.backend_for(call)
        failed: dict[str, Failure] = {}
        while True:
            choice = self._choose(call, backend, failed)
            if choice is None:
                self.policy.skipped()
                return None, None
            self.policy.owner.best_config = choice.config
            place = self._place(choice.config, memory)
            try:
                launch = self.launcher.launch(call, self.pick(choice), backend)
                break
            except ConfigFailure as error:  # a winner for other sizes or constexprs need not fit these
                failed[choice.name] = error.failure
        with contextlib.suppress(IndexError):  # another thread may be first
            record = choice.on_launch.pop()
            record()
        for_now = choice.retry is not None or any(failure.kind.transient for failure in failed.values())
        if for_now or not routable:
            return launch.program.compiled, None
        watched = (*memory.guards, *place, *self.policy.call_guards(call))
        return launch.program.compiled, self.launcher.route(launch, memory.loaded, watched)

    def pick(self, choice: Choice) -> Pick:
        replaceable = len(choice.candidates) > 1
        return TunedPick(choice.name, choice.config, replaceable, self, choice.candidates)

    def _choose(self, call: Call, backend: Backend, failed: Mapping[str, Failure]) -> Choice | None:
        pinned = None if failed else self.policy.pinned(call)
        if pinned is not None:
            return lookup.pinned(pinned)
        choice = self._memory().choices.get((self._slot(call, backend), frozenset(failed)))
        if choice is None or (choice.retry is not None and choice.retry()):
            problem = self.problem(call, backend, failed)
            choice = modes.decide(problem, attempts=0 if choice is None else choice.attempts)
            if choice is not None:
                self.adopt(problem, choice, failed)
        elif choice.source is not Source.STAND_IN and not failed:
            self.policy.recalled(call, choice)
        return choice

    def _slot(self, call: Call, backend: Backend) -> Hashable:
        """Equal for calls with the same unbucketed key."""
        values = self.policy.key_values(call.given, bucketed=False)
        options = [(name, value) for name, value in call.given.items() if name not in self.kernel.parameters]
        return backend.name, dtypes(self.kernel, call.given), memory_key([*values.items(), *options])

    def problem(
        self, call: Call, backend: Backend | None = None, failed: Mapping[str, Failure] | None = None
    ) -> Problem:
        """The choice that this call poses, between the pruned configs that have not `failed`."""
        memory, failed = self._memory(), failed or {}
        backend = backend or self.launcher.backend_for(call)[0]
        slot = self._slot(call, backend)
        if slot not in memory.candidates:
            if len(memory.candidates) >= MAX_REMEMBERED:
                memory.candidates, memory.choices, memory.tunings = {}, {}, {}
            memory.candidates[slot] = configs.by_identity(self.policy.candidates(call))
        candidates = {name: config for name, config in memory.candidates[slot].items() if name not in failed}
        if not candidates:
            raise no_viable_config(self.kernel.name, failed)
        key = self.policy.winner_key(backend, call.given)
        now = settings.current()
        return Problem(self.policy, self.launcher, call, backend, now, key, candidates, memory.tunings)

    def adopt(self, problem: Problem, choice: Choice, failed: Mapping[str, Failure] | None = None) -> None:
        """Make `choice` the answer to calls like the problem's."""
        slot = self._slot(problem.call, problem.backend)
        self._memory().choices[slot, frozenset(failed or ())] = choice
        if choice.source is Source.SEARCH:
            self._churn.note(problem.key)
        if choice.source is not Source.STAND_IN and not failed:
            self.policy.decided(problem.call, problem.key, choice)

    def _guards(self) -> tuple[Guard, ...]:
        owner = self.policy.owner
        watched = [guards.watch(declarations, "epoch"), guards.watch(owner, "configs")]
        if isinstance(owner.configs, list):
            watched.append(guards.watch_length(owner.configs))
        if len(owner.configs) == 1:  # scripts that sweep by hand edit a tuner's only config
            [config] = owner.configs
            watched += [guards.watch(config, name) for name in ("kwargs", "num_warps", "num_stages")]
            watched += [guards.watch(config.kwargs, name) for name in config.kwargs]
        return (*watched, *self.policy.guards())

    def _memory(self) -> _Memory:
        old = self._remembered
        if old and self.launcher.is_current(old.loaded) and guards.hold((*old.guards, *old.places.values())):
            return old
        loaded, watched = self.launcher.start_afresh(), self._guards()
        now, listed = loaded.settings, self.policy.owner.configs
        only = configs.identity(listed[0]) if len(listed) == 1 else None
        basis = (now.dir, now.verify, self.kernel.fingerprint.digest, tuple(map(id, listed)), only)
        memory = _Memory(loaded, watched, basis)
        if old is not None and old.basis == basis:
            choices = old.choices.copy().items()
            memory.choices = {slot: each for slot, each in choices if each.source is not Source.STAND_IN}
            memory.tunings, memory.candidates = old.tunings, old.candidates
        self._remembered = memory
        return memory

    def _place(self, config: Config, memory: _Memory) -> list[Guard]:
        """The guard that the config is still in the owner's list, if it is."""
        listed = self.policy.owner.configs
        if id(config) not in memory.places and isinstance(listed, list):
            for index, other in enumerate(listed):
                if other is config:
                    memory.places[id(config)] = Guard(listed, index, config)
        return [memory.places[id(config)]] if id(config) in memory.places else []
