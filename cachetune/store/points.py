"""Stored keys that differ in sizes alone, as points among which the nearest are quick to find."""

import array
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy

Sizes = tuple[int, ...]


class Near(NamedTuple):
    """These sort nearest first, and of two that are equally near the smaller comes first."""

    distance: float
    sizes: Sizes
    digest: str


def _position(sizes: Sizes) -> list[float]:
    return [math.log2(size + 1) for size in sizes]


class Points:
    """Distances are those of `Key.distance`."""

    def __init__(self) -> None:
        self._rows: list[tuple[Sizes, str]] = []
        self._positions = array.array("d")
        self._latest: tuple[object, list[Near]] = (None, [])

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, sizes: Sizes, digest: str) -> None:
        self._positions[len(self._rows) * len(sizes) :] = array.array("d", _position(sizes))
        self._rows.append((sizes, digest))

    def without(self, digests: Collection[str]) -> "Points":
        kept = Points()
        for sizes, digest in self._rows:
            if digest not in digests:
                kept.add(sizes, digest)
        return kept

    def _gaps(self, sizes: Sizes) -> list["numpy.ndarray"]:
        """For each axis, how far off each point is."""
        import numpy

        if not sizes:
            return [numpy.zeros(len(self))]
        flat = numpy.frombuffer(self._positions, count=len(self) * len(sizes))
        return [abs(flat[axis :: len(sizes)] - at) for axis, at in enumerate(_position(sizes))]

    def _least(self, scores: "numpy.ndarray", count: int) -> list[Near]:
        ordered = scores.copy()
        last = min(count, len(self)) - 1
        ordered.partition(last)
        [rows] = (scores <= ordered[last]).nonzero()
        pairs = zip(scores[rows].tolist(), rows.tolist(), strict=True)
        return sorted([Near(score, *self._rows[row]) for score, row in pairs])[:count]

    def nearest(self, sizes: Sizes, count: int) -> list[Near]:
        question = (sizes, count, len(self))
        if self._latest[0] != question:
            first, *others = self._gaps(sizes)
            self._latest = (question, self._least(sum(others, first), count))
        return self._latest[1]

    def most_alike(self, sizes: Sizes) -> str:
        """The digest of the nearest among those that differ in the fewest sizes."""
        if len(sizes) != len(self._rows[0][0]):
            return self._rows[0][1]
        if len(sizes) <= 1:
            return self.nearest(sizes, 1)[0].digest
        gaps = self._gaps(sizes)
        distances, differing = sum(gaps[1:], gaps[0]), sum(gap > 0 for gap in gaps)
        return self._least(distances + differing * (distances.max() + 1), 1)[0].digest
