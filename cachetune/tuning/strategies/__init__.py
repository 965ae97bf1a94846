"""Search spaces and strategies. They work on plain numbers, and never run a kernel.

A stored decision's digest covers the names and the source text of its strategy's methods. So any edit
inside those of `CoordinateDescent` or `ModelGuided` loses users' winners, which tests/releases notices.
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
