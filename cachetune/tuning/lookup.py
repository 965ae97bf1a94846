"""Finds a winner without searching, by asking its sources in order."""

from typing import NamedTuple

from cachetune.core import counters
from cachetune.core.records import Tuning
from cachetune.runtime import configs
from cachetune.tuning import history
from cachetune.tuning.problem import Choice, Problem, Source


class Answer(NamedTuple):
    choice: Choice | None = None
    known: Tuning | None = None
    """What is known about the key, even if it names no winner for these candidates."""


def pinned(config: configs.Config) -> Choice:
    """The first source. A tuner asks it on every call, before it prunes the configs or makes a key."""
    name = configs.identity(config)
    return Choice(name, {name: config}, Source.PINNED)


def _in_best_config(problem: Problem) -> Answer:
    shipped = problem.policy.shipped(problem)
    for name, config in problem.candidates.items():
        if config is shipped:
            counters.add("store_hits")
            return Answer(Choice(name, problem.candidates, Source.BEST_CONFIG))
    return Answer()


def _in_memory(problem: Problem) -> Answer:
    tuning = problem.memory.get(problem.key)
    name = history.winner(tuning, problem)
    if name is None:
        return Answer(known=tuning)
    return Answer(Choice(name, problem.candidates, Source.MEMORY, tuning), tuning)


def _in_store(problem: Problem) -> Answer:
    tuning = problem.store.get_tuning(problem.key, lambda found: history.winner(found, problem))
    name = history.winner(tuning, problem)
    if tuning is None or name is None:
        return Answer(known=tuning)
    counters.add("store_hits")
    problem.memory[problem.key] = tuning
    for trial in tuning.trials:
        if trial.config == name and trial.binary is not None:
            problem.store.expect_binary(trial.binary)
    return Answer(Choice(name, problem.candidates, Source.STORE, tuning), tuning)


SOURCES = (_in_best_config, _in_memory, _in_store)


def look_up(problem: Problem) -> Answer:
    """The first source's winner. Failing that, what the last source to know the key says of it."""
    known = None
    for source in SOURCES:
        answer = source(problem)
        if answer.choice is not None:
            return answer
        known = answer.known or known
    return Answer(known=known)
