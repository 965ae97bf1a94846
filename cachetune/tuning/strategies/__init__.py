"""Search spaces and strategies. They work on plain numbers, and never run a kernel.

A stored decision names a built-in strategy by its `__stored_as__` and its parameters. Change that text
only to have every user search again.
"""

from cachetune.tuning.strategies.descent import CoordinateDescent
from cachetune.tuning.strategies.guided import ModelGuided
from cachetune.tuning.strategies.strategy import Strategy


def strategy_for(search: str | Strategy | None) -> Strategy | None:
    """`None` stands for the exhaustive search, which needs no steering."""
    if search is None or search == "exhaustive":
        return None
    if search == "coordinate_descent":
        return CoordinateDescent()
    if search == "model_guided":
        return ModelGuided()
    if isinstance(search, Strategy) and not isinstance(search, type):
        return search
    raise ValueError(
        "search must be 'exhaustive', 'coordinate_descent', 'model_guided' or an object with a propose "
        f"method, not {search!r}"
    )
