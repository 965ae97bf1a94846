"""A budgeted search that learns, from the times so far, which candidates are worth compiling."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Sequence

import numpy as np

from cachetune.search.axes import Axis, axes_of
from cachetune.search.strategy import SearchState
from cachetune.search.surrogate import Array, Surrogate

_SMALLEST_BUDGET = 12
_ROUNDS = 5
_SMALLEST_BATCH = 4
_HINTS = 4
_MODELLED = 160
KAPPA = 2.0
POWER = 1.0
OPENING = 12


def _features(axes: Sequence[Axis], count: int) -> Array:
    columns = [np.zeros(count)] if not axes else []
    for axis in axes:
        places = np.array(axis.places, dtype=float)
        if axis.ordered or axis.size == 2:
            columns.append(places * min(1, 3 / (axis.size - 1)))
        else:
            columns += [1.0 * (places == place) for place in range(axis.size)]
    return np.stack(columns, axis=1)


def _spread(features: Array, taken: list[int], count: int, rng: random.Random) -> list[int]:
    chosen = list(taken)
    for _ in range(count):
        free = sorted(set(range(len(features))) - set(chosen))
        drawn = rng.sample(free, min(len(free), 8))
        gaps = ((features[drawn, None] - features[chosen]) ** 2).sum(2).min(1, initial=math.inf)
        chosen.append(drawn[int(gaps.argmax())])
    return chosen[len(taken) :]


def _promising(features: Array, state: SearchState, count: int, left: float) -> list[int]:
    measured = sorted(state.times, key=lambda index: state.times[index] or math.inf)
    times = np.array([state.times[index] or math.inf for index in measured])
    model = Surrogate(features, measured, (times[0] / times) ** POWER)
    chosen: list[int] = []
    for _ in range(count):
        scores = model.mean + KAPPA * left * model.deviation
        scores[[*state.times, *chosen]] = -math.inf
        chosen.append(int(scores.argmax()))
        model.expect(chosen[-1])
    return chosen


@dataclasses.dataclass(frozen=True)
class ModelGuided:
    budget: float = 0.15
    seed: int = 0

    def propose(self, state: SearchState) -> Sequence[int]:
        total = len(state.points)
        budget = self.budget if type(self.budget) is int else max(_SMALLEST_BUDGET, int(self.budget * total))
        budget = min(budget, total)
        left = budget - len(state.times)
        if left <= 0:
            return []
        count = min(left, max(min(state.workers, math.ceil(budget / _ROUNDS)), _SMALLEST_BATCH))
        features = _features(axes_of(state.points), total)
        if len(state.times) >= OPENING:
            return _promising(features, state, count, left / budget)
        return _spread(features, list(state.times), count, random.Random(self.seed + len(state.times)))
