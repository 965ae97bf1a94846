"""A short list first, and then a descent through all the candidates from its fastest."""

import dataclasses
from collections.abc import Sequence

from cachetune.tuning.strategies.descent import CoordinateDescent
from cachetune.tuning.strategies.strategy import SearchState


@dataclasses.dataclass(frozen=True)
class ListedFirst:
    """The list is the first `count` candidates."""

    __stored_as__ = "ListedFirst@1"

    count: int

    def propose(self, state: SearchState) -> Sequence[int]:
        untried = [index for index in range(self.count) if index not in state.times]
        return untried or CoordinateDescent().propose(dataclasses.replace(state, hints=[], workers=1))
