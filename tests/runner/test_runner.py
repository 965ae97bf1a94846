"""A runner with no tuner above it."""

import pytest
import torch

import cachetune
from cachetune._triton.kernel import Kernel
from cachetune.core.records import FailureKind
from cachetune.runner import storages
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.ranks import RanksInStep
from cachetune.runner.rules import Rules
from cachetune.runner.runner import Runner
from cachetune.runtime.launcher import Launcher
from tests import kernels
from tests.kernels import blocks, covering


def run(backend, x, grid, rules):
    launcher = Launcher(Kernel(kernels.bump), on_miss=pytest.fail)
    runner = Runner(launcher, launcher.binder.bind((x, len(x)), {}, grid), backend, rules)
    candidates = [runner.load(str(config.kwargs["BLOCK"]), config) for config in blocks(16, 32, 64)]
    return runner.run(candidates, CrashLog(None, None)), candidates


def test_it_finds_the_fastest_and_leaves_the_arguments_alone(simulated):
    simulated.cost, x = lambda settings: abs(settings["BLOCK"] - 32) + 1, torch.zeros(64)
    verdict, candidates = run(simulated, x, covering(64), Rules())
    assert [candidate.timing.ms for candidate in candidates] == [17, 1, 33]
    assert verdict.winner.name == "32" and simulated.launched and not x.any()


def test_its_rules_can_reject_the_fastest(simulated):
    simulated.cost = lambda settings: settings["BLOCK"]
    rules = Rules(verify=lambda values: values["x"] + 1)
    verdict, candidates = run(simulated, torch.zeros(32), (1,), rules)
    assert candidates[0].failure.kind is FailureKind.MISMATCH and verdict.winner.name == "32"


def test_ranks_agree_only_on_one_number():
    def beside(other):
        return RanksInStep(lambda numbers: [numbers, [0, other, -other, 0, 0]])

    assert [beside(other).all_equal(3) for other in (-1, 2, 3, 4)] == [False, False, True, False]


def test_copies_of_overlapping_storages_overlap_in_the_same_way():
    buffer = bytearray(range(200))
    first, second = (torch.frombuffer(buffer, dtype=torch.uint8, offset=at, count=100) for at in (3, 53))
    copies = storages.copied({"first": first, "pair": (second[::2], 7)})
    copies["first"][50] = 0
    assert copies["pair"][0].tolist() == [0, *range(55, 153, 2)] and copies["pair"][1] == 7
    assert (copies["first"].data_ptr() - first.data_ptr()) % 512 == 0 and buffer[53] == 53


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_tensor_that_is_only_read_needs_no_shape(driver, counted):
    ragged = torch.nested.nested_tensor([torch.ones(3), torch.ones(5)])
    cachetune.autotune(blocks(16, 32), [])(kernels.add)[(1,)](ragged, ragged, torch.zeros(8), 8)
    assert counted.searches == 1
