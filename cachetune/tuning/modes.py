"""Chooses a config for one key: look it up, and on a miss do what the mode says."""

import dataclasses
import functools
import time

import torch

from cachetune import _torch
from cachetune._triton import frontend, hooks
from cachetune._triton.failures import no_viable_config
from cachetune.compiler import builds
from cachetune.core import ConfigFailure, Trial, Tuning, counters, log
from cachetune.core.errors import CacheMissError, CachetuneError, CannotTime, first_line
from cachetune.runtime import configs
from cachetune.store import Store
from cachetune.tuning import lookup
from cachetune.tuning.problem import Choice, Problem, Retry, Source
from cachetune.tuning.search import Search

_LONGEST_PAUSE = 300.0
_MOST_PROBED = 64


def _profiling() -> bool:
    return hooks.profiling() or _torch.profiling()


def _has_work(problem: Problem) -> bool:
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


def _only_candidate(problem: Problem) -> Choice:
    """It needs no search. It is recorded, so that listings and bundles include it."""
    [(name, config)] = problem.candidates.items()
    trials = (Trial(name, configs.parameters(config)),)
    tuning = Tuning(problem.key, name, trials, {problem.list_digest: name}, time.time())
    choice = Choice(name, problem.candidates, Source.ONLY_CANDIDATE)
    if problem.may_search:
        choice.on_launch.append(functools.partial(_store_if_new, problem.store, tuning))
    return choice


def _store_if_new(store: Store, tuning: Tuning) -> None:
    if store.get_tuning(tuning.key) is None:
        with store.lock(tuning.key, wait=0) as held:
            if held and store.get_tuning(tuning.key) is None:
                store.put_tuning(tuning)


def _is_built(problem: Problem, name: str) -> bool:
    try:
        key, _ = frontend.binary_key(problem.batch().variant(problem.candidates[name]))
    except ConfigFailure:
        return False
    return problem.store.has_binary(key)


def _stand_in_name(problem: Problem, *, quickest: bool) -> str:
    """The nearest winner, else the first config. `quickest` prefers one that starts soon to the first."""
    distrusted = lookup.distrusted(problem)
    names = [name for name in problem.candidates if name not in distrusted] or list(problem.candidates)
    for name in lookup.nearby_winners(problem):
        if name in names:
            return name
    if not quickest:
        return names[0]
    names.sort(key=lambda name: builds.expected_cost(problem.candidates[name].all_kwargs()))
    return next((name for name in names[:_MOST_PROBED] if _is_built(problem, name)), names[0])


def _stand_in(problem: Problem, name: str, retry: Retry = None, attempts: int = 0) -> Choice:
    counters.add("stand_ins")
    return Choice(name, problem.candidates, Source.STAND_IN, retry=retry, attempts=attempts)


def _put_off(problem: Problem, attempts: int, reason: str | None) -> Choice:
    """The next call tries again at once; after that the pauses double."""
    kernel = problem.key.kernel
    if reason is not None:
        cause = reason.partition(" (")[0]  # without its details
        log.once((kernel, cause), f"{kernel} runs untuned for now: {reason}")
    due = time.monotonic() + min(_LONGEST_PAUSE, 2.0 ** min(attempts, 16) - 1)
    name = _stand_in_name(problem, quickest=True)
    return _stand_in(problem, name, lambda: time.monotonic() >= due, attempts + 1)


def _compile_in_background(problem: Problem, previous: Tuning | None) -> Choice:
    name = _stand_in_name(problem, quickest=True)
    waiting = Search(problem, previous).prefetch(name)

    def all_compiled() -> bool:
        waiting[:] = [build for build in waiting if build.outcome is None]
        return not waiting

    return _stand_in(problem, name, all_compiled, attempts=1)


def _search(problem: Problem, previous: Tuning | None, attempts: int) -> Choice:
    key = problem.key
    try:
        tuning = Search(problem, previous).run()
    except CannotTime as obstacle:
        log.once((key.kernel, key.parts["source"]), f"{key.kernel} is not tuned: {obstacle}")
        return _stand_in(problem, _stand_in_name(problem, quickest=False))
    except (MemoryError, torch.OutOfMemoryError) as error:
        return _put_off(problem, attempts, f"there is no memory for trials ({first_line(error)})")
    if _profiling():  # times taken under a profiler serve only for as long as it runs
        log.once("profiler", "a profiler is active, so winners are not stored until it has stopped")
        return _stand_in(problem, tuning.winner, lambda: not _profiling())
    problem.memory[key] = tuning
    problem.store.put_tuning(tuning)
    return Choice(tuning.winner, problem.candidates, Source.SEARCH, tuning)


def _search_unless_found(problem: Problem, attempts: int) -> Choice:
    """Take the key's lock, look again, and search unless every rank has found the same winner."""
    problem.backend.drain()  # the holder of the lock may be a rank that waits for this one's kernels
    wait = 0.0 if attempts else problem.settings.lock_timeout
    with problem.ranks.lock(problem.store, problem.key, wait) as held:
        choice, known = lookup.look_up(problem)
        position = -1 if choice is None else sorted(problem.candidates).index(choice.name)
        if problem.ranks.all_equal(position) and choice is not None:
            return choice
        if held:
            return _search(problem, known, attempts)
    reason = "the process that is tuning it has not finished" if wait else None
    return _put_off(problem, min(attempts, 2), reason)  # trying a lock is cheap, so the pauses stay short


def search_afresh(problem: Problem) -> Choice | None:
    """Search whatever is stored, and whatever the mode. Gives `None` if the grid is empty."""
    if problem.backend.capturing(problem.call.stream):
        raise CachetuneError(f"{problem.key.kernel} cannot be timed while a CUDA graph is being captured")
    if not _has_work(problem):
        return None
    problem = dataclasses.replace(problem, settings=dataclasses.replace(problem.settings, mode="tune"))
    problem.backend.drain()
    with problem.ranks.lock(problem.store, problem.key, problem.settings.lock_timeout):
        return _search(problem, None, 0)


def _refuse_if_all_rejected(problem: Problem) -> None:
    tuning = problem.memory.get(problem.key) or problem.store.get_tuning(problem.key)
    rejected = lookup.rejected(tuning, problem)
    if problem.candidates.keys() <= rejected.keys():
        raise no_viable_config(problem.key.kernel, {name: rejected[name] for name in problem.candidates})


def _miss_reason(problem: Problem, known: Tuning | None) -> str:
    if known is None:
        return problem.store.explain_miss(problem.key)
    if problem.verify and not any(t.verified for t in lookup.settled_trials(known, problem).values()):
        return "the stored winner was not verified"
    if known.provisional:
        return "the stored winner is provisional"
    return "the list of configs has changed since the stored search"


def decide(problem: Problem, attempts: int = 0) -> Choice | None:
    """Gives `None` if the grid is empty. `attempts` is that of the stand-in which this replaces."""
    mode = problem.settings.mode
    capturing = functools.partial(problem.backend.capturing, problem.call.stream)
    if problem.verify and len(problem.policy.owner.configs) > 1:
        _refuse_if_all_rejected(problem)
    if len(problem.candidates) == 1 and not callable(problem.verify):
        return _only_candidate(problem) if _has_work(problem) else None
    if not problem.ranks.alone and problem.may_search and not capturing():
        return _search_unless_found(problem, 0)  # even with a winner of its own, as another may have none
    choice, known = lookup.look_up(problem)
    if choice is not None or not _has_work(problem):
        return choice
    if not attempts:
        reason = _miss_reason(problem, known)
        problem.store.note_miss(problem.key, reason)
        if mode == "strict":
            raise CacheMissError(f"strict mode: {problem.key.kernel} has no stored winner: {reason}")
    if not problem.may_search:
        return _stand_in(problem, _stand_in_name(problem, quickest=False))
    if capturing():
        return _stand_in(problem, _stand_in_name(problem, quickest=True), lambda: not capturing(), attempts)
    if mode == "background" and not attempts:
        return _compile_in_background(problem, known)
    return _search_unless_found(problem, attempts)
