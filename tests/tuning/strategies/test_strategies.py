import dataclasses
import math
import random
import statistics

import pytest
import torch
from hypothesis import given, settings, strategies as st

import cachetune
from benchmarks import search_space
from cachetune import CoordinateDescent, ModelGuided, Space
from tests.tuning.strategies.replay import POINTS, SHAPES, regret, replay, tried, winner
from tests.tuning.strategies.test_space import double

STRATEGIES = [CoordinateDescent(), ModelGuided()]


def test_the_recording_is_of_the_benchmarks_space_and_building_shapes():
    assert [config.all_kwargs() for config in search_space.SPACE] == [{**p, "num_ctas": 1} for p in POINTS]
    recorded = [tuple(map(int, name.split("x"))) for name in SHAPES]
    assert recorded == search_space.BUILDING_SHAPES
    assert len(POINTS) >= 500 and not set(recorded) & set(search_space.HELD_OUT_SHAPES)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("workers", "seed"), [(2, 0), (16, 0), (16, 1), (16, 2), (128, 3)])
def test_the_model_gets_within_2_percent_on_15_percent_of_the_space(shape, workers, seed):
    batches = replay(ModelGuided(seed=seed), SHAPES[shape], workers=workers)
    assert len(tried(batches)) <= 0.15 * len(POINTS)
    assert regret(SHAPES[shape], batches) <= 0.02


def test_chance_alone_would_not_do():
    rng = random.Random(0)
    regrets = [regret(times, [rng.sample(range(len(POINTS)), 75)]) for times in [*SHAPES.values()] * 20]
    assert statistics.median(regrets) > 0.02


def overflows(point, rng):
    """As on a GPU with 99 KiB of shared memory, where the best configs border on those that fail."""
    return 2 * (point["BLOCK_M"] + point["BLOCK_N"]) * point["BLOCK_K"] * point["num_stages"] > 99 * 1024


@pytest.mark.parametrize("fails", [overflows, lambda point, rng: rng.random() < 0.1])
def test_the_model_copes_with_noise_and_failures(fails):
    regrets = []
    for seed, recorded in enumerate([*SHAPES.values()] * 3):
        rng = random.Random(seed)
        times = [None if fails(point, rng) else time for point, time in zip(POINTS, recorded, strict=True)]
        noisy = [time and time * rng.gauss(1, 0.02) for time in times]
        regrets.append(regret(times, replay(ModelGuided(seed=seed), noisy)))
    assert statistics.fmean(each <= 0.02 for each in regrets) >= 0.9


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_winners_are_tried_first(strategy, shape):
    hints = list(dict.fromkeys(winner(times) for other, times in SHAPES.items() if other != shape))
    batches = replay(strategy, SHAPES[shape], hints=hints)
    assert batches[0][:3] == hints[:3]
    assert all(len(batch) >= 15 for batch in batches)


@pytest.mark.parametrize("shape", SHAPES)
def test_descent_ends_where_no_neighbour_is_faster(shape):
    times = SHAPES[shape]
    seen = tried(replay(CoordinateDescent(), times, workers=1))
    best = POINTS[winner(times, seen)]
    for name, value in best.items():
        line = sorted({point[name] for point in POINTS})
        for other in line[max(0, line.index(value) - 1) : line.index(value) + 2]:
            assert best | {name: other} not in POINTS or POINTS.index(best | {name: other}) in seen
    assert len(seen) <= 0.15 * len(POINTS)
    assert regret(times, replay(CoordinateDescent(radius=2), times)) <= 0.02


def test_descent_steps_around_a_constraint():
    points = [{"A": value, "B": value} for value in range(9)]
    assert 0 in tried(replay(CoordinateDescent(), range(1, 10), points, workers=1))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_proposals_depend_on_the_state_alone(strategy):
    first, second, *_ = SHAPES.values()
    before = replay(strategy, first)
    assert replay(strategy, second) != before
    assert replay(strategy, first) == replay(dataclasses.replace(strategy), first) == before


def test_budgets_and_seeds():
    times = next(iter(SHAPES.values()))
    spent = [len(tried(replay(ModelGuided(budget), times))) for budget in (1, 30, 0.001, 0.5, 1.0, 9999)]
    assert spent == [1, 30, 12, 252, 504, 504]
    assert replay(ModelGuided(4, seed=1), times) != replay(ModelGuided(4, seed=2), times)


VALUES = st.sampled_from([None, True, False, 0, 1, -3, 2.5, 64, "ieee", "tf32"])
CANDIDATES = st.tuples(
    st.dictionaries(st.sampled_from(["A", "B", "num_ctas"]), VALUES),
    st.sampled_from([None, math.inf, 1e-6, 1.0, 2.0]),
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(CANDIDATES, min_size=1, max_size=40), st.integers(1, 20))
def test_any_list_gets_a_search_that_ends(candidates, workers):
    points, times = zip(*candidates, strict=True)
    assert tried(replay(CoordinateDescent(), times, points, [0], workers))
    assert len(tried(replay(ModelGuided(), times, points, [0], workers))) == min(12, len(points))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda budget=budget: ModelGuided(budget) for budget in (0, 0.0, 1.5, math.nan, "10", True)),
        lambda: ModelGuided(seed=None),
        lambda: CoordinateDescent(radius=0),
        lambda: cachetune.autotune(Space(BLOCK=[1, 2]), key=[], search="random")(double),
    ],
)
def test_bad_arguments_are_named(make):
    with pytest.raises((ValueError, TypeError), match=r"^(budget|seed|radius|search) must be"):
        make()


@pytest.mark.parametrize(
    ("search", "same"), [("coordinate_descent", STRATEGIES[0]), ("model_guided", STRATEGIES[1])]
)
def test_a_steered_search_is_stored_and_helps_the_next_shape(simulated, counted, search, same):
    space = Space(BLOCK=[2**i for i in range(4, 14)], num_warps=[1, 2, 4, 8, 16], num_stages=[1, 2, 3, 4])
    simulated.executes = False
    simulated.cost = lambda c: (
        1 + abs(math.log2(c["BLOCK"] / 2048)) + c["num_warps"] / 8 + 1 / c["num_stages"]
    )

    def tune(n, search):
        kernel = cachetune.autotune(space, key=["n"], search=search)(double)
        kernel[(1,)](torch.ones(n), torch.ones(n), n)
        return kernel

    with cachetune.configure(jobs=4):
        kernel = tune(64, search)
        best = kernel.best_config
        assert (best.kwargs["BLOCK"], best.num_warps, best.num_stages) == (2048, 1, 4)
        assert len(kernel.configs_timings) <= len(space) / 4
        assert tune(64, same).best_config is best and counted.searches == 1
        simulated.timed.clear()
        tune(128, search)
        assert simulated.timed[0] is best
