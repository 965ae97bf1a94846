"""Makes the route by which a dispatcher repeats a launch that Python has made."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner, hooks
from cachetune._triton.loaded import StoredKernel
from cachetune.core import ConfigFailure, Guard, counters, events, guards
from cachetune.core.errors import CompileVetoed
from cachetune.runtime import dry_runs
from cachetune.runtime.backends.base import Backend, Program
from cachetune.runtime.backends.gpu import GpuProgram
from cachetune.runtime.call import pre_run_hooks, split
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.in_python import PythonDispatcher
from cachetune.runtime.dispatch.routes import Reply, Route
from cachetune.runtime.launcher import MAX_REMEMBERED, Launch, Launcher, Loaded, Pick
from cachetune.runtime.repeats import Prepared, Repeat

_LAUNCH_KEYWORDS = frozenset({"grid", "stream", "warmup"})
_MANY_MISSES = 200
_NO_ROUTES = (
    f"its calls have found no route {_MANY_MISSES} times: a key value, a constexpr, a global or a config "
    "keeps changing, or an argument is one that C cannot read or pass"
)


def route(launcher: Launcher, launch: Launch, loaded: Loaded, watched: Iterable[Guard] = ()) -> Route:
    """How the dispatcher repeats `launch`, while `watched` hold. `loaded` is from before the launch."""
    watched = (launcher.unreplaced(loaded), *watched)
    config, prepares = launch.pick.config, _needs_preparing(launcher, launch)
    reason = _why_relaunched(launcher, prepares)
    if reason is not None:
        launcher.note_detour(reason)
        relaunch = functools.partial(_relaunch, launcher, launch.pick, launch.backend)
        return Route(relaunch, None, config, {}, watched)
    if not prepares:
        return _direct_route(launcher, launch, watched)
    _count_miss(launcher)
    return Route(_prepared(launcher, launch).target, None, config, {}, watched)


def _why_relaunched(launcher: Launcher, prepares: bool) -> str | None:
    """Why Python has to bind each call again, or `None`."""
    if events.launch_listeners:
        return "they are being watched, as by `record`, `dump_ir` or `profile`"
    taken = sorted(_LAUNCH_KEYWORDS.intersection(launcher.kernel.parameters))
    if prepares and taken:
        return f"it has a parameter named {taken[0]!r}, and its config or heuristics have to be applied"
    return None


def _why_repeated(launcher: Launcher, program: Program) -> Iterator[str]:
    """Each reason for Python to make the launch, once the dispatcher has found its route."""
    if isinstance(launcher.dispatcher, PythonDispatcher):
        yield launcher.dispatcher.reason
    elif program.function is None:
        yield _why_without_function(program)
    if hooks.launch_hooks_active():
        yield "Triton's launch hooks are set, perhaps by a profiler such as Proton"
    if launcher.kernel.pre_run_hooks:
        yield "it has pre-run hooks"


def _why_without_function(program: Program) -> str:
    if not isinstance(program, GpuProgram):
        return "it runs in Triton's interpreter"
    if isinstance(program.compiled, StoredKernel):
        return program.spec.obstacle or "Triton has loaded it"
    return hooks.own_compiler_reason() or "a stage of Triton's compiler is patched"


def _count_miss(launcher: Launcher) -> None:
    """A dispatcher does not say why it has no route, or keeps none."""
    launcher.misses += 1
    if launcher.misses == _MANY_MISSES and not launcher.loaded().detours:
        launcher.note_detour(_NO_ROUTES)


def _needs_preparing(launcher: Launcher, launch: Launch) -> bool:
    """Whether the dispatcher could not tell the kernel's arguments from the call alone."""
    call, config = launch.call, launch.pick.config
    supplies_arguments = not config.all_kwargs().keys().isdisjoint(launcher.kernel.runtime_names)
    in_order = call.positional_names == tuple(launcher.binder.positional()[: call.positional])
    runs_python = config.pre_hook is not None or bool(launcher.kernel.heuristics)
    return runs_python or supplies_arguments or not in_order or not autotuner.is_plain(config)


def _direct_route(launcher: Launcher, launch: Launch, watched: tuple[Guard, ...]) -> Route:
    call, program, resolved = launch.call, launch.program, launch.resolved
    launcher.loaded()  # if a hook has just taken itself off, its return must not revive the guards
    # Each call brings its own, and a route must keep no tensor alive.
    brought = dict.fromkeys(name for name in call.given if name in resolved.values)
    constants = launcher.binder.grid_values(resolved) | brought
    reasons = list(_why_repeated(launcher, program))
    for reason in reasons:
        launcher.note_detour(reason)
    _count_miss(launcher)
    target: object = program.function
    if reasons:
        before = pre_run_hooks(launcher.kernel, launch.positional, resolved.options)
        target = Repeat(
            program.repeater(resolved.values),
            program.compiled,
            positional=call.positional_names,
            named=tuple(brought)[call.positional :],
            values=resolved.values | brought,
            options={name: constants[name] for name in constants.keys() - resolved.values.keys()},
            before=before if launcher.kernel.pre_run_hooks else None,
            count=counters.ticker(launcher.counter),
        ).run
    return Route(target, program.compiled, launch.pick.config, constants, watched)


@hide_from_dynamo
def _relaunch(launcher: Launcher, pick: Pick, backend: Backend, args: Any, kwargs: Any, grid: object) -> Any:
    """The target of a route that settles only the config."""
    if dry_runs.current() is not None:
        return NotImplemented
    try:
        return launcher.launch(launcher.binder.bind(args, kwargs, grid), pick, backend).program.compiled
    except CompileVetoed:
        return None
    except ConfigFailure:
        return NotImplemented


def _prepared(launcher: Launcher, launch: Launch) -> Prepared:
    call, pick, config = launch.call, launch.pick, launch.pick.config
    dispatchers = launcher.loaded().inner_dispatchers
    slot = (launch.backend, pick.name, id(config), call.positional)
    inner = dispatchers.get(slot)
    if inner is None:
        if len(dispatchers) >= MAX_REMEMBERED:
            dispatchers.clear()
        on_miss = functools.partial(_on_inner_miss, launcher, pick, launch.backend, call.positional)
        inner = dispatchers[slot] = make_dispatcher(launcher.binder, on_miss, launcher.by_value, None)
    if autotuner.is_plain(config):
        watched = autotuner.config_guards(config)
    else:
        watched = [guards.NEVER]
        launcher.note_detour("its config is of a class that Python has to ask for its values")
    return Prepared(
        call.positional_names,
        config,
        supplied=config.all_kwargs(),
        hook=config.pre_hook,
        rehearses=pick.rehearses(call),
        layers=tuple(map(dict, launcher.kernel.heuristics)),
        inner=inner,
        unedited=native.checker(tuple(watched)),
        defaults=dict(launcher.binder.defaults),
        fitting=set(),
    )


@hide_from_dynamo
def _on_inner_miss(
    launcher: Launcher, pick: Pick, backend: Backend, positional: int, args: Any, kwargs: Any, grid: object
) -> Reply:
    """For the dispatcher of one config, which gets every value after hooks and heuristics have run."""
    call = launcher.binder.bind(args, kwargs, grid)
    resolved = split(launcher.kernel, call.given, launcher.binder.defaults)
    launcher.backend_for(call)
    try:
        if call.warmup:
            launcher.rehearse(call, pick, backend, resolved)
            return None, None
        launch = launcher.launch_resolved(call, pick, backend, resolved, positional)
    except CompileVetoed:
        return NotImplemented if call.warmup else None, None
    except ConfigFailure:
        return NotImplemented, None
    return launch.program.compiled, _direct_route(launcher, launch, ())
