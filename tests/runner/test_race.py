import itertools
import random

import pytest

from cachetune.runner import race


def clock(costs, seed, slow_samples=0, spike_share=0.0):
    chance, ticks, taken = random.Random(seed), itertools.count(), []

    def measure(order):
        taken.extend(order)
        return [
            costs[index]
            * chance.gauss(1, 0.01)
            * (1.3 if next(ticks) < slow_samples else 1)
            * (chance.uniform(2, 10) if chance.random() < spike_share else 1)
            for index in order
        ]

    return measure, taken


@pytest.mark.parametrize("slow_samples", [5, 17, 30, 80])
def test_a_lead_of_five_percent_wins_from_any_position_on_a_bad_clock(slow_samples):
    for position, seed in itertools.product(range(12), range(5)):
        costs = [0.0105 + 0.0002 * (index % 4) for index in range(12)]
        costs[position] = 0.01
        standings = race.race(12, clock(costs, seed * 12 + position, slow_samples, 0.05)[0])
        assert standings.finalists[0] == position
        assert min(range(12), key=lambda index: standings.timings[index].ms) == position


def test_clear_losers_are_dropped_after_three_samples():
    measure, taken = clock([0.01, 0.0101, 0.02, 0.05], seed=0)
    standings = race.race(4, measure)
    assert [taken.count(index) for index in range(4)] == [64, 64, 3, 3]
    assert [found.ms for found in standings.timings] == pytest.approx([0.01, 0.0101, 0.02, 0.05], rel=0.03)


def test_slow_kernels_get_few_samples():
    measure, taken = clock([100.0, 100.5, 101.0], seed=0)
    race.race(3, measure)
    assert len(taken) == 9


def test_a_clock_that_reads_zero_still_gives_a_winner():
    assert race.race(3, lambda order: [0.0] * len(order)).finalists[0] == 0
