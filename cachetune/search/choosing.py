"""Turns the `search` argument into a strategy."""

from __future__ import annotations

from cachetune.search.strategy import Strategy


def strategy_for(search: str | Strategy | None) -> Strategy | None:
    """`None` stands for the exhaustive search, which needs no steering."""
    if search is None or search == "exhaustive":
        return None
    if isinstance(search, Strategy) and not isinstance(search, type):
        return search
    raise ValueError(f"search must be 'exhaustive' or an object with a propose method, not {search!r}")
