"""A stored winner whose grid does not fit a call gives way to the best stored config that does."""

import pytest
import torch

import cachetune
from tests import kernels

COSTS = {32: 4.0, 16: 3.0, 4: 1.0, 8: 2.0}


def launched(n, blocks=COSTS, key=()):
    out, tuner = torch.zeros(1), cachetune.autotune(kernels.blocks(*blocks), list(key))(kernels.mark)
    tuner[lambda meta: (1, n // meta["BLOCK"])](out, n)
    return tuner.best_config.kwargs["BLOCK"]


@pytest.fixture(autouse=True)
def costs(simulated):
    simulated.executes = False
    simulated.cost = lambda settings: COSTS.get(settings["BLOCK"], 9.0)


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "strict"])
def test_the_best_stored_config_that_fits_runs_without_a_search(counted, mode):
    assert launched(64) == 4
    cachetune.configure(mode=mode)
    assert [launched(n) for n in (2**18, 2**19, 64)] == [8, 16, 4]
    assert (counted.searches, counted.stand_ins) == (1, 0)


def test_a_nearby_keys_next_best_config_stands_in():
    launched(64, key=["n"])
    cachetune.configure(mode="frozen")
    assert launched(2**18, key=["n"]) == 8


def test_strict_mode_still_notices_a_removed_winner():
    launched(64)
    cachetune.configure(mode="strict")
    with pytest.raises(cachetune.CacheMissError, match="list of configs has changed"):
        launched(64, [32, 16, 8])


def test_strict_mode_says_when_nothing_that_was_timed_fits(simulated):
    class OnlyTheFirst:
        def propose(self, state):
            return [0]

    def call(n):
        tuner = cachetune.autotune(kernels.blocks(4, 8, 16), [], search=OnlyTheFirst())(kernels.mark)
        tuner[lambda meta: (1, n // meta["BLOCK"])](torch.zeros(1), n)

    call(64)
    cachetune.configure(mode="strict")
    with pytest.raises(cachetune.CacheMissError, match="no config that the stored search timed can run"):
        call(2**18)


def test_a_search_that_a_config_does_not_fit_leaves_its_earlier_time(counted):
    launched(64)
    assert launched(2**18, [*COSTS, 64]) == 8
    assert launched(64) == 4 and counted.searches == 2
