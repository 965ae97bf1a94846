"""A library's `do_bench`, under `install()`."""

import functools

import pytest
import torch
import triton
from triton.testing import do_bench

import cachetune
from tests import kernels
from tests.watching import stored


def tune(timer, device="cpu"):
    cachetune.install()
    try:
        tuned = triton.autotune(kernels.blocks(1, 2, 4), [], do_bench=timer)(kernels.mark)
        tuned[(1,)](torch.zeros(1, device=device), 5)
    finally:
        cachetune.uninstall()
    [tuning] = stored()
    return next(trial for trial in tuning.trials if trial.config == tuning.winner)


@pytest.fixture
def close_race(simulated):
    simulated.cost = lambda settings: 1 + 0.01 / settings["BLOCK"]
    return simulated


@pytest.mark.parametrize(
    "inner",
    [
        do_bench,
        functools.partial(do_bench, warmup=5, rep=20),
        lambda call, quantiles: do_bench(call, 5, 20, None, quantiles),
        lambda call, quantiles: do_bench(fn=call, return_mode="median"),
        lambda call, quantiles: min(do_bench(call, return_mode="all")),
    ],
)
def test_a_wrapper_of_tritons_default_is_given_the_races_times(close_race, warned, inner):
    results = []

    def timer(call, quantiles):
        before = len(close_race.launched)
        results.append(inner(call, quantiles=quantiles))
        assert len(close_race.launched) == before
        return results[-1]

    winner = tune(timer)
    assert (winner.params["BLOCK"], winner.ms, winner.samples) == (4, pytest.approx(1.0025), 19)
    assert len(results) == 3 and not warned() and do_bench.__code__.co_name == "do_bench"


def test_a_timer_that_measures_something_else_decides_and_the_races_samples_count(close_race):
    def timer(call, quantiles):
        call()
        return close_race.launched[-1]["BLOCK"]

    winner = tune(timer)
    assert (winner.params["BLOCK"], winner.ms, winner.samples) == (1, 1, 19)


def test_tritons_default_around_more_than_the_launch_is_really_run(close_race, warned):
    """Here it fails for want of a GPU."""
    tune(lambda call, quantiles: do_bench(lambda: call(), quantiles=quantiles))
    assert "its do_bench failed" in warned()[0]


def test_a_timer_that_judges_every_config_counts_its_launches(simulated):
    tuned = cachetune.autotune(
        kernels.blocks(1, 2), [], do_bench=lambda call, quantiles: len([call() for _ in range(7)])
    )
    tuned(kernels.mark)[(1,)](torch.zeros(1), 5)
    assert [trial.samples for trial in stored()[0].trials] == [7, 7]


@pytest.mark.gpu
def test_flas_timer_launches_nothing():
    env = pytest.importorskip("fla.utils.env")
    timer, launches = env.restore_cuda_stack(), []

    def counting(call, quantiles):
        launches.append(call.launch)
        return timer(call, quantiles)

    assert tune(counting, "cuda").samples >= 3
    assert not any(sample.launches for sample in launches)
