"""Tuned kernels, really compiled, down to the bytes that the driver gets."""

import ctypes
import struct

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from benchmarks import leaks
from tests.doubles.driver import CURRENT_STREAM
from tests.runner.kernels import blocks, grid, tuned


@triton.jit(do_not_specialize=["step"])
def mixed(x, pair, absent, step, wide: tl.float64, flag, scale=0.5, MODE: tl.constexpr = 1):
    tl.store(x, tl.load(pair[0]) + pair[1] + step + wide.to(tl.float32) + flag + scale + MODE)


@pytest.fixture
def tuner(driver):
    return cachetune.autotune([triton.Config({}, num_warps=2)], key=[])(mixed)


def test_every_kind_of_argument_reaches_the_driver(driver, tuner, counted):
    x, y = torch.zeros(8), torch.zeros(8)[1:]
    passed = driver.passed(lambda: tuner[(7, 2)](x, (y, 2**40), None, flag=True, wide=0.1, step=1))
    values = (x.data_ptr(), y.data_ptr(), 2**40, 1, 0.1, True, 0.5, 0, 0)
    assert passed == [struct.pack(code, value) for code, value in zip("QQqid?fQQ", values, strict=True)]
    assert (list(driver.last.grid), driver.last.block[0], driver.last.stream) == (
        [7, 2, 1],
        64,
        CURRENT_STREAM,
    )
    assert counted.direct_launches == 1


def test_calls_get_their_own_binaries_exactly_when_triton_would(driver, tuner):
    def binary(x, count=2, step=2, **keywords):
        return [tuner[(1,)](x, (x, count), None, step, 0.0, False, **keywords).hash for _ in range(2)]

    x = torch.zeros(8)
    usual = binary(x)
    assert usual == binary(x, count=3, step=16) == binary(x[4:], MODE=1, scale=2.0)
    others = [
        binary(x[1:]),
        binary(x, count=1),
        binary(x, MODE=True),
        binary(x, MODE=1.0),
        binary(x, step=2**31),
    ]
    assert all(cold == warm for cold, warm in [usual, *others])
    assert len({cold for cold, _ in [usual, *others]}) == 6


def test_a_drivers_error_is_raised_on_a_warm_launch(driver):
    tuner, x, status = (
        tuned(configs=blocks(32)),
        torch.zeros(8),
        driver.variable("launch_status", ctypes.c_int),
    )
    tuner[grid](x, 8)
    status.value = 700
    try:
        with pytest.raises(RuntimeError, match=r"700.*made-up fault"):
            tuner[grid](x, 8)
    finally:
        status.value = 0


@pytest.mark.parametrize("style", leaks.STYLES)
def test_warm_launches_grow_neither_memory_nor_reference_counts(driver, counted, style):
    launches, before = 2000 if style == "hooked" else 50000, driver.last.count
    found = leaks.measure(style, "cpu", launches)
    assert driver.last.count - before >= launches and counted.direct_launches >= launches
    assert found["references"] == 0 and found["python_blocks"] < 100
