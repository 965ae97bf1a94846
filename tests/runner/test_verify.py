import math

import pytest
import torch

import cachetune
from cachetune.runner import verification
from tests.runner.kernels import check_double, check_increment, double, erring, grid, prefers, tuned
from tests.watching import failures, stored


def returns_a_dict(values):
    return {"out": values["x"] * 2}


def returns_a_tensor(values):
    return values["x"] * 2


def writes_its_output(values):
    values["out"].copy_(values["x"] * 2)


@pytest.mark.parametrize("verify", [True, returns_a_dict, returns_a_tensor, writes_its_output])
def test_the_fastest_config_is_rejected_and_named_if_it_writes_nan(simulated, warned, verify):
    simulated.cost = prefers(32)
    check_double(tuned(double, erring(math.nan, 0.0, 0.0), verify=verify))
    [tuning], [warning] = stored(), warned()
    assert "rejected" in warning and "BLOCK=32" in warning and "'out'" in warning
    assert [(block, failure.kind) for block, failure in failures().items()] == [(32, "mismatch")]
    assert not any("BLOCK=32" in name for name in (tuning.winner, *tuning.decisions.values()))


def test_a_reference_overrules_a_wrong_majority(simulated):
    check_double(tuned(double, erring(1.0, 1.0, 0.0), verify=returns_a_dict))
    assert set(failures()) == {32, 64}


def test_a_winner_that_passed_one_check_is_not_trusted_under_another(simulated, counted):
    configs = erring(1.0, 1.0, 0.0)
    for verify in (True, lambda values: values["x"] * 2 + 1):
        tuned(double, configs, verify=verify)[grid](torch.ones(100), torch.zeros(100), 100)
    check_double(tuned(double, configs, verify=lambda values: values["x"] * 2))
    check_double(tuned(double, configs, verify=lambda values: values["x"] * 2))
    assert counted.searches == 3


def test_rounding_differences_pass(simulated):
    check_double(tuned(double, erring(1e-5, 0.0, -1e-5), verify=returns_a_dict))
    assert not failures()


def test_a_tie_stores_nothing_and_says_so(simulated, warned):
    check_double(tuned(double, erring(0.0, 1.0), verify=True))
    assert not stored() and ["different results" in message for message in warned()] == [True]


def test_finite_results_break_a_tie(simulated):
    check_double(tuned(double, erring(math.nan, 0.0), verify=True))
    assert set(failures()) == {32}


@pytest.mark.parametrize("errors", [(1.0,), (1.0, 2.0)])
def test_nothing_is_launched_or_stored_if_every_config_is_wrong(simulated, errors):
    out = torch.zeros(100)
    with pytest.raises(cachetune.NoViableConfigError, match="differ from the reference"):
        tuned(double, erring(*errors), verify=returns_a_dict)[grid](torch.ones(100), out, 100)
    assert not stored() and not out.any()


def test_the_setting_makes_an_unverified_winner_a_miss(simulated, counted):
    simulated.cost, configs = prefers(32), erring(1.0, 0.0, 0.0)
    tuner = tuned(double, configs)
    tuner[grid](torch.ones(100), torch.zeros(100), 100)
    assert tuner.best_config is configs[0]
    cachetune.configure(verify=True)
    check_double(tuner)
    check_double(tuned(double, configs))
    assert counted.searches == 2


@pytest.mark.parametrize("cause", ["frozen", "background", "capture"])
def test_a_rejected_config_never_stands_in_for_another_size(simulated, counted, cause):
    simulated.cost = prefers(64)
    rejected, winner, other = erring(math.nan, 0.0, 0.0)
    check_double(tuned(double, [rejected, winner, other], verify=True))
    if cause == "capture":
        simulated.is_capturing = True
    else:
        cachetune.configure(mode=cause)
    # Without the winner, the rejected config is both the first and the cheapest to compile.
    check_double(tuned(double, [rejected, other]), n=200)
    assert (counted.searches, counted.stand_ins) == (1, 1)


def test_a_rejected_config_never_stands_in_though_it_won_unverified_at_a_nearer_size(simulated, counted):
    simulated.cost = prefers(32)
    configs = erring(math.nan, 0.0, 0.0)
    check_double(tuned(double, configs, verify=True))
    unverified = tuned(double, configs)
    unverified[grid](torch.ones(200), torch.zeros(200), 200)
    assert unverified.best_config is configs[0]
    cachetune.configure(mode="frozen")
    check_double(tuned(double, configs), n=210)
    assert (counted.searches, counted.stand_ins) == (2, 1)


def test_a_reference_for_an_in_place_kernel_works_on_copies(simulated):
    def reference(values):
        values["x"] += 1

    check_increment(tuned(verify=reference))
    assert not failures()


@pytest.mark.parametrize(
    ("returned", "cause"), [({"x": 0}, "some of the keys"), ({"out": torch.zeros(3)}, "the shape")]
)
def test_a_reference_that_returns_the_wrong_thing_is_an_error(simulated, returned, cause):
    with pytest.raises(ValueError, match=cause):
        check_double(tuned(double, erring(0.0, 0.0), verify=lambda values: returned))


def test_a_mostly_zero_output_keeps_its_tolerance_near_zero():
    expected = {"out": torch.tensor([0.0] * 10 + [1e-6, 5.0, 6.0])}
    assert verification.disagreement({"out": expected["out"] + 1e-5}, expected) is None
    assert "13 of 13" in verification.disagreement({"out": expected["out"] + 1}, expected)
