"""The engine behind both decorators: from a call to a launch, remembering as much as stays true."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

from cachetune._triton import hooks
from cachetune._triton.failures import no_viable_config
from cachetune._triton.kernel import memory_key
from cachetune.core import counters, events, guards, settings
from cachetune.core.guards import Guard
from cachetune.core.keys import Key
from cachetune.core.records import ConfigFailure, Failure, FailureKind, Tuning
from cachetune.decorators.buckets import ChurnWatch
from cachetune.runner import declarations
from cachetune.runner import protection as arguments
from cachetune.runtime import call as calls
from cachetune.runtime import configs
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend, Program
from cachetune.runtime.call import Call, Resolved
from cachetune.runtime.dispatch.dispatcher import Dispatcher, Entry, SlowPath, make_dispatcher
from cachetune.tuning import modes as tuning
from cachetune.tuning import progress
from cachetune.tuning.problem import Choice, Policy, Problem

MAX_REMEMBERED = 16384
"""A table that reaches this size starts again."""

_READABLE = (torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None))

events.subscribe(progress.listen)


FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def hide_from_dynamo(function: FunctionT) -> FunctionT:
    """After a graph break, keep `torch.compile` from tracing this function and whatever it calls.

    `torch.compiler.disable` would do, but it imports Dynamo and adds a frame to every call.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _extension_reads(value: Any) -> bool:
    return all(map(_extension_reads, value)) if type(value) is tuple else type(value) in _READABLE


def _config_guards(config: configs.Config) -> list[Guard]:
    """Scripts that sweep by hand edit a tuner's only config, which Triton reads on every call."""
    fields = [guards.watch(config, name) for name in ("kwargs", "num_warps", "num_stages")]
    return fields + [guards.watch(config.kwargs, name) for name in config.kwargs]


@dataclasses.dataclass
class _Tables:
    """What a tuner remembers. All of it rests on `basis`, and all but its winners on `guards`."""

    guards: tuple[Guard, ...]
    backend: str
    basis: Hashable
    places: dict[int, Guard] = dataclasses.field(default_factory=dict)
    """That each config in use is still at its place in the list."""
    choices: dict[Hashable, Choice] = dataclasses.field(default_factory=dict)
    tunings: dict[Key, Tuning] = dataclasses.field(default_factory=dict)
    candidates: dict[Hashable, dict[str, configs.Config]] = dataclasses.field(default_factory=dict)
    programs: dict[Hashable, Program | Failure] = dataclasses.field(default_factory=dict)
    inner: dict[Hashable, Dispatcher] = dataclasses.field(default_factory=dict)


class Tuner:
    """Call `dispatcher` to launch. It comes back here only for what it has no entry for."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.kernel = policy.kernel
        self._tables: _Tables | None = None
        self._churn = ChurnWatch(self.kernel.name, [n for n in policy.key_names if n not in policy.buckets])
        self.dispatcher = self._dispatcher(self._call, by_value=[*policy.key_names, *policy.row_limits])

    def _dispatcher(self, slow: SlowPath, by_value: Any) -> Dispatcher:
        policy = self.policy
        return make_dispatcher(
            self.kernel,
            slow,
            positional=policy.positional(),
            defaults=policy.defaults,
            by_value={*by_value, *(policy.promised or ())},
            always_specialize=policy.promised is not None,
            published=vars(policy.owner),
        )

    def tables(self) -> _Tables:
        old = self._tables
        if old is not None and guards.hold((*old.guards, *old.places.values())):
            return old
        owner, fingerprint = self.policy.owner, self.kernel.fingerprint
        watched = (
            guards.watch(settings.state, "configured"),
            guards.watch(declarations.state, "epoch"),
            guards.watch_length(events.launch_listeners),
            guards.watch(owner, "configs"),
            *([guards.watch_length(owner.configs)] if isinstance(owner.configs, list) else []),
            *(_config_guards(owner.configs[0]) if len(owner.configs) == 1 else []),
            *hooks.launch_guards(self.kernel.jit),
            *fingerprint.guards,
            *self.policy.guards(),
        )
        now = settings.current()
        lone = len(owner.configs) == 1 and configs.identity(owner.configs[0])
        basis = (now.dir, now.verify, fingerprint.digest, tuple(map(id, owner.configs)), lone)
        tables = _Tables(watched, now.backend, basis)
        if old is not None and old.basis == basis:
            tables.choices = {
                slot: choice for slot, choice in old.choices.copy().items() if not choice.stand_in
            }
            tables.tunings, tables.candidates = old.tunings, old.candidates
        self._tables = tables
        self.dispatcher.reset(watched)
        return tables

    def forget_entries(self) -> None:
        """Send the next call of every kind back to Python, as a winner has changed."""
        self.dispatcher.reset((*self.tables().guards,))

    def backend_for(self, call: Call) -> tuple[Backend, bool]:
        """The backend, and whether later calls with tensors of the same devices need no check."""
        backend = selection.select(self.kernel, self.tables().backend)
        tensors = [(name, t) for name, value in call.given.items() for t in arguments.tensors_in(value)]
        return backend, all([backend.admits(name, tensor) for name, tensor in tensors])  # noqa: C419

    def _slot(self, call: Call, backend: Backend) -> Hashable:
        """Equal for calls with the same unbucketed key."""
        values = self.policy.key_values(call.given, bucketed=False)
        options = [(name, value) for name, value in call.given.items() if name not in self.kernel.parameters]
        return backend.name, calls.dtypes(self.kernel, call.given), memory_key([*values.items(), *options])

    def problem(self, call: Call, backend: Backend, failed: Mapping[str, Failure] | None = None) -> Problem:
        """The choice that this call poses, between the pruned configs that have not `failed`."""
        tables, slot = self.tables(), self._slot(call, backend)
        if slot not in tables.candidates:
            if len(tables.candidates) >= MAX_REMEMBERED:
                tables.candidates, tables.choices, tables.tunings = {}, {}, {}
            tables.candidates[slot] = configs.by_identity(self.policy.candidates(call))
        candidates = {
            name: config for name, config in tables.candidates[slot].items() if name not in (failed or ())
        }
        if not candidates:
            raise no_viable_config(self.kernel.name, failed or {})
        key = self.policy.winner_key(backend.name, calls.dtypes(self.kernel, call.given), call.given)
        return Problem(self.policy, call, backend, settings.current(), key, candidates)

    def adopt(self, problem: Problem, choice: Choice, failed: Mapping[str, Failure] | None = None) -> None:
        """Make `choice` the answer to calls like the problem's."""
        self.tables().choices[self._slot(problem.call, problem.backend), frozenset(failed or ())] = choice
        if choice.searched:
            self._churn.note(problem.key)
        if not choice.stand_in and not failed:
            self.policy.decided(problem.call, problem.key, choice)

    def _choose(self, call: Call, backend: Backend, failed: Mapping[str, Failure]) -> Choice | None:
        if not failed and (pinned := self.policy.pinned(call)) is not None:
            return Choice(name := configs.identity(pinned), pinned, {name: pinned})
        tables = self.tables()
        choice = tables.choices.get((self._slot(call, backend), frozenset(failed)))
        if choice is None or (choice.retry is not None and choice.retry()):
            problem = self.problem(call, backend, failed)
            if choice := tuning.decide(problem, tables.tunings, choice.attempts if choice else 0):
                self.adopt(problem, choice, failed)
        elif not choice.stand_in and not failed:
            self.policy.recalled(call, choice)
        return choice

    def program(self, name: str, resolved: Resolved, backend: Backend) -> Program:
        """Raises `ConfigFailure`."""
        specialization = self.policy.specialize(backend.target, resolved.values)
        slot = (backend, hooks.instrumented(), memory_key([*specialization, *resolved.options.items()]))
        programs = self.tables().programs
        if (program := programs.get(slot)) is None:
            now = settings.current()
            try:
                variant = self.kernel.variant(
                    backend.target, specialization, resolved.values, resolved.options
                )
                program = backend.load(variant, backend.request(variant, name, now, urgent=True), now)
            except ConfigFailure as error:
                program = error.failure
            if len(programs) >= MAX_REMEMBERED:
                programs.clear()
            programs[slot] = program
        if isinstance(program, Failure):
            raise ConfigFailure(program.kind, program.reason)
        return program

    def _resolve(self, call: Call, choice: Choice, backend: Backend, *, built: bool = False) -> Resolved:
        config = choice.config
        if config.pre_hook is not None:
            # A config that cannot run must not leave its hook's effect. Descriptors need the hook first.
            if len(choice.candidates) > 1 and not arguments.has_descriptor(tuple(call.given.values())):
                resolved = self.policy.resolve(call, config)
                calls.launch_grid(call.grid, self.policy.grid_values(resolved))
                if not built:
                    self.program(choice.name, resolved, backend)
            config.pre_hook(calls.hook_values(call, config))
        return self.policy.resolve(call, config)

    def _launch(self, call: Call, name: str, resolved: Resolved, backend: Backend) -> Program:
        grid = calls.launch_grid(call.grid, self.policy.grid_values(resolved))
        program = self.program(name, resolved, backend)
        calls.run_pre_run_hooks(self.kernel, call, resolved)
        if events.launch_listeners:
            events.emit(events.Launched(program, resolved.values, trial=False))
        program.launch(grid, call.stream, resolved.values)
        counters.add("fallback_launches")
        return program

    def launch(self, call: Call, choice: Choice, backend: Backend) -> tuple[Program, Resolved]:
        """Launch one config from Python. Raises `ConfigFailure` if it cannot run this call."""
        if events.launch_listeners:
            events.emit(events.Called(self, call, list(choice.candidates.values())))
        resolved = self._resolve(call, choice, backend)
        return self._launch(call, choice.name, resolved, backend), resolved

    @hide_from_dynamo
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[Any, Entry | None]:
        tables, call = self.tables(), self.policy.bind(args, kwargs, grid)
        if call.warmup:
            return self.policy.warm_up(call), None
        backend, lasting = self.backend_for(call)
        failed: dict[str, Failure] = {}
        while choice := self._choose(call, backend, failed):
            self.policy.owner.best_config = choice.config
            place = self._place(choice.config, tables)
            try:
                program, resolved = self.launch(call, choice, backend)
            except ConfigFailure as error:  # a winner for other sizes or constexprs need not fit these
                failed[choice.name] = error.failure
                continue
            with contextlib.suppress(IndexError):  # another thread may be first
                choice.on_launch.pop()()
            sized = any(failure.kind is FailureKind.GRID for failure in failed.values())
            if not lasting or sized or choice.retry is not None:
                return program.compiled, None
            # Another thread may have replaced the tables meanwhile.
            watched = (Guard(vars(self), "_tables", tables), *place, *self.policy.call_guards(call))
            target, constants = (
                self._target(call, choice, backend, program, resolved),
                self._constants(call, resolved),
            )
            return program.compiled, Entry(target, program.compiled, choice.config, constants, watched)
        self.policy.skipped()
        return None, None

    def _place(self, config: configs.Config, tables: _Tables) -> list[Guard]:
        listed = self.policy.owner.configs
        if id(config) not in tables.places and isinstance(listed, list):
            for index in (index for index, other in enumerate(listed) if other is config):
                tables.places[id(config)] = Guard(listed, index, config)
        return [tables.places[id(config)]] if id(config) in tables.places else []

    def _is_direct(self, program: Program, resolved: Resolved) -> bool:
        observed = hooks.launch_hooks_active() or events.launch_listeners or self.kernel.jit.pre_run_hooks
        values = [
            value for name, value in resolved.values.items() if not self.kernel.parameters[name].constexpr
        ]
        return program.function is not None and not observed and all(map(_extension_reads, values))

    def _constants(self, call: Call, resolved: Resolved) -> dict[str, Any]:
        values = self.policy.grid_values(resolved)
        return {
            name: None if name in call.given.keys() & resolved.values else v for name, v in values.items()
        }

    def _target(
        self, call: Call, choice: Choice, backend: Backend, program: Program, resolved: Resolved
    ) -> Any:
        """What later calls like this one go to: the loaded function, or Python first."""
        parameters, config = self.kernel.parameters, choice.config
        supplies_runtime = any(
            not parameters[name].constexpr for name in config.all_kwargs().keys() & parameters
        )
        in_order = list(call.given)[: call.positional] == list(self.policy.positional()[: call.positional])
        if not self._is_direct(program, resolved):
            return functools.partial(self._again, choice, backend, None)
        if config.pre_hook is not None or self.kernel.heuristics or supplies_runtime or not in_order:
            return functools.partial(self._again, choice, backend, self._inner(choice, backend))
        return program.function

    def _inner(self, choice: Choice, backend: Backend) -> Dispatcher:
        """A dispatcher for one config, which is given every value after hooks and heuristics have run."""

        def slow(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[Any, Entry | None]:
            call = calls.bind(self.kernel, (), args, kwargs, grid)
            resolved = calls.split(self.kernel, call.given, {})
            lasting = self.backend_for(call)[1]
            program = self._launch(call, choice.name, resolved, backend)
            entry = Entry(
                program.function, program.compiled, choice.config, self._constants(call, resolved), ()
            )
            return program.compiled, entry if lasting and self._is_direct(program, resolved) else None

        inner, slot = self.tables().inner, (backend, choice.name, id(choice.config))
        if slot not in inner:
            inner[slot] = self._dispatcher(slow, by_value=())
        return inner[slot]

    @hide_from_dynamo
    def _again(
        self, choice: Choice, backend: Backend, inner: Dispatcher | None, args: Any, kwargs: Any, grid: Any
    ) -> Any:
        """The entry of a call whose config is settled, but which needs Python before each launch."""
        call = self.policy.bind(args, kwargs, grid)
        try:
            if inner is None:
                return self.launch(call, choice, backend)[0].compiled
            resolved = self._resolve(call, choice, backend, built=not self.kernel.heuristics)
            stream = {} if call.stream is None else {"stream": call.stream}
            return inner.bind(call.grid)(**{**resolved.options, **resolved.values, **stream})
        except ConfigFailure:
            return self._call(args, kwargs, grid)[0]
