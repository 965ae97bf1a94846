"""Launches one kernel, with or without a tuner, and teaches its dispatcher to repeat each launch."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner, hooks
from cachetune._triton.kernel import Kernel, memory_key
from cachetune._triton.loaded import CompiledKernel
from cachetune.compiler.pool import Priority
from cachetune.core import ConfigFailure, Failure, Guard, counters, events, guards, settings
from cachetune.core.errors import CompileVetoed
from cachetune.core.settings import Settings
from cachetune.runtime import arguments, tensor_data
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend, Program
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, Resolved, bind, split
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.dispatcher import Dispatcher, OnMiss, Reply, Route, make_dispatcher

MAX_REMEMBERED = 16384
"""A table that reaches this size starts again."""


@dataclasses.dataclass(frozen=True)
class Pick:
    """The config that a launch is to use."""

    name: str
    config: Config
    replaceable: bool
    """If it cannot run, the caller has another."""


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
        self._on_miss = on_miss
        self._loaded: Loaded | None = None
        self.dispatcher = make_dispatcher(
            self.binder, self._on_miss, by_value, None if kernel.plain else owner
        )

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
        backend = selection.select(self.kernel, self.loaded().settings.backend)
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
        return self._launch(call, pick, backend, self._prepare(call, pick, backend))

    def _prepare(self, call: Call, pick: Pick, backend: Backend, *, built: bool = False) -> Resolved:
        """Run the config's hook and the heuristics. `built` says that the program is known to exist."""
        # A config that gives way must not leave its hook's effect. Only descriptors need the hook first.
        if pick.config.pre_hook is not None and pick.replaceable and not call.has_descriptors:
            resolved = self.binder.resolve(call, pick.config)
            self.binder.grid(call, resolved)
            if not built:
                self.program(pick.name, resolved, backend)
        call.run_hook(pick.config)
        return self.binder.resolve(call, pick.config)

    def _launch(self, call: Call, pick: Pick, backend: Backend, resolved: Resolved) -> Launch:
        tensor_data.require(self.kernel.name, resolved.values)  # with what hooks and heuristics have done
        grid = self.binder.grid(call, resolved)
        program = self.program(pick.name, resolved, backend)
        call.run_pre_run_hooks(self.kernel, resolved)
        program.announce(resolved.values, trial=False)
        program.launch(grid, call.stream, resolved.values)
        counters.add("jit_launches" if self.kernel.plain else "fallback_launches")
        return Launch(call, pick, backend, resolved, program)

    def route(self, launch: Launch, loaded: Loaded, watched: Iterable[Guard] = ()) -> Route:
        """How the dispatcher repeats `launch`, while `watched` hold. `loaded` is from before the launch."""
        unreplaced = Guard(vars(self), "_loaded", loaded)  # as another thread may do meanwhile
        watched = (unreplaced, *watched)
        if not self._c_can_launch(launch):
            inner = None
        elif self._needs_python_first(launch):
            inner = self._inner_dispatcher(launch.pick, launch.backend)
        else:
            return self._direct_route(launch, watched)
        repeat = functools.partial(self._repeat, launch.pick, launch.backend, inner)
        return Route(repeat, None, launch.pick.config, {}, watched)

    def _direct_route(self, launch: Launch, watched: tuple[Guard, ...]) -> Route:
        constants = self.binder.grid_values(launch.resolved)
        for name in launch.call.given.keys() & launch.resolved.values.keys():
            constants[name] = None  # each call brings its own, and a route must keep no tensor alive
        return Route(launch.program.function, launch.program.compiled, launch.pick.config, constants, watched)

    def _c_can_launch(self, launch: Launch) -> bool:
        observed = hooks.launch_hooks_active() or events.launch_listeners or self.kernel.pre_run_hooks
        if observed or launch.program.function is None:
            return False
        return all(native.reads(launch.resolved.values[name]) for name in self.kernel.runtime_names)

    def _needs_python_first(self, launch: Launch) -> bool:
        """Whether the dispatcher could not tell the kernel's arguments from the call alone."""
        call, config = launch.call, launch.pick.config
        supplies_arguments = not config.all_kwargs().keys().isdisjoint(self.kernel.runtime_names)
        in_order = list(call.given)[: call.positional] == list(self.binder.positional()[: call.positional])
        runs_python = config.pre_hook is not None or bool(self.kernel.heuristics)
        return runs_python or supplies_arguments or not in_order or not autotuner.is_plain(config)

    @hide_from_dynamo
    def _repeat(
        self, pick: Pick, backend: Backend, inner: Dispatcher | None, args: Any, kwargs: Any, grid: object
    ) -> CompiledKernel | None:
        """The route of a call whose config is settled, but which needs Python before each launch."""
        call = self.binder.bind(args, kwargs, grid)
        try:
            if inner is None:
                if pick.config.pre_hook is not None or self.kernel.heuristics:  # they may touch the data
                    tensor_data.require(self.kernel.name, call.given)
                return self.launch(call, pick, backend).program.compiled
            resolved = self._prepare(call, pick, backend, built=not self.kernel.heuristics)
            stream = {} if call.stream is None else {"stream": call.stream}
            return inner.bind(call.grid)(**{**resolved.options, **resolved.values, **stream})
        except CompileVetoed:
            return None
        except ConfigFailure:
            pass  # outside this block, so that no later error is chained to it
        return self._on_miss(args, kwargs, grid)[0]

    def _inner_dispatcher(self, pick: Pick, backend: Backend) -> Dispatcher:
        """A dispatcher for one config, which is given every value after hooks and heuristics have run."""

        def on_miss(args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Reply:
            call = bind(self.kernel, (), args, kwargs, grid)
            self.backend_for(call)
            launch = self._launch(call, pick, backend, split(self.kernel, call.given, {}))
            if not self._c_can_launch(launch):
                return launch.program.compiled, None
            return launch.program.compiled, self._direct_route(launch, ())

        dispatchers = self.loaded().inner_dispatchers
        slot = (backend, pick.name, id(pick.config))
        if slot not in dispatchers:
            if len(dispatchers) >= MAX_REMEMBERED:
                dispatchers.clear()
            dispatchers[slot] = make_dispatcher(self.binder, on_miss, (), None)
        return dispatchers[slot]
