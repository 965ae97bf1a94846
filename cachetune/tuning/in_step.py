"""Chooses a config for a kernel whose ranks time it together.

What one rank alone knows is gathered before any acts on it. A stand-in lasts for one call, so that a rank
which has forgotten its own makes the same gathers as one which has not.
"""

import dataclasses
from typing import NamedTuple

import torch

from cachetune.core import Tuning, log
from cachetune.core.errors import CachetuneError, CannotTime
from cachetune.tuning import lookup, stand_ins
from cachetune.tuning.problem import Choice, Problem, Source
from cachetune.tuning.search import Search, under_profiler

_LONGEST_PAUSE = 1024
"""In calls, since the ranks' clocks differ."""


class _Anywhere(NamedTuple):
    """Each is true if it is on some rank."""

    capturing: bool
    has_work: bool
    due: bool


def _ask_ranks(problem: Problem, attempts: int) -> _Anywhere:
    capturing = problem.backend.capturing(problem.call.stream)
    due = attempts.bit_count() <= 1 or attempts % _LONGEST_PAUSE == 0
    answers = problem.ranks.highest([capturing, stand_ins.has_work(problem), due])
    return _Anywhere(*map(bool, answers))


def _stand_in(problem: Problem, attempts: int) -> Choice:
    names = sorted(problem.candidates)
    [position] = problem.ranks.highest([names.index(stand_ins.name_for(problem, quickest=False))])
    return stand_ins.choice(problem, names[int(position)], lambda: True, attempts)


def _search(problem: Problem, previous: Tuning | None, attempts: int) -> Choice:
    try:
        tuning = problem.ranks.together(lambda: Search(problem, previous).run())
    except CannotTime as obstacle:
        stand_ins.warn_cannot_time(problem, obstacle)
        return _stand_in(problem, _LONGEST_PAUSE + 1)
    except (MemoryError, torch.OutOfMemoryError) as error:
        stand_ins.warn_no_memory(problem, error)
        return _stand_in(problem, attempts + 1)
    if problem.ranks.any(under_profiler()):
        log.once("profiled rank", "a profiler is active on some rank, so the ranks' winners are not stored")
        tuning = dataclasses.replace(tuning, provisional=True, times_hold=False)
    else:
        problem.store.put_tuning(tuning)
    problem.remember(tuning)
    return Choice(tuning.winner, problem.candidates, Source.SEARCH, tuning)


def decide(problem: Problem, attempts: int) -> Choice | None:
    """The winner that every rank has, or else a search. Gives `None` if every rank's grid is empty."""
    choice, known = lookup.look_up(problem)
    if lookup.with_failed_configs(problem) is not None:  # perhaps on this rank alone, so none can be asked
        return choice or stand_ins.choice(problem, stand_ins.name_for(problem, quickest=False))
    position = -1 if choice is None else sorted(problem.candidates).index(choice.name)
    if problem.ranks.all_equal(position) and choice is not None:
        return choice
    anywhere = _ask_ranks(problem, attempts)
    if not anywhere.has_work:
        return None
    if anywhere.capturing:
        return _stand_in(problem, attempts)
    if not anywhere.due:
        return _stand_in(problem, attempts + 1)
    return _search(problem, known, attempts)


def search_afresh(problem: Problem) -> Choice | None:
    anywhere = _ask_ranks(problem, 0)
    if anywhere.capturing:
        raise CachetuneError(f"{problem.key.kernel} cannot be timed while a rank is capturing a CUDA graph")
    return _search(problem, None, 0) if anywhere.has_work else None
