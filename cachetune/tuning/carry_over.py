"""Finds the candidates that have won elsewhere: for other sizes, sources, toolchains, dtypes or GPUs."""

import itertools
from collections.abc import Iterable, Iterator

from cachetune.core import Tuning
from cachetune.store.tables.entry import Entry
from cachetune.tuning import lookup, tables
from cachetune.tuning.problem import Problem


def _stored(tunings: Iterable[Tuning], problem: Problem) -> Iterator[str]:
    for tuning in tunings:
        decided = (problem.decision(tuning), tuning.winner)
        usable = [name for name in decided if name is not None and lookup.is_usable(tuning, name, problem)]
        yield from usable or filter(None, [lookup.fastest_usable(tuning, problem)])


def _listed(entries: Iterable[Entry], problem: Problem) -> Iterator[str]:
    return (name for _, name in tables.matched(entries, problem.candidates))


def winners(problem: Problem) -> Iterator[str]:
    """The most promising first. Tunings are read as needed.

    A table's nearest sizes go before the store's, so that ranks whose stores differ still choose alike.
    """
    store, key, name = problem.store, problem.key, problem.launcher.kernel.qualified_name
    nearby = store.nearby_tunings(key)
    nearest = list(itertools.islice(nearby, 1))
    yield from _stored([tuning for tuning in nearest if tuning.key == key], problem)
    yield from _listed(problem.question.serving(), problem)
    yield from _listed(problem.question.nearby(fitting=True), problem)
    yield from _stored(store.related_tunings(key, name, only_versions=True), problem)
    yield from _stored(itertools.chain(nearest, nearby), problem)
    yield from _stored(store.related_tunings(key, name), problem)
    yield from _listed(problem.question.nearby(fitting=False), problem)


def hints(problem: Problem) -> Iterator[str]:
    """Where a search begins. A guess costs little here, so the kernel's namesakes count too."""
    yield from winners(problem)
    yield from _stored(problem.store.related_tunings(problem.key), problem)
