"""A launcher with no tuner above it."""

import torch
import triton

from cachetune.runtime.plain import Plain
from tests import kernels
from tests.kernels import covering
from tests.watching import stored


def test_it_launches_what_the_call_gives_and_stores_no_winner(device, counted):
    launch = Plain(kernels.bump).launcher.dispatcher
    x = torch.zeros(100, device=device)
    launch.bind(covering(100))(x, 100)
    launch(x, 100, step=2, BLOCK=64, num_warps=2, grid=covering(100))
    launch(x, 50, step=4, BLOCK=64, num_warps=2, grid=covering(50))
    assert x.tolist() == [7] * 50 + [3] * 50
    assert (counted.searches, counted.stand_ins, stored()) == (0, 0, [])


def test_later_calls_go_from_c_each_to_its_own_binary(driver, counted):
    launch = Plain(kernels.bump).launcher.dispatcher.bind(covering(256))
    x = torch.zeros(256)
    for _ in range(3):
        for block, warps in ((32, 1), (32, 2), (128, 2)):
            launch(x, 256, BLOCK=block, num_warps=warps)
            assert (driver.last.grid[0], driver.last.block[0]) == (256 // block, 32 * warps)
    assert (counted.jit_compiles, counted.jit_launches, counted.direct_launches) == (3, 9, 0)


def test_heuristics_run_before_every_launch(driver):
    kernel = triton.heuristics({"BLOCK": lambda values: triton.next_power_of_2(values["n"]) // 2})(
        kernels.bump
    )
    launch = Plain(kernel).launcher.dispatcher.bind(lambda values: (values["BLOCK"],))
    for n in (64, 128, 64, 128, 128):
        launch(torch.zeros(n), n)
        assert driver.last.grid[0] == n // 2


def test_warmup_compiles_and_launches_nothing(driver, counted):
    launches = driver.last.count
    compiled = Plain(kernels.bump).launcher.dispatcher(torch.zeros(16), 16, warmup=True)
    assert (compiled.name, counted.jit_compiles, driver.last.count) == ("bump", 1, launches)
