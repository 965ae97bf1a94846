"""The parameters that vary among candidates, each as a line of values."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Axis:
    places: list[int]
    """Each candidate's position among the axis's values."""
    size: int
    ordered: bool
    """The values are numbers, so that neighbours are alike. An unset number comes last."""


def _axis(column: Sequence[Any]) -> Axis:
    labels = [repr(value) for value in column]
    values = dict(zip(labels, column, strict=True))
    ordered = all(value is None or type(value) in (int, float) for value in values.values())
    line = sorted(values, key=lambda label: (values[label] is None, values[label]) if ordered else label)
    places = {label: place for place, label in enumerate(line)}
    return Axis([places[label] for label in labels], len(line), ordered)


def axes_of(points: Sequence[Mapping[str, Any]]) -> list[Axis]:
    names = sorted({name for point in points for name in point})
    # A config leaves num_ctas out where it is 1.
    axes = (_axis([point.get(name, 1 if name == "num_ctas" else None) for point in points]) for name in names)
    return [axis for axis in axes if axis.size > 1]
