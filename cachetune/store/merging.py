"""Joins what two stores know about one winner key."""

import dataclasses

from cachetune.core import FailureKind, Trial, Tuning
from cachetune.core.records import STRIKES


def _rejections(tuning: Tuning, other: Tuning) -> dict[str, Trial]:
    """The trials in which `verify` found a config wrong, except for configs that `other` has verified."""
    cleared = {trial.config for trial in other.trials if trial.verified}
    wrong = (trial for trial in tuning.trials if trial.rejected)
    return {trial.config: trial for trial in wrong if trial.config not in cleared}


def extend(best: Tuning, other: Tuning) -> Tuning:
    """`best`, with what only `other` knows. They change places if `other` rejects what `best` chose."""
    if _rejections(other, best).keys() & {best.winner, *best.decisions.values()}:
        best, other = other, best
    trials, decisions = {trial.config: trial for trial in best.trials}, dict(best.decisions)
    if best.provisional or not other.provisional:
        trials |= {trial.config: trial for trial in other.trials if trial.config not in trials}
        wrong = _rejections(best, other)
        theirs = {digest: name for digest, name in other.decisions.items() if name not in wrong}
        decisions = theirs | decisions
    trials |= _rejections(other, best)
    own = {trial.config for trial in best.trials}
    adopted = {name: count for name, count in other.strikes.items() if name in trials and name not in own}
    strikes = {**adopted, **best.strikes}
    return dataclasses.replace(best, trials=tuple(trials.values()), decisions=decisions, strikes=strikes)


def as_mounted(tuning: Tuning) -> Tuning:
    """With its compile timeouts settled. A mount counts no strikes, so each container would wait for them."""
    failures = {trial.config: trial.failure.kind for trial in tuning.trials if trial.failure}
    slow = [name for name, kind in failures.items() if kind is FailureKind.COMPILER_TIMEOUT]
    if not slow:
        return tuning
    strikes = {**tuning.strikes, **dict.fromkeys(slow, STRIKES)}
    return dataclasses.replace(tuning, strikes=strikes)


def merge(ours: Tuning, theirs: Tuning) -> Tuning:
    """The settled or else the later one, extended by the other."""
    other, best = sorted((theirs, ours), key=lambda tuning: (not tuning.provisional, tuning.created))
    return extend(best, other)
