"""What a call launches while its key has no winner."""

import functools
import weakref
from collections.abc import Hashable, Iterable

from cachetune._triton import frontend
from cachetune.compiler import builds
from cachetune.core import ConfigFailure, costs, counters, log, process
from cachetune.core.errors import CannotTime, first_line
from cachetune.tuning import carry_over, lookup
from cachetune.tuning.problem import Choice, Problem, Retry, Source

_MOST_PROBED = 64

_awaited = process.Part(weakref.WeakValueDictionary[Hashable, builds.Build])
"""One build for each compile, which all the stand-ins that wait for it share."""


def has_work(problem: Problem) -> bool:
    """Whether any candidate's grid is not empty."""
    binder, call = problem.launcher.binder, problem.call
    for config in problem.candidates.values():
        resolved = binder.preview(call, config)
        try:
            if all(binder.grid(call, resolved)):
                return True
        except ConfigFailure:  # too many programs
            return True
    return False


def _is_built(problem: Problem, name: str) -> bool:
    try:
        key, _ = frontend.binary_key(problem.batch().variant(problem.candidates[name]))
    except ConfigFailure:
        return False
    return problem.store.has_binary(key)


def _warn_first_config(problem: Problem, name: str) -> None:
    kernel = problem.launcher.kernel
    message = f"frozen mode: no table or store has a winner for {kernel.name}, so it runs its first config"
    log.once(("frozen", kernel.qualified_name), log.printable(f"{message} [{name}], which may be slow"))


def name_for(problem: Problem, *, quickest: bool) -> str:
    """A winner from elsewhere, else the first config. `quickest` prefers one that starts soon to that."""
    distrusted = lookup.distrusted(problem)
    names = [name for name in problem.candidates if name not in distrusted] or list(problem.candidates)
    for name in carry_over.winners(problem):
        if name in names:
            return name
    if problem.settings.mode == "frozen" and len(names) > 1:
        _warn_first_config(problem, names[0])
    if not quickest:
        return names[0]
    names.sort(key=lambda name: costs.config_cost(problem.candidates[name].all_kwargs()))
    return next((name for name in names[:_MOST_PROBED] if _is_built(problem, name)), names[0])


def choice(problem: Problem, name: str, retry: Retry = None, attempts: int = 0) -> Choice:
    counters.add("stand_ins")
    return Choice(name, problem.candidates, Source.STAND_IN, retry=retry, attempts=attempts)


def _all_built(awaited: tuple[builds.Build, ...]) -> bool:
    return all(build.outcome is not None for build in awaited)


def when_built(problem: Problem, started: Iterable[builds.Build]) -> Retry:
    """Says when these builds are done. Keys that wait for one compile share a build, to save memory."""
    awaited = []
    for build in started:
        slot = (problem.settings.dir, *build.variant.key_parts.values())
        shared = _awaited().get(slot)
        if shared is None or shared.outcome is not None:
            shared = _awaited()[slot] = build
        awaited.append(shared)
    return functools.partial(_all_built, tuple(awaited))


def warn_untuned(problem: Problem, reason: str) -> None:
    kernel = problem.key.kernel
    cause = reason.partition(" (")[0]  # without its details
    log.once((kernel, cause), f"{kernel} runs untuned for now: {reason}")


def warn_no_memory(problem: Problem, error: Exception) -> None:
    warn_untuned(problem, f"there is no memory for trials ({first_line(error)})")


def warn_cannot_time(problem: Problem, obstacle: CannotTime) -> None:
    key = problem.key
    log.once((key.kernel, key.parts["source"]), f"{key.kernel} is not tuned: {obstacle}")
