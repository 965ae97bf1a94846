"""Chooses a config for one key: look it up, and on a miss do what the mode says."""

import dataclasses
import functools
import time

import torch

from cachetune._triton.failures import no_viable_config
from cachetune.compiler.schedule import Priority
from cachetune.core import Binary, Trial, Tuning
from cachetune.core.errors import CacheMissError, CachetuneError, CannotTime
from cachetune.core.keys import NAMELESS
from cachetune.runtime import configs
from cachetune.store import Store
from cachetune.tuning import in_step, lookup, stand_ins
from cachetune.tuning.lineup import Lineup
from cachetune.tuning.problem import Choice, Problem, Source
from cachetune.tuning.search import Search, Unfinished, under_profiler, warn_profiled

_LONGEST_PAUSE = 300.0
_BACKGROUND_STAGES = 3
"""How often a search in `background` mode stops for more compiles. Each time its leaders may be others."""


def _only_candidate(problem: Problem) -> Choice:
    """It needs no search. It is recorded, so that listings and bundles include it."""
    [(name, config)] = problem.candidates.items()
    trials = (Trial(name, configs.parameters(config)),)
    decisions, kernel = {problem.list_digest: name}, problem.launcher.kernel.qualified_name
    tuning = Tuning(problem.key, name, trials, decisions, time.time(), name=kernel)
    choice = Choice(name, problem.candidates, Source.ONLY_CANDIDATE)
    if problem.may_search:
        choice.on_launch.append(functools.partial(_store_if_new, problem.store, tuning))
    return choice


def _store_if_new(store: Store, tuning: Tuning, launched: Binary) -> None:
    if NAMELESS in launched.key.parts:  # it may be stored under another kernel's name and source
        trial = dataclasses.replace(tuning.trials[0], binary=launched.key.digest)
        tuning = dataclasses.replace(tuning, trials=(trial,))
    if store.get_tuning(tuning.key) is None:
        with store.lock(tuning.key, wait=0, brief=True) as held:
            if held and store.get_tuning(tuning.key) is None:
                store.put_tuning(tuning)


def _put_off(problem: Problem, attempts: int) -> Choice:
    """The next call tries again at once; after that the pauses double."""
    due = time.monotonic() + min(_LONGEST_PAUSE, 2.0 ** min(attempts, 16) - 1)
    name = stand_ins.name_for(problem, quickest=True)
    return stand_ins.choice(problem, name, lambda: time.monotonic() >= due, attempts + 1)


def _compile_in_background(problem: Problem, previous: Tuning | None) -> Choice:
    name = stand_ins.name_for(problem, quickest=True)
    lineup = Lineup(problem, previous)
    lineup.compile([*lineup.opening(), lineup.candidates[name]], Priority.AHEAD, urgent=name)
    return stand_ins.choice(problem, name, stand_ins.when_built(problem, lineup.under_way()), attempts=1)


def _search(problem: Problem, previous: Tuning | None, attempts: int) -> Choice:
    waits = problem.settings.mode != "background" or attempts > _BACKGROUND_STAGES
    try:
        tuning = Search(problem, previous, waits=waits).run()
    except Unfinished as stage:
        return stand_ins.choice(
            problem, stage.leader, stand_ins.when_built(problem, stage.awaited), attempts + 1
        )
    except CannotTime as obstacle:
        stand_ins.warn_cannot_time(problem, obstacle)
        return stand_ins.choice(problem, stand_ins.name_for(problem, quickest=False))
    except (MemoryError, torch.OutOfMemoryError) as error:
        stand_ins.warn_no_memory(problem, error)
        return _put_off(problem, attempts)
    if under_profiler():  # times taken under a profiler serve only for as long as it runs
        warn_profiled()
        return stand_ins.choice(problem, tuning.winner, lambda: not under_profiler())
    problem.remember(tuning)
    problem.store.put_tuning(tuning)
    return Choice(tuning.winner, problem.candidates, Source.SEARCH, tuning)


def _search_unless_found(problem: Problem, attempts: int) -> Choice:
    """Take the key's lock, look again, and search unless another process has."""
    problem.backend.drain()  # the holder of the lock may be a rank that waits for this one's kernels
    wait = 0.0 if attempts else problem.settings.lock_timeout
    with problem.store.lock(problem.key, wait) as held:
        choice, known = lookup.look_up(problem)
        if choice is not None:
            return choice
        if held:
            return _search(problem, known, attempts)
    if wait:
        stand_ins.warn_untuned(problem, "the process that is tuning it has not finished")
    return _put_off(problem, min(attempts, 2))  # trying a lock is cheap, so the pauses stay short


def search_afresh(problem: Problem) -> Choice | None:
    """Search whatever is stored, and whatever the mode. Gives `None` if the grid is empty."""
    problem = dataclasses.replace(problem, settings=dataclasses.replace(problem.settings, mode="tune"))
    if not problem.ranks.alone:
        return in_step.search_afresh(problem)
    if problem.backend.capturing(problem.call.stream):
        raise CachetuneError(f"{problem.key.kernel} cannot be timed while a CUDA graph is being captured")
    if not stand_ins.has_work(problem):
        return None
    problem.backend.drain()
    with problem.store.lock(problem.key, problem.settings.lock_timeout):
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
        if problem.reference and any(t.reference and not problem.checked(t) for t in known.trials):
            return "the stored winner was not verified by this verify function, whose code or values differ"
        return "the stored winner was not verified"
    if lookup.with_failed_configs(problem) is not None:
        return "no config that the stored search timed can run this call"
    if known.provisional or lookup.due(known, problem):
        return "the stored winner is provisional"
    return "the list of configs has changed since the stored search"


def _note_miss(problem: Problem, known: Tuning | None) -> None:
    """Raises `CacheMissError` in the `strict` and `sealed` modes."""
    now = problem.settings
    passed_over = lookup.passed_over(problem)
    if known is None and not (now.strict or passed_over):
        problem.store.note_unknown(problem.key)
        return
    missed = _miss_reason(problem, known)
    in_tables = passed_over or lookup.nearest_in_tables(problem)
    reason = "; ".join(filter(None, [in_tables, problem.store.with_trouble(problem.key, missed)]))
    problem.store.note_miss(problem.key, reason)
    if now.strict:
        raise CacheMissError(f"{now.mode} mode: {problem.key.kernel} has no stored winner: {reason}")


def decide(problem: Problem, attempts: int = 0) -> Choice | None:
    """Gives `None` if the grid is empty. `attempts` is that of the stand-in which this replaces."""
    mode = problem.settings.mode
    capturing = functools.partial(problem.backend.capturing, problem.call.stream)
    if problem.verify and len(problem.policy.owner.configs) > 1:
        _refuse_if_all_rejected(problem)
    if len(problem.candidates) == 1 and not callable(problem.verify):
        return _only_candidate(problem) if stand_ins.has_work(problem) else None
    if not problem.ranks.alone and problem.may_search:
        return in_step.decide(problem, attempts)
    choice, known = lookup.look_up(problem)
    if choice is not None or not stand_ins.has_work(problem):
        return choice
    if not attempts:
        _note_miss(problem, known)
    if not problem.may_search:
        return stand_ins.choice(problem, stand_ins.name_for(problem, quickest=False))
    if capturing():
        return stand_ins.choice(
            problem, stand_ins.name_for(problem, quickest=True), lambda: not capturing(), attempts
        )
    if mode == "background" and not attempts:
        return _compile_in_background(problem, known)
    return _search_unless_found(problem, attempts)
