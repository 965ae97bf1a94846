"""Coordinate descent: moves from the best candidate so far, one parameter at a time."""

import dataclasses
from collections.abc import Sequence

from cachetune.tuning.strategies.axes import Axis, axes_of
from cachetune.tuning.strategies.strategy import SearchState

_HINTS = 3


def _steps(axes: Sequence[Axis], start: int, end: int) -> int:
    gaps = ((axis, abs(axis.places[start] - axis.places[end])) for axis in axes)
    return sum(gap if axis.ordered else min(gap, 1) for axis, gap in gaps)


def _neighbours(axes: Sequence[Axis], centre: int, distances: Sequence[int], radius: int) -> list[int]:
    """Those within `radius` steps and, where constraints forbid a step, the nearest that takes it."""
    found = [index for index, distance in enumerate(distances) if distance <= radius]
    for axis in axes:
        here = axis.places[centre]
        for place in {here - 1, here + 1} & set(range(axis.size)) if axis.ordered else range(axis.size):
            there = (index for index, at in enumerate(axis.places) if at == place)
            found.append(min(there, key=distances.__getitem__))
    return sorted(set(found), key=lambda index: (distances[index], index))


@dataclasses.dataclass(frozen=True)
class CoordinateDescent:
    """Tries the best candidate's neighbours until none is faster.

    A step moves one parameter to its next value, and neighbours are up to `radius` steps away. The
    search starts from the winners of nearby shapes, or else from the middle of the space.
    """

    __stored_as__ = "CoordinateDescent@1"

    radius: int = 1

    def __post_init__(self) -> None:
        if type(self.radius) is not int or self.radius < 1:
            raise ValueError(f"radius must be a whole number, 1 or more, not {self.radius!r}")

    def propose(self, state: SearchState) -> Sequence[int]:
        axes, everyone = axes_of(state.points), range(len(state.points))
        hints = state.hints[:_HINTS]
        if timed := [(ms, index) for index, ms in state.times.items() if ms is not None]:
            centre = min(timed)[1]
        elif hints:
            centre = hints[0]
        else:
            centre = min(everyone, key=lambda i: sum(abs(2 * a.places[i] + 1 - a.size) for a in axes))
        distances = [_steps(axes, centre, index) for index in everyone]
        wanted = dict.fromkeys([*hints, *_neighbours(axes, centre, distances, self.radius)])
        batch = [index for index in wanted if index not in state.times]
        if timed and not batch:
            return []
        # Workers that would idle take the next nearest.
        taken = {*wanted, *state.times}
        spare = [index for index in sorted(everyone, key=distances.__getitem__) if index not in taken]
        return batch + spare[: max(0, state.workers - len(batch))]
