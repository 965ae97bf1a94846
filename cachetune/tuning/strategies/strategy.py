"""The interface between a search and the strategy that steers it."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable


@dataclasses.dataclass(frozen=True)
class SearchState:
    """What a strategy knows when it is asked for its next batch. Candidates go by their index."""

    points: Sequence[Mapping[str, Any]]
    """Each candidate's parameters: its kwargs, `num_warps`, `num_stages` and other launch options."""
    times: Mapping[int, float | None]
    """Milliseconds for each candidate tried so far, in the order tried; `None` if it failed."""
    hints: Sequence[int]
    """Winners of other shapes, sources, dtypes and GPUs, the most promising first."""
    workers: int
    """How many candidates compile at once."""
    compile_seconds: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """How long each candidate's compile took, or has taken so far."""
    built: Collection[int] = ()
    """In a sweep, those that other keys have compiled."""


@runtime_checkable
class Strategy(Protocol):
    """Proposes candidates and is told their times. It never runs a kernel."""

    def propose(self, state: SearchState) -> Sequence[int]:
        """The next candidates to try. Proposing nothing new ends the search."""
        ...
