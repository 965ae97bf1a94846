"""Launches a kernel that has no tuner, with the constexprs and options that each call gives."""

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner, frontend, hooks, jitted, listeners
from cachetune._triton.device_caches import DeviceCaches
from cachetune._triton.failures import tritons_error
from cachetune._triton.kernel import Kernel, Variant
from cachetune._triton.loaded import CompiledKernel
from cachetune.compiler import reports
from cachetune.compiler.builds import Build
from cachetune.compiler.pool import CANCELLED
from cachetune.compiler.schedule import Priority
from cachetune.core import Guard, events, guards, log, records, settings
from cachetune.core.errors import CompileVetoed
from cachetune.core.records import Binary, ConfigFailure, Failure, FailureKind
from cachetune.runtime import dry_runs, impatience, routing
from cachetune.runtime.backends.base import Backend, Program
from cachetune.runtime.backends.gpu import Gpu
from cachetune.runtime.binder import Binder, variant_slot
from cachetune.runtime.call import Call, Grid, Resolved, is_option, launch_grid, run_pre_run_hooks
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.routes import OnMiss, Reply, Route
from cachetune.runtime.launcher import Foreseen, Launcher, Loaded, Pick
from cachetune.store import open_store

_NO_CONFIG = autotuner.Config({}, num_warps=None, num_stages=None, num_ctas=None)
AS_CALLED = Pick(records.AS_CALLED, _NO_CONFIG, False)


@dataclasses.dataclass(frozen=True)
class PlainPick(Pick):
    """Tells a recording whose call it is."""

    plain: "Plain"


class _Binder(Binder):
    """With no config to set them, options follow the rules of `JITFunction.run`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._also_options = [name for name in kernel.parameters if is_option(name)]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: object) -> Call:
        try:
            return super().bind(args, kwargs, grid)
        except TypeError as error:
            refusal = error
        known = {*self.kernel.parameters, "grid", "warmup", "stream"}
        unknown = {name: kwargs[name] for name in kwargs if name not in known and not is_option(name)}
        jitted.refuse_options(self.kernel, unknown)
        raise refusal

    def resolve(self, call: Call, config: Config) -> Resolved:
        """A parameter with an option's name is also that option, unless it is given by position."""
        resolved = super().resolve(call, config)
        for name in self._also_options:
            if name in call.positional_names:
                resolved.options.pop(name, None)
            elif name in call.given:
                resolved.options[name] = resolved.values[name]
        return resolved

    def grid(self, call: Call, resolved: Resolved) -> Grid:
        """Triton ignores a fourth size, and launches nothing for a negative one."""
        given = call.grid(self.grid_values(resolved)) if callable(call.grid) else call.grid
        if isinstance(given, (tuple, list)):
            given = tuple(0 if isinstance(size, int) and size < 0 else size for size in given[:3])
        return launch_grid(given, {})


def _error_of(variant: Variant, failure: Failure) -> BaseException:
    """Triton's own exception. That of its front end holds syntax trees, so the front end runs again."""
    if failure.kind in (FailureKind.FRONT_END, FailureKind.COMPILE):
        try:
            frontend.lower(variant)
        except ConfigFailure as error:
            return error.__cause__ or error
    return tritons_error(variant.kernel.name, failure)


def _compiled(build: Build) -> CompiledKernel:
    """Wait for it. As in Triton, a kernel that is too big raises only when it is loaded."""
    outcome = build.wait()
    if isinstance(outcome, Binary):
        return build.as_kernel(outcome)
    raise _error_of(build.variant, outcome)


class _Launcher(Launcher):
    """Does with each new program what Triton does after a compile, and raises Triton's errors."""

    def __init__(self, kernel: Kernel, on_miss: OnMiss) -> None:
        super().__init__(kernel, _Binder(kernel), on_miss=on_miss, owner=kernel.jit)
        self.caches = DeviceCaches(kernel)
        self.shown: weakref.WeakKeyDictionary[Program, tuple[Guard, ...]] = weakref.WeakKeyDictionary()
        """For each program, the guards that hold while it is in `device_caches`."""

    def program(self, name: str, resolved: Resolved, backend: Backend) -> Program:
        program = self._program(resolved, backend)
        if isinstance(program, Program):
            return program
        impatient = impatience.current()
        if impatient is None:
            self._failed(program, resolved, backend)
        else:
            impatient.failure = program
        raise tritons_error(self.kernel.name, program)

    def _build(self, name: str, slot: Hashable, make: Callable[[], Variant], backend: Backend) -> Build:
        impatient = impatience.current()
        if impatient is None:
            return super()._build(name, slot, make, backend)

        def submit(config: str) -> Build:
            return backend.submit(make(), config, settings.current(), Priority.NORMAL)

        return impatient.finished((self, slot), submit)

    def _load(self, resolved: Resolved, backend: Backend) -> Program | Failure:
        try:
            return super().program(AS_CALLED.name, resolved, backend)
        except ConfigFailure as error:
            return error.failure

    def _program(self, resolved: Resolved, backend: Backend) -> Program | Failure:
        program = self._load(resolved, backend)
        if program == CANCELLED:  # as when the thread that was compiling it is interrupted
            program = self._load(resolved, backend)
        if isinstance(program, Failure):
            return program
        watched = self.shown.get(program)
        if watched is not None and guards.hold(watched):
            return program
        if watched is not None and self.caches.find(program.variant) is None:  # someone has cleared it
            self.forget()
            return self._program(resolved, backend)
        compiled = program.compiled
        self.shown[program] = () if compiled is None else self.caches.show(program.variant, compiled)
        if impatience.current() is None:  # a sweep keeps its winners' alone
            open_store().keep(program.binary)  # it may have been built for a config that lost
        reports.tell(program.variant)
        return program

    def _failed(self, failure: Failure, resolved: Resolved, backend: Backend) -> CompiledKernel:
        """Raise Triton's error or, if the kernel is only too big to load, give it."""
        variant = self._variant(resolved, backend)
        if failure.kind is not FailureKind.RESOURCES:
            raise _error_of(variant, failure)
        return self.finish(self._submit(variant, backend), backend)

    def forget(self) -> None:
        """Every variant is new again, also to Triton's hooks."""
        reports.forget(self.kernel)
        self.start_afresh()

    def _variant(self, resolved: Resolved, backend: Backend) -> Variant:
        try:
            return self.binder.variant(backend.target, resolved)
        except ConfigFailure as error:
            refusal = error.__cause__ or error
        raise refusal

    def _submit(self, variant: Variant, backend: Backend, priority: Priority = Priority.URGENT) -> Build:
        return backend.submit(variant, AS_CALLED.name, settings.current(), priority)

    def finish(self, build: Build, backend: Backend) -> CompiledKernel:
        """Load the build if it fits. Only then do hooks hear of it, since they may set its module up."""
        compiled = _compiled(build)
        with contextlib.suppress(ConfigFailure):
            open_store().keep(backend.load(build).binary)
        self.caches.show(build.variant, compiled)
        build.report()
        return compiled

    def compile(self, variant: Variant, backend: Backend) -> Any:
        """Its kernel or, inside `triton.AsyncCompileMode`, a future. The interpreter has neither."""
        if not isinstance(backend, Gpu):
            return None
        if not listeners.wants_futures():
            return self.finish(self._submit(variant, backend), backend)
        build = self._submit(variant, backend, Priority.NORMAL)
        wait, finish = functools.partial(_compiled, build), functools.partial(self.finish, build, backend)
        return listeners.future(wait, finish, (self, backend, *variant.key_parts.values()))

    def warm_up(self, resolved: Resolved, backend: Backend) -> tuple[Any, Program | None]:
        """What `warmup` returns, and the program if it is loaded."""
        if listeners.wants_futures():
            variant = self._variant(resolved, backend)
            if self.caches.find(variant) is None:
                return self.compile(variant, backend), None
        program = self._program(resolved, backend)
        if isinstance(program, Program):
            return program.compiled, program
        return self._failed(program, resolved, backend), None


class Plain:
    """Call `launcher.dispatcher` to launch. It comes here only with calls that it has no route for.

    A kernel that `opted_in` does not heed the `jit` setting.
    """

    def __init__(self, function: Any, *, opted_in: bool = False) -> None:
        self.kernel = Kernel(function, plain=True)
        self.launcher = _Launcher(self.kernel, self._on_miss)
        self._function, self._opted_in = function, opted_in
        self._serves, self._is_decided = False, native.checker((guards.NEVER,))
        self._pick = PlainPick(AS_CALLED.name, AS_CALLED.config, False, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the function has `None` in its place."""
        return type(None), ()

    def serves(self) -> bool:
        """Whether calls are cachetune's to launch. If not, Triton finds nothing of cachetune's."""
        if not self._is_decided():
            watched = (guards.watch(settings.state, "configured"), jitted.driver_guard())
            self._serves = self._decide()
            self._is_decided = native.checker(watched)
            if not self._serves:
                self.give_back()
        return self._serves

    def _decide(self) -> bool:
        now = settings.current()
        if not (self._opted_in or now.jit):
            return False
        obstacle = jitted.obstacle(self.kernel.jit)
        if obstacle is not None:
            message = f"{self.kernel.name} is left to Triton, which may compile it, because {obstacle}"
            level = logging.WARNING if now.strict else logging.DEBUG
            log.once((message, level), message, level)
        return obstacle is None

    def give_back(self) -> None:
        if self.launcher.caches.withdraw():
            self.launcher.forget()

    @hide_from_dynamo
    def _on_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Reply:
        run = dry_runs.current()
        if run is not None:
            return run.take(functools.partial(self._compile_ahead, run, args, kwargs, grid)), None
        if not self.serves():
            return jitted.run_with_triton(self._function, args, kwargs, grid), None
        launcher = self.launcher
        loaded = launcher.loaded()
        call = launcher.binder.bind(args, kwargs, grid)
        try:
            if call.warmup:
                return self._warm_up(call, loaded)
            launch = launcher.launch(call, self._pick, launcher.backend_for(call))
        except ConfigFailure as error:
            raise tritons_error(self.kernel.name, error.failure) from None
        except CompileVetoed:
            return None, None
        return launch.program.compiled, routing.route(launcher, launch, loaded, self._watched(launch.program))

    def _compile_ahead(self, run: dry_runs.DryRun, args: Any, kwargs: Any, grid: object) -> None:
        if not self.serves():
            return
        binder, backend, now = self.launcher.binder, self._backend(), settings.current()
        call = binder.bind(args, kwargs, grid)
        events.emit(Foreseen(call, self._pick))
        resolved = binder.resolve(call, AS_CALLED.config)
        specialization = binder.specialize(backend.target, resolved.values)
        slot = (self, backend, variant_slot(specialization, resolved))
        if run.is_new(slot) and not (now.strict or hooks.needs_own_compiler()):
            with contextlib.suppress(ConfigFailure):  # the real call raises Triton's error
                variant = binder.variant(backend.target, resolved, specialization)
                backend.submit(variant, AS_CALLED.name, now, Priority.AHEAD).detach()

    def _watched(self, program: Program) -> tuple[Guard, ...]:
        return (jitted.driver_guard(), *self.launcher.shown[program])

    def _backend(self) -> Backend:
        """For a compile alone, whose tensors only stand for their types and can be on any device."""
        return self.launcher.backend_for(Call({}, 0, None, warmup=True))

    def _warm_up(self, call: Call, loaded: Loaded) -> Reply:
        """Some programs warm a kernel up before each launch, so this gets a route too."""
        events.emit(Foreseen(call, self._pick))
        resolved = self.launcher.binder.resolve(call, AS_CALLED.config)
        run_pre_run_hooks(self.kernel, call.positional, resolved)
        compiled, program = self.launcher.warm_up(resolved, self._backend())
        if program is None or events.launch_listeners or self.kernel.pre_run_hooks:
            return compiled, None
        watched = (self.launcher.unreplaced(loaded), *self._watched(program))
        return compiled, Route(lambda *call: compiled, compiled, AS_CALLED.config, {}, watched)

    def preload(self, specialization_data: str) -> Any:
        backend = self._backend()
        variant = jitted.preloaded_variant(self.kernel, backend.target, specialization_data)
        try:
            return self.launcher.compile(variant, backend)
        except CompileVetoed:
            return None
