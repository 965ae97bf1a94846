"""Launches one kernel, with or without a tuner, and teaches its dispatcher to repeat each launch."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner, hooks
from cachetune._triton.kernel import Kernel, memory_key
from cachetune.compiler.pool import Priority
from cachetune.core import ConfigFailure, Failure, Guard, counters, events, guards, settings
from cachetune.core.errors import CompileVetoed
from cachetune.core.settings import Settings
from cachetune.runtime import arguments, preload, tensor_data
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend, Program
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, Resolved, run_pre_run_hooks, split
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.in_python import PythonDispatcher
from cachetune.runtime.dispatch.routes import Dispatcher, OnMiss, Reply, Route
from cachetune.runtime.repeats import Prepared, Repeat

MAX_REMEMBERED = 16384
"""A table that reaches this size starts again."""

_LAUNCH_KEYWORDS = frozenset({"grid", "stream", "warmup"})


@dataclasses.dataclass(frozen=True)
class Pick:
    """The config that a launch is to use."""

    name: str
    config: Config
    replaceable: bool
    """If it cannot run, the caller has another."""

    def rehearses(self, call: Call) -> bool:
        """A config that gives way must not leave its hook's effect. Only descriptors need the hook first."""
        return self.config.pre_hook is not None and self.replaceable and not call.has_descriptors


@dataclasses.dataclass(frozen=True)
class Called(events.LaunchEvent):
    call: Call
    pick: Pick


@dataclasses.dataclass
class Launch:
    """A launch that Python has made."""

    call: Call
    pick: Pick
    backend: Backend
    resolved: Resolved
    program: Program
    positional: int


@dataclasses.dataclass(eq=False)
class Loaded:
    """What a launcher keeps for as long as `guards` hold."""

    guards: tuple[Guard, ...]
    hold: Callable[[], bool]
    settings: Settings
    programs: dict[Hashable, Program | Failure] = dataclasses.field(default_factory=dict)
    inner_dispatchers: dict[Hashable, Dispatcher] = dataclasses.field(default_factory=dict)


class Launcher:
    """Call `dispatcher` to launch. A call that it has no route for goes to `on_miss`.

    That picks a config and passes it to `launch`. Calls that differ in an argument named in `by_value` get
    separate routes. Unless the kernel is plain, each route that is taken sets `owner.best_config`.
    """

    def __init__(
        self,
        kernel: Kernel,
        binder: Binder | None = None,
        *,
        on_miss: OnMiss,
        by_value: Collection[str] = (),
        owner: object = None,
    ) -> None:
        self.kernel = kernel
        self.binder = binder or Binder(kernel)
        self._by_value = by_value
        self._counter = "jit_launches" if kernel.plain else "fallback_launches"
        self._loaded: Loaded | None = None
        self.dispatcher = make_dispatcher(self.binder, on_miss, by_value, owner)

    def is_current(self, loaded: Loaded) -> bool:
        return loaded is self._loaded and loaded.hold()

    def loaded(self) -> Loaded:
        loaded = self._loaded
        return loaded if loaded is not None and self.is_current(loaded) else self.start_afresh()

    def start_afresh(self, also_watched: Iterable[Guard] = ()) -> Loaded:
        """Drop every program and route. The next ones last only while `also_watched` hold."""
        watched = (
            guards.watch(settings.state, "configured"),
            guards.watch_length(events.launch_listeners),
            *self.kernel.launch_guards(),
            *also_watched,
        )
        loaded = Loaded(watched, native.checker(watched), settings.current())
        self._loaded = loaded
        self.dispatcher.reset(watched)
        return loaded

    def forget_routes(self) -> None:
        """Send the next call of every kind to `on_miss`."""
        self.dispatcher.reset(self.loaded().guards)

    def backend_for(self, call: Call) -> Backend:
        """Raises `ValueError` if it cannot reach the call's tensors."""
        if not call.warmup:
            tensor_data.require(self.kernel.name, call.given)
        now = self.loaded().settings
        backend = selection.select(self.kernel, now.backend)
        preload.on_first_use(backend, now)
        for name, value in call.given.items():
            for tensor in arguments.tensors_in(value):
                backend.require(name, tensor)
        return backend

    def program(self, name: str, resolved: Resolved, backend: Backend) -> Program:
        """Compiled and loaded on first use. `name` is the config's. Raises `ConfigFailure`."""
        specialization = self.binder.specialize(backend.target, resolved.values)
        slot = (backend, hooks.instrumented(), memory_key([*specialization, *resolved.options.items()]))
        programs = self.loaded().programs
        program = programs.get(slot)
        if program is None:
            try:
                variant = self.binder.variant(backend.target, resolved, specialization)
                program = backend.load(backend.submit(variant, name, settings.current(), Priority.URGENT))
            except ConfigFailure as error:
                if error.failure.kind.accidental:
                    raise
                program = error.failure
            if len(programs) >= MAX_REMEMBERED:
                programs.clear()
            programs[slot] = program
        if isinstance(program, Failure):
            raise ConfigFailure.of(program)
        return program

    def launch(self, call: Call, pick: Pick, backend: Backend) -> Launch:
        """Launch from Python. Raises `ConfigFailure` if the config cannot run this call."""
        if events.launch_listeners:
            events.emit(Called(call, pick))
        return self._launch(call, pick, backend, self._prepare(call, pick, backend), call.positional)

    def _prepare(self, call: Call, pick: Pick, backend: Backend) -> Resolved:
        """Run the config's hook and the heuristics."""
        if pick.rehearses(call):
            self._rehearse(call, pick, backend, self.binder.resolve(call, pick.config))
        call.run_hook(pick.config)
        return self.binder.resolve(call, pick.config)

    def _rehearse(self, call: Call, pick: Pick, backend: Backend, resolved: Resolved) -> None:
        self.binder.grid(call, resolved)
        self.program(pick.name, resolved, backend)

    def _launch(
        self, call: Call, pick: Pick, backend: Backend, resolved: Resolved, positional: int
    ) -> Launch:
        """`positional` is how many arguments came by position when the user made the call."""
        tensor_data.require(self.kernel.name, resolved.values)  # with what hooks and heuristics have done
        grid = self.binder.grid(call, resolved)
        program = self.program(pick.name, resolved, backend)
        run_pre_run_hooks(self.kernel, positional, resolved.options, resolved.values)
        program.announce(resolved.values, trial=False)
        program.launch(grid, call.stream, resolved.values)
        counters.add(self._counter)
        return Launch(call, pick, backend, resolved, program, positional)

    def unreplaced(self, loaded: Loaded) -> Guard:
        """Every route needs it, as another thread may have started afresh while the route was being made."""
        return Guard(vars(self), "_loaded", loaded)

    def route(self, launch: Launch, loaded: Loaded, watched: Iterable[Guard] = ()) -> Route:
        """How the dispatcher repeats `launch`, while `watched` hold. `loaded` is from before the launch."""
        watched = (self.unreplaced(loaded), *watched)
        config, prepares = launch.pick.config, self._needs_preparing(launch)
        if events.launch_listeners or (prepares and not _LAUNCH_KEYWORDS.isdisjoint(self.kernel.parameters)):
            return Route(
                functools.partial(self._relaunch, launch.pick, launch.backend), None, config, {}, watched
            )
        if not prepares:
            return self._direct_route(launch, watched)
        return Route(self._prepared(launch).target, None, config, {}, watched)

    def _needs_preparing(self, launch: Launch) -> bool:
        """Whether the dispatcher could not tell the kernel's arguments from the call alone."""
        call, config = launch.call, launch.pick.config
        supplies_arguments = not config.all_kwargs().keys().isdisjoint(self.kernel.runtime_names)
        in_order = call.positional_names == tuple(self.binder.positional()[: call.positional])
        runs_python = config.pre_hook is not None or bool(self.kernel.heuristics)
        return runs_python or supplies_arguments or not in_order or not autotuner.is_plain(config)

    def _direct_route(self, launch: Launch, watched: tuple[Guard, ...]) -> Route:
        call, program, resolved = launch.call, launch.program, launch.resolved
        self.loaded()  # if a hook has just taken itself off, its return must not revive the guards
        # Each call brings its own, and a route must keep no tensor alive.
        brought = dict.fromkeys(name for name in call.given if name in resolved.values)
        constants = self.binder.grid_values(resolved) | brought
        observed = hooks.launch_hooks_active() or self.kernel.pre_run_hooks
        target: object = program.function
        if observed or target is None or isinstance(self.dispatcher, PythonDispatcher):
            before = functools.partial(run_pre_run_hooks, self.kernel, launch.positional, resolved.options)
            target = Repeat(
                program.repeater(resolved.values),
                program.compiled,
                positional=call.positional_names,
                named=tuple(brought)[call.positional :],
                values=resolved.values | brought,
                constants=constants,
                before=before if self.kernel.pre_run_hooks else None,
                count=counters.ticker(self._counter),
            ).run
        return Route(target, program.compiled, launch.pick.config, constants, watched)

    @hide_from_dynamo
    def _relaunch(self, pick: Pick, backend: Backend, args: Any, kwargs: Any, grid: object) -> Any:
        """The target of a route that settles only the config."""
        try:
            return self.launch(self.binder.bind(args, kwargs, grid), pick, backend).program.compiled
        except CompileVetoed:
            return None
        except ConfigFailure:
            return NotImplemented

    def _prepared(self, launch: Launch) -> Prepared:
        call, pick, config = launch.call, launch.pick, launch.pick.config
        dispatchers = self.loaded().inner_dispatchers
        slot = (launch.backend, pick.name, id(config), call.positional)
        inner = dispatchers.get(slot)
        if inner is None:
            if len(dispatchers) >= MAX_REMEMBERED:
                dispatchers.clear()
            on_miss = functools.partial(self._on_inner_miss, pick, launch.backend, call.positional)
            inner = dispatchers[slot] = make_dispatcher(self.binder, on_miss, self._by_value, None)
        watched = autotuner.config_guards(config) if autotuner.is_plain(config) else [guards.NEVER]
        return Prepared(
            call.positional_names,
            config,
            supplied=config.all_kwargs(),
            hook=config.pre_hook,
            rehearses=pick.rehearses(call),
            layers=tuple(map(dict, self.kernel.heuristics)),
            inner=inner,
            unedited=native.checker(tuple(watched)),
            defaults=dict(self.binder.defaults),
        )

    @hide_from_dynamo
    def _on_inner_miss(
        self, pick: Pick, backend: Backend, positional: int, args: Any, kwargs: Any, grid: object
    ) -> Reply:
        """For the dispatcher of one config, which gets every value after hooks and heuristics have run."""
        call = self.binder.bind(args, kwargs, grid)
        resolved = split(self.kernel, call.given, self.binder.defaults)
        self.backend_for(call)
        try:
            if call.warmup:
                self._rehearse(call, pick, backend, resolved)
                return None, None
            launch = self._launch(call, pick, backend, resolved, positional)
        except CompileVetoed:
            return NotImplemented if call.warmup else None, None
        except ConfigFailure:
            return NotImplemented, None
        return launch.program.compiled, self._direct_route(launch, ())
