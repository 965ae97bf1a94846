import pytest
import torch
import triton
import triton.language as tl

import cachetune
from tests import kernels
from tests.kernels import blocks


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with cachetune.configure(backend="interpreter"):
        yield


@triton.jit
def row_sum(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(x + index, index < n, 0.0).to(tl.float32)
    tl.store(out, sums.sum() + tl.max(tl.cumsum(sums * 0)))


def test_loops_and_jitted_calls_work_and_compiles_still_do_afterwards(counted):
    before, x, out = dict(globals()), torch.randn(100), torch.zeros(1)
    kernel = cachetune.cached_autotune(blocks(16, 32), {"signature": {0: "*fp32", 1: "*fp32", 2: "i32"}})(
        row_sum
    )
    kernel[(1,)](x, out, 100)
    torch.testing.assert_close(out[0], x.sum())
    assert counted.compiles == 0 and globals() == before
    kernel.precompile(90)
    assert counted.compiles == 2


def test_bfloat16_kernels_are_tuned_and_right():
    x, y, out = torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    configs = blocks(16, num_warps=1) + blocks(16)
    cachetune.cached_autotune(configs)(kernels.add)[(16,)](x, y, out, 256)
    assert torch.equal(out, x + y)
    cachetune.cached_autotune(configs)(kernels.matmul)[(1,)](x, y, out, 16, 16, 16, 16)
    torch.testing.assert_close(out.view(16, 16), x.view(16, 16) @ y.view(16, 16))


def test_its_winners_are_keyed_apart_from_a_gpus(monkeypatch, counted):
    from tests.doubles.simulated import SimulatedGpu

    for _ in range(2):
        cachetune.cached_autotune(blocks(1, 2))(kernels.mark)[(1,)](torch.zeros(1), 5)
        SimulatedGpu().plug_in(monkeypatch.setattr)
    assert counted.searches == 2


def test_the_backend_setting_and_tritons_own_switch(script):
    text = """
        import torch, cachetune
        from tests import kernels
        kernel, x = cachetune.autotune(kernels.blocks(16, 32), [])(kernels.total), torch.zeros(1)
        for _ in range(2):
            kernel[(1,)](torch.ones(16), x, 16)
        print(int(x))
    """
    notice = script(text, CUDA_VISIBLE_DEVICES="")
    assert notice.stdout == script(text, TRITON_INTERPRET="1").stdout == "32\n"
    assert notice.stderr.count("no GPU found") == 1
    assert (
        "torch finds no GPU"
        in script(text, check=False, CUDA_VISIBLE_DEVICES="", CACHETUNE_BACKEND="gpu").stderr
    )


@triton.jit
def scalars(out, n, s, flag):
    tl.store(out, n * n)
    tl.store(out + 1, ((s + 1e-9) - s).to(tl.float64))
    if flag and tl.target_info.is_cuda():
        tl.store(out + 2, 1)


def test_scalars_have_their_declared_types_and_the_target_is_known():
    meta, out = {"signature": {0: "*fp64", 1: "i64", 2: "fp32", 3: "i1"}}, torch.zeros(3).double()
    cachetune.cached_autotune([triton.Config({})], meta)(scalars)[(1,)](out, 100000, 1.0, True)
    assert out.tolist() == [1e10, 0, 1]


def test_libdevice_is_refused_by_name():
    from tests._triton.test_compiles import library_call

    with pytest.raises(cachetune.NoViableConfigError, match="cannot run libdevice"):
        cachetune.autotune([], [])(library_call)[(1,)]((torch.zeros(4), torch.zeros(4)), 3)
