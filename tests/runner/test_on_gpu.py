"""The same promises on a real GPU. Whatever can take a context down runs in a process of its own."""

import ctypes
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from tests.runner.kernels import blocks, check_double, check_increment, double, erring, grid, tuned
from tests.watching import failures, stored, together

pytestmark = pytest.mark.gpu

TREACHEROUS = """
    import sys, torch
    from tests.runner.kernels import faults, grid, treacherous, tuned

    x, zero = torch.zeros(4097, device="cuda")[1:], torch.zeros(1, dtype=torch.int32, device="cuda")
    tuned(treacherous, faults(*sys.argv[1:]))[grid](x, zero, 4096)
    assert x.eq(1).all().item()
"""


@pytest.mark.parametrize("verify", [True, lambda values: values["x"] * 2], ids=["consensus", "reference"])
def test_a_config_that_writes_nan_is_rejected(warned, verify):
    check_double(tuned(double, erring(0.0, 0.0, math.nan), verify=verify), 2**20, "cuda")
    assert [(block, failure.kind) for block, failure in failures().items()] == [(128, "mismatch")]
    assert any("rejected" in message and "BLOCK=128" in message for message in warned())


@pytest.mark.parametrize("keys", [1, 8])
def test_threads_get_their_own_results_from_one_search_per_key(counted, keys):
    tuner = tuned()
    together(8, lambda number: check_increment(tuner, 1000 + 16 * (number % keys), "cuda", 5000 * number))
    assert counted.searches == len(stored()) == keys


def test_an_illegal_access_is_named_and_the_next_start_skips_it(script):
    first = script(TREACHEROUS, "none", "crash", "none", check=False)
    assert first.returncode != 0
    assert "FAULT='crash'" in first.stderr and "took the GPU down" in first.stderr, first.stderr
    assert "skipping the config" in script(TREACHEROUS, "none", "crash", "none").stderr
    assert failures()[64].kind == "crash"


def test_isolated_trials_survive_an_illegal_access_and_a_hang(script):
    done = script(
        TREACHEROUS, "crash", "hang", "none", "none", CACHETUNE_ISOLATE="1", CACHETUNE_TRIAL_TIMEOUT="3"
    )
    assert "without isolation" not in done.stderr, done.stderr
    assert {block: failure.kind for block, failure in failures().items()} == {32: "crash", 64: "hang"}
    assert all("isolated" in failure.reason for failure in failures().values())
    assert [trial.ms > 0 for trial in stored()[0].trials if not trial.failure] == [True, True]


@triton.jit
def increment_tile(tiles):
    at = [tl.program_id(0) * 32, 0]
    tiles.store(at, tiles.load(at) + 1)


def test_isolated_trials_take_descriptors(counted, warned):
    cachetune.configure(isolate=True)
    x, configs = torch.zeros(256, 32, device="cuda"), [triton.Config({}, num_warps=w) for w in (2, 4)]
    cachetune.autotune(configs, key=[])(increment_tile)[(8,)](TensorDescriptor.from_tensor(x, [32, 32]))
    assert x.eq(1).all() and counted.configs_timed == 2 and not warned()


@triton.jit
def centre(x, out, BLOCK: tl.constexpr):
    row = tl.load(x + tl.arange(0, BLOCK))
    tl.store(out + tl.arange(0, BLOCK), row - tl.max(row))


SPILLING = [triton.Config({"BLOCK": 16384}, num_warps=16), triton.Config({"BLOCK": 16384}, 1, maxnreg=32)]


def test_the_stack_is_given_back_after_a_spilling_candidate():
    def stack():
        size = ctypes.c_size_t()
        assert cuda.cuCtxGetLimit(ctypes.byref(size), 0) == 0
        return size.value

    x, cuda, seen = torch.randn(16384, device="cuda"), ctypes.CDLL("libcuda.so.1"), []
    assert cuda.cuCtxSetLimit(0, ctypes.c_size_t(1024)) == 0
    tuner = cachetune.autotune(SPILLING, key=[], post_hook=lambda values, exception: seen.append(stack()))(
        centre
    )
    tuner[(1,)](x, out := torch.empty_like(x))
    assert torch.equal(out, x - x.max()) and tuner.best_config is SPILLING[0]
    assert max(seen) > 1024 == stack()


def fill_the_gpu(leaving):
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - leaving, dtype=torch.uint8, device="cuda")


@pytest.mark.alone
def test_nearly_full_gpu_degrades_and_keeps_the_inputs(counted, warned):
    """It takes all of the GPU's memory, so run it alone."""
    flush = 2 * torch.cuda.get_device_properties(0).L2_cache_size
    tuner, x = tuned(configs=blocks(1024, 2048)), torch.zeros(2**26, device="cuda")
    check_increment(tuner, 4096, "cuda")  # torch loads its own kernels while there is room
    try:
        ballast = [fill_the_gpu(leaving=flush + x.nbytes // 2)]
        tuner[grid](x, len(x))
        assert counted.searches == len(stored()) == 2, "the backup goes to the host"
        assert x.cpu().eq(1).all()
        ballast.append(fill_the_gpu(leaving=flush // 2))
        tuner[grid](x, len(x) // 2)
        assert counted.stand_ins == 1 and len(stored()) == 2
        assert any("no memory" in message for message in warned())
    finally:
        ballast = []
        torch.cuda.empty_cache()
    tuner[grid](x, len(x) // 2)
    assert counted.searches == 3
    assert [half.eq(value).all() for half, value in zip(x.cpu().chunk(2), (3, 1), strict=True)] == [
        True,
        True,
    ]
