"""Search spaces and strategies. They work on plain numbers, and never run a kernel.

A stored decision names a built-in strategy by its `__stored_as__` and its parameters. Change that text
only to have every user search again.
"""

from cachetune.tuning.strategies.descent import CoordinateDescent
from cachetune.tuning.strategies.guided import ModelGuided
from cachetune.tuning.strategies.staged import Staged, by_promise
from cachetune.tuning.strategies.strategy import SearchState, Strategy

NAMED: dict[str, Strategy | None] = {
    "exhaustive": None,
    "staged": Staged(),
    "coordinate_descent": CoordinateDescent(),
    "model_guided": ModelGuided(),
}
_MOST_LIKELY = 128


def strategy_for(search: str | Strategy | None) -> Strategy | None:
    """`None` stands for the exhaustive search, which needs no steering."""
    if search is None:
        return None
    if isinstance(search, str) and search in NAMED:
        return NAMED[search]
    if isinstance(search, Strategy) and not isinstance(search, type):
        return search
    names = ", ".join(map(repr, NAMED))
    raise ValueError(f"search must be {names} or an object with a propose method, not {search!r}")


def revises(strategy: Strategy | None) -> bool:
    """Whether it is asked again while its proposals compile, and can drop some of them."""
    return isinstance(strategy, Staged)


def new_proposals(strategy: Strategy, state: SearchState) -> list[int]:
    """Each once, without those that have a result."""
    proposed, count = list(strategy.propose(state)), len(state.points)
    for index in proposed:
        if index not in range(count):
            raise ValueError(f"the search strategy proposed {index!r}, but there are {count} candidates")
    return [index for index in dict.fromkeys(proposed) if index not in state.times]


def likely_later(strategy: Strategy, state: SearchState) -> list[int]:
    """What it does not propose yet, but idle workers may as well compile. The likeliest come first."""
    if not isinstance(strategy, Staged):
        return []
    known = {*state.times, *strategy.propose(state)}
    return [index for index in by_promise(state) if index not in known][:_MOST_LIKELY]
