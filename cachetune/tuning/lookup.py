"""Finds a winner without searching, and says what earlier searches know about the candidates."""

import dataclasses
import time
from collections.abc import Iterable
from typing import NamedTuple

from cachetune.core import Failure, Trial, Tuning, counters, log
from cachetune.core.records import TableChoice
from cachetune.runtime import configs
from cachetune.store.tables.entry import Entry, as_text
from cachetune.tuning import doubts, tables
from cachetune.tuning.problem import Choice, Problem, Source

PROVISIONAL_SECONDS = 3600.0
"""How long a provisional winner serves at most before a process that may search does so again."""


def expired(tuning: Tuning) -> bool:
    return abs(time.time() - tuning.created) > PROVISIONAL_SECONDS


def due(tuning: Tuning | None, problem: Problem) -> set[str]:
    """The candidates whose stored failures this process should try again."""
    return set() if tuning is None else doubts.due(tuning, problem, expired=expired(tuning))


def _trials(tuning: Tuning, problem: Problem) -> list[Trial]:
    """The trials, without the verdicts of any check other than the problem's reference."""
    if problem.reference is None:
        return list(tuning.trials)
    trials = []
    for trial in tuning.trials:
        if problem.checked(trial):
            trials.append(trial)
        elif not trial.rejected:
            trials.append(dataclasses.replace(trial, verified=False))
    return trials


def rejected(tuning: Tuning | None, problem: Problem) -> dict[str, Failure]:
    """Under `verify`, the configs that are known to give wrong results."""
    trials = _trials(tuning, problem) if tuning is not None and problem.verify else []
    return {trial.config: trial.failure for trial in trials if trial.failure and trial.rejected}


def settled_trials(tuning: Tuning | None, problem: Problem) -> dict[str, Trial]:
    """The trials that need not be repeated."""
    if tuning is None:
        return {}
    trials = _trials(tuning, problem)
    if tuning.noisy:
        doubted = doubts.kinds(tuning.trials)
        trials = [trial for trial in trials if trial.config in doubted]
    settled, again = {}, due(tuning, problem)
    for trial in trials:
        failed_for_good = trial.failure is not None and not trial.failure.kind.transient
        passed = trial.samples and (trial.verified or not problem.verify)
        if (failed_for_good or passed) and trial.config not in again:
            settled[trial.config] = trial
    return settled


def fastest_first(trials: Iterable[Trial], problem: Problem) -> list[str]:
    """The candidates among the trials that have a time."""
    timed = [(trial.ms, trial.config) for trial in trials if trial.ms and trial.config in problem.candidates]
    return [name for _, name in sorted(timed)]


def is_usable(tuning: Tuning, name: str | None, problem: Problem) -> bool:
    trial = next((trial for trial in _trials(tuning, problem) if trial.config == name), None)
    if name not in problem.candidates or trial is None or trial.failure is not None:
        return False
    return trial.verified or not problem.verify


def fastest_usable(tuning: Tuning, problem: Problem) -> str | None:
    return next(
        (name for name in fastest_first(tuning.trials, problem) if is_usable(tuning, name, problem)), None
    )


def with_failed_configs(problem: Problem) -> Problem | None:
    """The call's first problem, if this one was posed without configs that cannot run the call."""
    whole = problem.whole
    if whole is None or not whole.keys() > problem.candidates.keys():
        return None
    return dataclasses.replace(problem, candidates=whole)


def winner(tuning: Tuning | None, problem: Problem) -> str | None:
    """The candidate that `tuning` has already chosen, or the next best if that cannot run this call."""
    if tuning is None:
        return None
    if (tuning.noisy and expired(tuning) and problem.may_search) or due(tuning, problem):
        return None
    chosen = _chosen(tuning, problem)
    if chosen is not None or problem.candidates.keys() >= set(tuning.decisions.values()):
        return chosen
    whole = with_failed_configs(problem)
    if whole is None or _chosen(tuning, whole) is None:
        return None
    return fastest_usable(tuning, problem)


def _chosen(tuning: Tuning, problem: Problem) -> str | None:
    decided = problem.decision(tuning)
    if is_usable(tuning, decided, problem):
        return decided
    # A list with no newcomers keeps the winner, unless that was the one removed.
    if problem.candidates.keys() <= settled_trials(tuning, problem).keys():
        fastest = next(iter(fastest_first(tuning.trials, problem)), None)
        if fastest in tuning.decisions.values() and is_usable(tuning, fastest, problem):
            return fastest
    return None


def distrusted(problem: Problem) -> set[str]:
    """Configs that gave wrong results, crashed or hung, for this key or a nearby one.

    A crash with another key's data does not count against a config that has run with this key's.
    """
    neighbours = list(problem.store.nearby_tunings(problem.key, dangerous=True))
    own = [trial for tuning in neighbours if tuning.key == problem.key for trial in tuning.trials]
    has_run = {trial.config for trial in own if trial.samples}
    names = set()
    for tuning in neighbours:
        for trial in _trials(tuning, problem):
            dangerous = trial.failure is not None and trial.failure.kind.dangerous
            if dangerous and (trial.rejected or trial.config not in has_run):
                names.add(trial.config)
    incidents = problem.store.get_incidents(problem.key)
    return names | set(incidents.failures if incidents else ())


class Answer(NamedTuple):
    choice: Choice | None = None
    known: Tuning | None = None
    """What is known about the key, even if it names no winner for these candidates."""


def pinned(config: configs.Config) -> Choice:
    """The choice of a config that the user has fixed. It needs neither pruning nor a key."""
    name = configs.identity(config)
    return Choice(name, {name: config}, Source.PINNED)


def _in_best_config(problem: Problem) -> Answer:
    shipped = problem.policy.shipped(problem)
    for name, config in problem.candidates.items():
        if config is shipped:
            counters.add("store_hits")
            return Answer(Choice(name, problem.candidates, Source.BEST_CONFIG))
    return Answer()


def _is_barred(entry: Entry, name: str, problem: Problem) -> bool:
    """Under `verify`, a config serves only if it is known to be right."""
    if not problem.verify:
        return False
    if not problem.question.vouches(entry, problem.reference):
        return True
    return name in rejected(problem.store.get_tuning(problem.key), problem)


def passed_over(problem: Problem) -> str:
    """After a miss: why a table's entry for the key did not serve, if there is one."""
    entry = next(problem.question.serving(), None)
    if entry is None:
        return ""
    if tables.candidate_for(entry, problem.candidates) is not None:
        cause = "was not verified with this source"
    elif tables.candidate_for(entry, problem.whole or {}) is not None:
        cause = "cannot run this call"
    else:
        cause = "is not among this call's configs"
    return log.printable(f"{entry.place} has [{as_text(entry.config)}], which {cause}")


def nearest_in_tables(problem: Problem) -> str:
    """After a miss for which no table has an entry: what the closest entry is for, if there is one."""
    question = problem.question
    entry = next(question.nearby(fitting=True), None)
    if entry is not None:
        return log.printable(f"the nearest table entry, {entry.place}, is for {as_text(entry.key)}")
    entry = next(question.nearby(fitting=False), None)
    if entry is None:
        return ""
    facts = ", ".join(filter(None, (entry.gpu, entry.device, as_text(entry.dtypes), entry.options)))
    return log.printable(
        f"the nearest table entry, {entry.place}, is for another GPU, dtype or option: {facts}"
    )


def _in_tables(problem: Problem) -> Answer:
    for entry, name in tables.matched(problem.question.serving(), problem.candidates):
        if not _is_barred(entry, name, problem):
            counters.add("table_hits")
            return Answer(Choice(name, problem.candidates, Source.TABLE, entry=entry))
    for entry, stray in problem.question.misnamed(problem.policy.key_names):
        message = log.printable(f"{entry.place}: the key of {problem.key.kernel} has no {stray!r}")
        log.once(message, message)
    reason = passed_over(problem)
    if reason:
        log.once(("passed over", reason), f"{problem.key.kernel}: {reason}")
    return Answer()


def note_origin(problem: Problem, choice: Choice) -> None:
    """So that `ls` and `why` can say that a table chose."""
    entry = choice.entry
    if entry is None:
        problem.store.drop_choice(problem.key)
        return
    ms = None if entry.us is None else entry.us / 1000
    problem.store.note_choice(TableChoice(problem.key, choice.name, entry.place, ms, time.time()))


def _in_memory(problem: Problem) -> Answer:
    tuning = problem.memory.get(problem.key)
    name = winner(tuning, problem)
    if name is None:
        return Answer(known=tuning)
    return Answer(Choice(name, problem.candidates, Source.MEMORY, tuning), tuning)


def _in_store(problem: Problem) -> Answer:
    tuning = problem.store.get_tuning(problem.key, lambda found: winner(found, problem))
    name = winner(tuning, problem)
    if tuning is None or name is None:
        return Answer(known=tuning)
    counters.add("store_hits")
    problem.remember(tuning)
    for trial in tuning.trials:
        if trial.config == name and trial.binary is not None:
            problem.store.expect_binary(trial.binary)
    return Answer(Choice(name, problem.candidates, Source.STORE, tuning), tuning)


SOURCES = (_in_best_config, _in_tables, _in_memory, _in_store)


def look_up(problem: Problem) -> Answer:
    """The first source's winner. Failing that, what the last source to know the key says of it."""
    known = None
    for source in SOURCES:
        answer = source(problem)
        if answer.choice is not None:
            return answer
        known = answer.known or known
    return Answer(known=known)
