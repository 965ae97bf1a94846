"""The race: finds the fastest candidate with few samples. It knows only numbers.

Every pass times each remaining candidate once, and candidates are compared within a pass, so a
clock that drifts treats them alike. After each round those clearly behind the leader are dropped.
"""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

ROUNDS = ((3, 1.25), (6, 1.08), (15, 1.03), (40, 1.03))
"""Passes in each round, and how far behind the leader a candidate may be after it."""

BUDGET_MS = 20.0
"""Kernel time per candidate. Slow kernels get shorter rounds, though always the first one whole."""

NOISY_SPREAD = 0.3
_JITTER_MS = 0.002
_SMALLEST_MS = 1e-6

Measure = Callable[[Sequence[int]], Sequence[float]]
_Pass = dict[int, float]


@dataclasses.dataclass(frozen=True)
class Timing:
    ms: float
    low_ms: float
    high_ms: float
    samples: int

    @property
    def noisy(self) -> bool:
        return self.high_ms - self.low_ms > NOISY_SPREAD * self.ms + _JITTER_MS

    def scaled(self, factor: float) -> "Timing":
        return Timing(self.ms * factor, self.low_ms * factor, self.high_ms * factor, self.samples)


@dataclasses.dataclass(frozen=True)
class Standings:
    timings: list[Timing]
    finalists: list[int]
    """The winner, then those too close to tell from it."""


def _typical(values: Sequence[float]) -> float:
    """A mean that drops the top and the bottom. Spikes only add time, so it drops more of the top."""
    ordered = sorted(values)
    return statistics.fmean(ordered[len(ordered) // 8 : (len(ordered) * 5 + 7) // 8])


def _ratios(passes: list[_Pass], candidate: int, leader: int) -> list[float]:
    return [times[candidate] / times[leader] for times in passes if candidate in times]


def _ranked(passes: list[_Pass], alive: list[int]) -> list[int]:
    paces = [statistics.median_low(times[index] for index in alive) for times in passes]
    relative = {i: [times[i] / pace for times, pace in zip(passes, paces, strict=True)] for i in alive}
    return sorted(alive, key=lambda i: _typical(relative[i]))


def _run_round(measure: Measure, alive: list[int], count: int) -> list[_Pass]:
    orders = []
    for number in range(count):
        shift = number * len(alive) // count
        order = alive[shift:] + alive[:shift]
        orders.append(order[::-1] if number % 2 else order)
    times = iter(measure([index for order in orders for index in order]))
    return [{index: max(next(times), _SMALLEST_MS) for index in order} for order in orders]


def _timings(passes: list[_Pass], count: int, winner: int) -> list[Timing]:
    """Each candidate's time on the winner's scale, as those dropped early ran in other conditions."""
    best = statistics.median(times[winner] for times in passes)
    timings = []
    for index in range(count):
        own = [times[index] for times in passes if index in times]
        ms = best
        if index != winner:
            ms *= max(1 + 1e-6, statistics.median(_ratios(passes, index, winner)))
        scale = ms / statistics.median(own)
        low, *_, high = statistics.quantiles(own, n=5, method="inclusive")
        timings.append(Timing(ms, low * scale, high * scale, len(own)))
    return timings


def race(count: int, measure: Measure, rounds: int = len(ROUNDS)) -> Standings:
    """`measure(order)` launches the candidates with these indices in turn, and gives their milliseconds."""
    alive = list(range(count))
    passes: list[_Pass] = []
    for size, margin in ROUNDS[:rounds]:
        if passes:
            left = BUDGET_MS * count - sum(sum(times.values()) for times in passes)
            size = min(size, int(left / sum(passes[-1][index] for index in alive)))
            if len(alive) == 1 or size < 1:
                break
        passes += _run_round(measure, sorted(alive), size)
        alive = _ranked(passes, alive)
        leader, lower_quartile = alive[0], (len(passes) - 1) // 4
        alive = [index for index in alive if sorted(_ratios(passes, index, leader))[lower_quartile] <= margin]
    return Standings(_timings(passes, count, alive[0]), alive)
