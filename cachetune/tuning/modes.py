"""Chooses a config for one key: look it up, and on a miss do what the mode says."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, MutableMapping

import torch

from cachetune._triton import hooks
from cachetune._triton.failures import no_viable_config
from cachetune.compiler import builds as compiler
from cachetune.core import counters, log
from cachetune.core.errors import CacheMissError, CachetuneError
from cachetune.core.keys import Key
from cachetune.core.records import ConfigFailure, Trial, Tuning
from cachetune.runner import declarations
from cachetune.runner.trials import CannotTime, Team
from cachetune.runtime import call as calls
from cachetune.runtime import configs
from cachetune.store import Store
from cachetune.tuning import lookup as history
from cachetune.tuning.problem import Choice, Problem
from cachetune.tuning.search import Contest, preview

Memory = MutableMapping[Key, Tuning]
"""A tuner's own copy of its tunings, which serves where the store cannot be written."""

_LONGEST_PAUSE = 300.0


def _profiling() -> bool:
    return hooks.profiling() or bool(torch.autograd._profiler_enabled())


def _winner(problem: Problem, name: str, tuning: Tuning | None, *, searched: bool = False) -> Choice:
    return Choice(name, problem.candidates[name], problem.candidates, tuning=tuning, searched=searched)


def look_up(problem: Problem, memory: Memory) -> tuple[Choice | None, Tuning | None]:
    """The stored winner if there is one, and whatever is known about the key."""
    shipped = problem.policy.shipped(problem)
    for name, config in problem.candidates.items():
        if config is shipped:
            counters.add("store_hits")
            return _winner(problem, name, None), None
    remembered = memory.get(problem.key)
    if known := history.stored_winner(remembered, problem):
        return _winner(problem, known, remembered), remembered
    stored = problem.store.get_tuning(problem.key, lambda tuning: history.stored_winner(tuning, problem))
    if stored is not None and (known := history.stored_winner(stored, problem)):
        counters.add("store_hits")
        memory[problem.key] = stored
        for trial in stored.trials:
            if trial.config == known and trial.binary is not None:
                problem.store.expect_binary(trial.binary)
        return _winner(problem, known, stored), stored
    return None, stored or remembered


def _has_work(problem: Problem) -> bool:
    for config in problem.candidates.values():
        values = problem.policy.grid_values(preview(problem.policy, problem.call, config))
        try:
            if all(calls.launch_grid(problem.call.grid, values)):
                return True
        except ConfigFailure:
            return True
    return False


def _unopposed(problem: Problem) -> Choice:
    """A lone candidate needs no search. It is recorded, so that listings and bundles include it."""
    [(name, config)] = problem.candidates.items()
    trials = (Trial(name, configs.parameters(config)),)
    tuning = Tuning(problem.key, name, trials, {problem.list_digest: name}, time.time())
    record = functools.partial(_store_if_new, problem.store, tuning)
    writes = problem.settings.mode in ("tune", "background")
    return Choice(name, config, problem.candidates, on_launch=[record] if writes else [])


def _store_if_new(store: Store, tuning: Tuning) -> None:
    if store.get_tuning(tuning.key) is None:
        with store.lock(tuning.key, wait=0) as held:
            if held and store.get_tuning(tuning.key) is None:
                store.put_tuning(tuning)


def _is_built(problem: Problem, name: str) -> bool:
    with contextlib.suppress(ConfigFailure):
        resolved = preview(problem.policy, problem.call, problem.candidates[name])
        return compiler.is_built(problem.policy.variant(problem.backend.target, resolved), problem.settings)
    return False


def _stand_in_name(problem: Problem, *, quickest: bool) -> str:
    """The nearest winner, else the first config. `quickest` prefers one that starts soon to the first."""
    distrusted = history.distrusted(problem)
    names = [name for name in problem.candidates if name not in distrusted] or list(problem.candidates)
    if nearby := [name for name in history.nearby_winners(problem) if name in names]:
        return nearby[0]
    if not quickest:
        return names[0]
    names.sort(key=lambda name: compiler.expected_cost(problem.candidates[name].all_kwargs()))
    return next((name for name in names[:64] if _is_built(problem, name)), names[0])


def _stand_in(problem: Problem, name: str, retry: Callable[[], bool] | None, attempts: int = 0) -> Choice:
    counters.add("stand_ins")
    return Choice(
        name, problem.candidates[name], problem.candidates, stand_in=True, retry=retry, attempts=attempts
    )


def _put_off(problem: Problem, attempts: int, reason: str | None) -> Choice:
    """The next call tries again at once; after that the pauses double."""
    if reason is not None:
        log.once((problem.key.kernel, reason[:20]), f"{problem.key.kernel} runs untuned for now: {reason}")
    due = time.monotonic() + min(_LONGEST_PAUSE, 2.0 ** min(attempts, 16) - 1)
    return _stand_in(
        problem, _stand_in_name(problem, quickest=True), lambda: time.monotonic() >= due, attempts + 1
    )


def _compile_in_background(problem: Problem, previous: Tuning | None) -> Choice:
    name = _stand_in_name(problem, quickest=True)
    waiting = Contest(problem, previous).prefetch(name)

    def compiled() -> bool:
        waiting[:] = [build for build in waiting if not build.ready.is_set()]
        return not waiting

    return _stand_in(problem, name, compiled, attempts=1)


def _search(problem: Problem, memory: Memory, previous: Tuning | None, attempts: int) -> Choice:
    try:
        tuning = Contest(problem, previous).run()
    except CannotTime as obstacle:
        log.once(
            (problem.key.kernel, problem.key.parts["source"]),
            f"{problem.key.kernel} is not tuned: {obstacle}",
        )
        return _stand_in(problem, _stand_in_name(problem, quickest=False), None)
    except (MemoryError, torch.OutOfMemoryError) as error:
        return _put_off(
            problem, attempts, f"there is no memory for trials ({str(error).partition(chr(10))[0]})"
        )
    if _profiling():  # times taken under a profiler serve only for as long as it runs
        log.once("profiler", "a profiler is active, so winners are not stored until it has stopped")
        return _stand_in(problem, tuning.winner, lambda: not _profiling())
    memory[problem.key] = tuning
    problem.store.put_tuning(tuning)
    return _winner(problem, tuning.winner, tuning, searched=True)


def search_now(problem: Problem, memory: Memory, attempts: int = 0) -> Choice:
    """Take the key's lock, look again, and search if nobody else has."""
    problem.backend.drain()  # the holder of the lock may be a rank that waits for this one's kernels
    team = Team(declarations.declared(problem.policy.kernel.jit).gather)
    if team.shared:
        choice, previous = look_up(problem, memory)
        position = sorted(problem.candidates).index(choice.name) if choice else -1
        highest, lowest = team.highest([position, -position])
        return choice if choice and highest == -lowest else _search(problem, memory, previous, attempts)
    wait = 0.0 if attempts else problem.settings.lock_timeout
    with problem.store.lock(problem.key, wait=wait) as held:
        choice, previous = look_up(problem, memory)
        if choice is not None:
            return choice
        if held:
            return _search(problem, memory, previous, attempts)
    return _put_off(
        problem, min(attempts, 2), "the process that is tuning it has not finished" if wait else None
    )


def search_afresh(problem: Problem, memory: Memory) -> Choice | None:
    """Search whatever is stored, and whatever the mode. Gives `None` if the grid is empty."""
    if problem.backend.capturing(problem.call.stream):
        raise CachetuneError(f"{problem.key.kernel} cannot be timed while a CUDA graph is being captured")
    if not _has_work(problem):
        return None
    problem = dataclasses.replace(problem, settings=dataclasses.replace(problem.settings, mode="tune"))
    problem.backend.drain()
    together = declarations.declared(problem.policy.kernel.jit).gather is not None
    with problem.store.lock(problem.key, wait=0 if together else problem.settings.lock_timeout):
        return _search(problem, memory, None, 0)


def _miss_reason(problem: Problem, known: Tuning | None) -> str:
    if known is None:
        return problem.store.explain_miss(problem.key)
    if problem.verify and not any(t.verified for t in history.settled_trials(known, problem).values()):
        return "the stored winner was not verified"
    if known.provisional:
        return "the stored winner is provisional"
    return "the list of configs has changed since the stored search"


def decide(problem: Problem, memory: Memory, attempts: int = 0) -> Choice | None:
    """Gives `None` if the grid is empty. `attempts` is that of the stand-in which this replaces."""
    mode, backend, stream = problem.settings.mode, problem.backend, problem.call.stream
    if problem.verify and len(problem.policy.owner.configs) > 1:
        wrong = history.rejected(memory.get(problem.key) or problem.store.get_tuning(problem.key), problem)
        if problem.candidates.keys() <= wrong.keys():
            raise no_viable_config(problem.key.kernel, {name: wrong[name] for name in problem.candidates})
    if len(problem.candidates) == 1 and not callable(problem.verify):
        return _unopposed(problem) if _has_work(problem) else None
    together = declarations.declared(problem.policy.kernel.jit).gather is not None
    if together and mode in ("tune", "background") and not backend.capturing(stream):
        return search_now(problem, memory)
    choice, known = look_up(problem, memory)
    if choice is not None or not _has_work(problem):
        return choice
    if not attempts:
        problem.store.note_miss(problem.key, reason := _miss_reason(problem, known))
        if mode == "strict":
            raise CacheMissError(f"strict mode: {problem.key.kernel} has no stored winner: {reason}")
    if mode in ("frozen", "strict"):
        return _stand_in(problem, _stand_in_name(problem, quickest=False), None)
    if backend.capturing(stream):
        capturing = functools.partial(backend.capturing, stream)
        return _stand_in(problem, _stand_in_name(problem, quickest=True), lambda: not capturing(), attempts)
    if mode == "background" and not attempts:
        return _compile_in_background(problem, known)
    return search_now(problem, memory, attempts)
