"""What earlier searches say about a list of candidates."""

from __future__ import annotations

import dataclasses
import math
import time

from cachetune.core.records import Failure, FailureKind, Trial, Tuning
from cachetune.tuning.problem import Problem

PROVISIONAL_SECONDS = 3600.0
"""How long a provisional winner serves before a process that may search does so again."""


def _trials(tuning: Tuning, problem: Problem) -> list[Trial]:
    """The trials, without the verdicts of any check other than the problem's reference."""
    if problem.reference is None:
        return list(tuning.trials)
    return [
        dataclasses.replace(trial, verified=trial.verified and trial.reference == problem.reference)
        for trial in tuning.trials
        if trial.reference == problem.reference or not trial.rejected
    ]


def rejected(tuning: Tuning | None, problem: Problem) -> dict[str, Failure]:
    """Under `verify`, the configs that are known to give wrong results."""
    trials = _trials(tuning, problem) if tuning is not None and problem.verify else []
    return {
        t.config: t.failure
        for t in trials
        if t.failure is not None and t.failure.kind is FailureKind.MISMATCH
    }


def settled_trials(tuning: Tuning | None, problem: Problem) -> dict[str, Trial]:
    """The trials that need not be repeated."""
    if tuning is None or tuning.provisional:
        return {}
    return {
        trial.config: trial
        for trial in _trials(tuning, problem)
        if (trial.failure is not None and not trial.failure.kind.transient)
        or (trial.samples and (trial.verified or not problem.verify))
    }


def _usable(tuning: Tuning, name: str | None, problem: Problem) -> bool:
    trial = next((trial for trial in _trials(tuning, problem) if trial.config == name), None)
    if name not in problem.candidates or trial is None or trial.failure is not None:
        return False
    return trial.verified or not problem.verify


def stored_winner(tuning: Tuning | None, problem: Problem) -> str | None:
    """The candidate that `tuning` has already chosen, if it answers for this list."""
    if tuning is None:
        return None
    expired = abs(time.time() - tuning.created) > PROVISIONAL_SECONDS
    if tuning.provisional and expired and problem.settings.mode in ("tune", "background"):
        return None
    if _usable(tuning, name := tuning.decisions.get(problem.list_digest), problem):
        return name
    # A list with no newcomers keeps the winner, unless that was the one removed.
    if problem.candidates.keys() <= settled_trials(tuning, problem).keys():
        timed = [
            (trial.ms, trial.config)
            for trial in tuning.trials
            if trial.ms and trial.config in problem.candidates
        ]
        best = min(timed, default=(0.0, None))[1]
        if best in tuning.decisions.values() and _usable(tuning, best, problem):
            return best
    return None


def _neighbours(problem: Problem) -> list[Tuning]:
    ranked = [
        (problem.key.distance(t.key), t.key.digest, t) for t in problem.store.related_tunings(problem.key)
    ]
    return [tuning for distance, _, tuning in sorted(ranked, key=lambda row: row[:2]) if distance < math.inf]


def nearby_winners(problem: Problem) -> list[str]:
    """Candidates that won for this key or for other sizes, nearest first."""
    names = [
        name
        for tuning in _neighbours(problem)
        for name in (tuning.decisions.get(problem.list_digest), tuning.winner)
        if name is not None and _usable(tuning, name, problem)
    ]
    return list(dict.fromkeys(names))


def distrusted(problem: Problem) -> set[str]:
    """Configs that gave wrong results, crashed or hung, for this key or a nearby one."""
    trials = [trial for tuning in _neighbours(problem) for trial in _trials(tuning, problem)]
    names = {trial.config for trial in trials if trial.failure and trial.failure.kind.dangerous}
    incidents = problem.store.get_incidents(problem.key)
    return names | set(incidents.failures if incidents else ())
