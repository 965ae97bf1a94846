import itertools
import random

import pytest

from benchmarks import staged_replay
from cachetune import SearchState
from cachetune.tuning.strategies import likely_later
from cachetune.tuning.strategies.staged import Staged
from tests.tuning.strategies.replay import replay, tried


def grid(**values):
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


POINTS = grid(BLOCK=[32, 64], num_warps=[1, 2, 4], num_stages=[2, 3, 4])
TIMES = [point["BLOCK"] + 10 / point["num_warps"] + 1 / point["num_stages"] for point in POINTS]


def shown(batch, points=POINTS):
    return {tuple(points[index].values()) for index in batch}


def test_each_tile_at_its_middle_stage_then_the_other_stages_of_the_best_two():
    first, second = replay(Staged(), TIMES, POINTS, workers=4)
    assert shown(first) == set(itertools.product([32, 64], [1, 2, 4], [3]))
    assert shown(second) == set(itertools.product([32], [2, 4], [2, 4]))


def test_a_list_that_the_workers_can_take_at_once_is_not_staged():
    assert list(map(len, replay(Staged(), TIMES, POINTS, workers=18))) == [18]


def test_idle_workers_start_on_the_second_stage_of_the_quickest_tile():
    first = replay(Staged(), TIMES, POINTS, workers=8)[0]
    assert shown(first[6:]) == {(32, 4, 2), (32, 4, 4)}
    later = likely_later(Staged(), SearchState(POINTS, {}, [], 8))
    assert sorted(first + later) == list(range(18)) and POINTS[later[-1]]["num_warps"] == 1


def test_a_hint_goes_first_and_gives_the_other_tiles_its_stages():
    hint = POINTS.index({"BLOCK": 64, "num_warps": 2, "num_stages": 4})
    first = replay(Staged(), TIMES, POINTS, hints=[hint], workers=4)[0]
    assert first[0] == hint and [POINTS[index]["num_stages"] for index in first] == [4] * 6


def test_a_tile_that_does_not_fit_is_tried_with_fewer_stages():
    times = [
        None if point["BLOCK"] == 32 and point["num_stages"] > 2 else ms
        for point, ms in zip(POINTS, TIMES, strict=True)
    ]
    assert (32, 4, 2) in shown(tried(replay(Staged(), times, POINTS, workers=4)))


def test_options_wait_for_the_second_stage():
    points = grid(BLOCK=[16, 32, 64], maxnreg=[128, None], num_stages=[2])
    first, second = replay(Staged(), [point["BLOCK"] for point in points], points, workers=1)
    assert shown(first, points) == {(block, None, 2) for block in (16, 32, 64)}
    assert shown(second, points) == {(16, 128, 2), (32, 128, 2)}


@pytest.mark.parametrize(
    ("neighbour_ms", "seconds", "is_awaited"),
    [
        (2.0, 0.9, True),
        (2.0, 1.1, False),
        (1.02, 2.4, True),
        (0.5, 2.4, True),
        (0.5, 2.6, False),
        (None, 60, True),
    ],
)
def test_a_straggler_is_given_up_if_its_neighbour_has_lost_or_it_is_far_too_late(
    neighbour_ms, seconds, is_awaited
):
    state = SearchState(
        grid(num_warps=[1, 2, 4]), {1: neighbour_ms, 2: 1.0}, [], 16, {0: seconds, 1: 1.0, 2: 0.5}
    )
    assert Staged().propose(state) == [0] * is_awaited


def test_it_ends_on_any_list_and_has_tried_every_tile():
    for seed in range(100):
        rng = random.Random(seed)
        points = grid(A=[16, 32, "wide", None], num_warps=[2, 4], num_stages=[None, 1, 3])
        points = rng.sample(points, rng.randint(1, len(points)))
        times = [rng.choice([None, rng.random() + 1, 1.0]) for _ in points]
        hints = rng.sample(range(len(points)), min(len(points), rng.randrange(4)))
        batches = replay(Staged(), times, points, hints, workers=rng.randint(1, 8))
        assert {each[:2] for each in shown(tried(batches), points)} == {
            tuple(each.values())[:2] for each in points
        }


@pytest.mark.parametrize("workers", [4, 16])
def test_on_searches_that_it_was_not_designed_on_it_compiles_less_and_loses_under_one_percent(workers):
    shares = [staged_replay.compare(each, workers) for each in staged_replay.recorded("held out").values()]
    assert len(shares) == 6 and max(share.microseconds for share in shares) < 1.01
    assert max(share.seconds for share in shares) < 1 and sum(share.work for share in shares) < 0.7 * 6
