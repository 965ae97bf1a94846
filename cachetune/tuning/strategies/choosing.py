"""Turns the `search` argument into a strategy."""

from cachetune.tuning.strategies.strategy import Strategy


def strategy_for(search: str | Strategy | None) -> Strategy | None:
    """`None` stands for the exhaustive search, which needs no steering."""
    if search is None or search == "exhaustive":
        return None
    if search == "coordinate_descent":
        from cachetune.tuning.strategies.descent import CoordinateDescent

        return CoordinateDescent()
    if search == "model_guided":
        from cachetune.tuning.strategies.guided import ModelGuided

        return ModelGuided()
    if isinstance(search, Strategy) and not isinstance(search, type):
        return search
    raise ValueError(
        "search must be 'exhaustive', 'coordinate_descent', 'model_guided' or an object with a propose "
        f"method, not {search!r}"
    )
