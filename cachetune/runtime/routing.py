"""Makes the route by which a dispatcher repeats a launch that Python has made."""

import functools
from collections.abc import Iterable
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner, hooks
from cachetune.core import ConfigFailure, Guard, counters, events, guards
from cachetune.core.errors import CompileVetoed
from cachetune.runtime import dry_runs
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import pre_run_hooks, split
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.in_python import PythonDispatcher
from cachetune.runtime.dispatch.routes import Reply, Route
from cachetune.runtime.launcher import MAX_REMEMBERED, Launch, Launcher, Loaded, Pick
from cachetune.runtime.repeats import Prepared, Repeat

_LAUNCH_KEYWORDS = frozenset({"grid", "stream", "warmup"})


def route(launcher: Launcher, launch: Launch, loaded: Loaded, watched: Iterable[Guard] = ()) -> Route:
    """How the dispatcher repeats `launch`, while `watched` hold. `loaded` is from before the launch."""
    watched = (launcher.unreplaced(loaded), *watched)
    config, prepares = launch.pick.config, _needs_preparing(launcher, launch)
    if events.launch_listeners or (prepares and not _LAUNCH_KEYWORDS.isdisjoint(launcher.kernel.parameters)):
        relaunch = functools.partial(_relaunch, launcher, launch.pick, launch.backend)
        return Route(relaunch, None, config, {}, watched)
    if not prepares:
        return _direct_route(launcher, launch, watched)
    return Route(_prepared(launcher, launch).target, None, config, {}, watched)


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
    observed = hooks.launch_hooks_active() or launcher.kernel.pre_run_hooks
    target: object = program.function
    if observed or target is None or isinstance(launcher.dispatcher, PythonDispatcher):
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
    watched = autotuner.config_guards(config) if autotuner.is_plain(config) else [guards.NEVER]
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
