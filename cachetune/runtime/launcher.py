"""Launches one kernel, with or without a tuner. routing.py teaches its dispatcher to repeat a launch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable

from cachetune._triton import hooks
from cachetune._triton.kernel import Kernel, Variant
from cachetune.compiler import feed
from cachetune.compiler.builds import Build
from cachetune.compiler.schedule import Priority
from cachetune.core import ConfigFailure, Failure, Guard, counters, events, guards, settings
from cachetune.core.settings import Settings
from cachetune.runtime import arguments, dry_runs, preload, tensor_data
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend, Program
from cachetune.runtime.binder import Binder, variant_slot
from cachetune.runtime.call import Call, Resolved, run_pre_run_hooks
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import detours, native
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.routes import Dispatcher, OnMiss

MAX_REMEMBERED = 16384
"""A table that reaches this size starts again."""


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


@dataclasses.dataclass(frozen=True)
class Foreseen(events.LaunchEvent):
    """A call that launches nothing: a plain kernel's warmup, or any call of a dry run."""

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
    detours: list[str] = dataclasses.field(default_factory=list)
    """Why warm launches do not go from C straight to the driver."""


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
        self.by_value = by_value
        self.counter = "jit_launches" if kernel.plain else "fallback_launches"
        self.misses = 0
        """How often one of its dispatchers had no route, and was given one."""
        self._loaded: Loaded | None = None
        self.dispatcher = make_dispatcher(self.binder, on_miss, by_value, owner)
        with contextlib.suppress(ValueError):  # the first call reports a bad setting
            feed.start(settings.current())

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

    def unreplaced(self, loaded: Loaded) -> Guard:
        """Every route needs it, as another thread may have started afresh while the route was being made."""
        return Guard(vars(self), "_loaded", loaded)

    def forget_routes(self) -> None:
        """Send the next call of every kind to `on_miss`."""
        self.dispatcher.reset(self.loaded().guards)

    def note_detour(self, reason: str) -> None:
        known = self.loaded().detours
        if reason not in known:
            known.append(reason)
            detours.say(self.kernel.name, reason)

    def backend_for(self, call: Call) -> Backend:
        """Raises `ValueError` if it cannot reach the call's tensors."""
        is_dry = dry_runs.current() is not None
        if not (call.warmup or is_dry):
            tensor_data.require(self.kernel.name, call.given)
        now = self.loaded().settings
        backend = selection.select(self.kernel, now.backend)
        preload.on_first_use(backend, now)
        feed.start(now)
        for name, value in () if is_dry else call.given.items():
            for tensor in arguments.tensors_in(value):
                backend.require(name, tensor)
        return backend

    def _build(self, name: str, slot: Hashable, make: Callable[[], Variant], backend: Backend) -> Build:
        return backend.submit(make(), name, settings.current(), Priority.URGENT)

    def program(self, name: str, resolved: Resolved, backend: Backend) -> Program:
        """Compiled and loaded on first use. `name` is the config's. Raises `ConfigFailure`."""
        specialization = self.binder.specialize(backend.target, resolved.values)
        slot = (backend, hooks.instrumented(), variant_slot(specialization, resolved))
        programs = self.loaded().programs
        program = programs.get(slot)
        if program is None:
            try:
                make = functools.partial(self.binder.variant, backend.target, resolved, specialization)
                program = backend.load(self._build(name, slot, make, backend))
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
        dry_runs.refuse("launches one config by itself")
        if events.launch_listeners:
            events.emit(Called(call, pick))
        return self.launch_resolved(call, pick, backend, self._prepare(call, pick, backend), call.positional)

    def _prepare(self, call: Call, pick: Pick, backend: Backend) -> Resolved:
        """Run the config's hook and the heuristics."""
        if pick.rehearses(call):
            self.rehearse(call, pick, backend, self.binder.resolve(call, pick.config))
        call.run_hook(pick.config)
        return self.binder.resolve(call, pick.config)

    def rehearse(self, call: Call, pick: Pick, backend: Backend, resolved: Resolved) -> None:
        """Raises `ConfigFailure` if a launch would."""
        self.binder.grid(call, resolved)
        self.program(pick.name, resolved, backend)

    def launch_resolved(
        self, call: Call, pick: Pick, backend: Backend, resolved: Resolved, positional: int
    ) -> Launch:
        """`positional` is how many arguments came by position when the user made the call."""
        tensor_data.require(self.kernel.name, resolved.values)  # with what hooks and heuristics have done
        grid = self.binder.grid(call, resolved)
        program = self.program(pick.name, resolved, backend)
        run_pre_run_hooks(self.kernel, positional, resolved)
        program.announce(resolved.values, trial=False)
        program.launch(grid, call.stream, resolved.values)
        counters.add(self.counter)
        return Launch(call, pick, backend, resolved, program, positional)
