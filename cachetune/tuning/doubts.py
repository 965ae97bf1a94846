"""Stored failures that the machine or the caller's data may have caused, and when each is tried again.

A process that began before a tuning was stored takes it as it is, so processes that start together agree.
"""

import functools
from collections.abc import Callable, Mapping

from cachetune.core import FailureKind, Settings, Trial, Tuning, faults, origin
from cachetune.core.records import STRIKES
from cachetune.runner import extents
from cachetune.runner.extents import Extents
from cachetune.tuning.problem import Problem


def limits(settings: Settings) -> dict[str, float]:
    """The time limits, by the kind of failure that passing one is."""
    return {
        FailureKind.COMPILER_TIMEOUT.value: settings.compile_timeout,
        FailureKind.HANG.value: settings.trial_timeout,
    }


def kinds(trials: tuple[Trial, ...]) -> dict[str, FailureKind]:
    """The failures that need not be the config's, by config."""
    found = {trial.config: faults.stored_kind(trial.failure) for trial in trials if trial.failure}
    return {name: kind for name, kind in found.items() if kind.doubtful}


def _is_later_start(tuning: Tuning) -> bool:
    return origin.started() > tuning.created


def count_strikes(previous: Tuning | None, trials: tuple[Trial, ...]) -> dict[str, int]:
    """The strikes after these trials. One counts for each start in which a config fails in the same way."""
    if previous is None:
        return dict.fromkeys(kinds(trials), 1)
    strikes, earlier = dict(previous.strikes), kinds(previous.trials)
    for name, kind in kinds(trials).items():
        before = strikes.get(name, 0) if earlier.get(name) is kind else 0
        strikes[name] = max(1, before + _is_later_start(previous))
    return strikes


def _extents(problem: Problem, tuning: Tuning) -> Extents:
    """Nothing can be read during a capture."""
    if problem.backend.capturing(problem.call.stream):
        return tuning.extents
    return extents.measure(problem.call, problem.backend)


def _is_due(name: str, kind: FailureKind, tuning: Tuning, now: Callable[[], Extents], expired: bool) -> bool:
    strikes = tuning.strikes.get(name, 0)
    if not (_is_later_start(tuning) or expired):
        return False
    if kind.external:
        return True
    if not kind.fatal:
        return strikes < STRIKES
    if extents.mended(tuning.extents, now()):
        return True
    if not strikes and tuning.limits:  # it was skipped, as it could not be isolated
        return expired
    if kind is FailureKind.CRASH and extents.same(tuning.extents, now()):
        return False
    return strikes < STRIKES


def due(tuning: Tuning, problem: Problem, *, expired: bool) -> set[str]:
    """The candidates that this process should try again. `expired` says that the tuning is an old one."""
    doubted = kinds(tuning.trials) if problem.may_search else {}
    if not doubted:
        return set()
    raised = {
        kind for kind, limit in limits(problem.settings).items() if limit > tuning.limits.get(kind, limit)
    }
    now = functools.cache(functools.partial(_extents, problem, tuning))
    return {
        name
        for name, kind in doubted.items()
        if name in problem.candidates and (kind.value in raised or _is_due(name, kind, tuning, now, expired))
    }


def any_open(doubted: Mapping[str, FailureKind], strikes: Mapping[str, int], data: Extents) -> bool:
    """Whether these failures make a winner provisional."""
    for name, kind in doubted.items():
        count = strikes.get(name, 0)
        # Other configs ran on the same data, and there is no index in it that could be mended.
        evident = kind is FailureKind.CRASH and count > 0 and not extents.has_indices(data)
        if kind.external or (count < STRIKES and not evident):
            return True
    return False
