"""A budgeted search that learns, from the times so far, which candidates are worth compiling.

One model predicts speeds and another which configs fail. Neither knows anything of the kernel, and both start
afresh for each key. A batch is as large as the compile pool, within the limits on the number of rounds.
"""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence

import numpy as np

from cachetune.tuning.strategies.axes import Axis, axes_of
from cachetune.tuning.strategies.strategy import SearchState
from cachetune.tuning.strategies.surrogate import Array, Surrogate, chance_to_run

_SMALLEST_BUDGET = 12
_SMALLEST_BATCH = 4
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
_OPENING = 12
"""How many candidates are tried before the model is asked."""
_DRAWS = 8
_LONGEST_AXIS = 3
_MODELLED = 160
"""The most times that the model is fitted to. Its cost grows with their cube."""
_OPTIMISM = 2.0
"""Standard deviations added to a predicted speed. This falls to 0 as the budget is spent."""


def _features(axes: Sequence[Axis]) -> Array:
    columns = []
    for axis in axes:
        places = np.array(axis.places, dtype=float)
        if axis.ordered or axis.size == 2:
            columns.append(places * min(1, _LONGEST_AXIS / (axis.size - 1)))
        else:
            columns += [1.0 * (places == place) for place in range(axis.size)]
    return np.stack(columns, axis=1)


def _spread(features: Array, taken: Sequence[int], count: int, rng: random.Random) -> list[int]:
    """Random candidates, each the furthest of a few draws from all that came before it."""
    chosen, free = list(taken), sorted(set(range(len(features))) - set(taken))
    for _ in range(count):
        drawn = rng.sample(free, min(len(free), _DRAWS))
        gaps = ((features[drawn, None] - features[chosen]) ** 2).sum(2).min(1, initial=math.inf)
        chosen.append(drawn[int(gaps.argmax())])
        free.remove(chosen[-1])
    return chosen[len(taken) :]


def _fitted(features: Array, times: Mapping[int, float]) -> Surrogate:
    """It predicts speed and not time, which stresses the differences between the fast candidates."""
    ranked = sorted((index for index in times if times[index] < math.inf), key=times.__getitem__)
    half = _MODELLED // 2
    measured = ranked[:half] + ranked[half :: max(1, math.ceil(len(ranked) / half) - 1)]
    return Surrogate(features, measured, np.array([times[ranked[0]] / times[index] for index in measured]))


def _promising(
    features: Array, times: Mapping[int, float], taken: Sequence[int], count: int, optimism: float
) -> list[int]:
    # The best candidates are often the largest that still fit, so a failure says nothing about
    # its neighbours' speed, and only those that are more likely to fail than not are held back.
    model = _fitted(features, times)
    trust = np.minimum(1, 2 * chance_to_run(features, list(times), [ms < math.inf for ms in times.values()]))
    chosen: list[int] = []
    for _ in range(count):
        scores = (model.mean + optimism * model.deviation) * trust
        scores[[*taken, *chosen]] = -math.inf
        chosen.append(int(scores.argmax()))
        model.expect(chosen[-1])
    return chosen


@dataclasses.dataclass(frozen=True)
class ModelGuided:
    """Tries the winners of nearby shapes and a spread of others, then those that a model favours.

    `budget` is how many candidates are tried: a whole number, or as a float a share of them (but at
    least 12). The same `seed` and times give the same proposals.
    """

    __stored_as__ = "ModelGuided@1"

    budget: float = 0.15
    seed: int = 0

    def __post_init__(self) -> None:
        count, share = type(self.budget) is int, isinstance(self.budget, float)
        if not ((count and self.budget >= 1) or (share and 0 < self.budget <= 1)):
            raise ValueError(
                f"budget must be a number of configs, or a share above 0 and up to 1.0, not {self.budget!r}"
            )
        if type(self.seed) is not int:
            raise TypeError(f"seed must be a whole number, not {self.seed!r}")

    def _allowed(self, total: int) -> int:
        if isinstance(self.budget, float):
            return min(total, max(_SMALLEST_BUDGET, int(self.budget * total + 1e-9)))
        return min(total, self.budget)

    def propose(self, state: SearchState) -> Sequence[int]:
        budget = self._allowed(len(state.points))
        if (left := budget - len(state.times)) <= 0:
            return []
        if budget == len(state.points) or not (axes := axes_of(state.points)):
            return [index for index in range(len(state.points)) if index not in state.times][:left]
        # A batch fills the pool, unless that would leave too few rounds to learn from.
        size = min(state.workers, math.ceil(budget / _FEWEST_ROUNDS))
        size = min(left, max(size, _SMALLEST_BATCH, budget // _MOST_ROUNDS))
        hints = [index for index in state.hints[:_SMALLEST_BATCH] if index not in state.times][:size]
        features, taken, count = _features(axes), [*state.times, *hints], size - len(hints)
        times = {index: ms or math.inf for index, ms in state.times.items()}
        if len(times) < min(_OPENING, budget / 3) or min(times.values()) == math.inf:
            return hints + _spread(features, taken, count, random.Random(f"{self.seed} {len(times)}"))
        return hints + _promising(features, times, taken, count, _OPTIMISM * left / budget)
