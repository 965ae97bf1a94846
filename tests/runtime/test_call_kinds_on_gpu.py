"""Each kind of call, launched from C on a real GPU."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from benchmarks import call_kinds
from cachetune.runtime.dispatch import native

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def installed():
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    cachetune.install()
    yield
    cachetune.uninstall()


def from_c():
    return sum(native.extension.launches())


@pytest.mark.parametrize("kind", call_kinds.CALLS)
def test_a_warm_call_comes_from_c_and_can_be_captured(kind, tmp_path):
    names, graph = call_kinds.data("cuda") | call_kinds.new_kernels([2, 4], tmp_path), torch.cuda.CUDAGraph()

    def check(launch):
        names["out"].zero_()
        launch()
        torch.testing.assert_close(names["out"], names["x"] + names["y"], rtol=1e-4, atol=1e-4)

    for _ in range(4):
        before = from_c()
        check(lambda: eval(call_kinds.CALLS[kind], names))
    assert from_c() == before + (kind != "pre-run hook")
    with torch.cuda.graph(graph):
        eval(call_kinds.CALLS[kind], names)
    check(graph.replay)


@triton.jit
def last_tile(tiles, out, ROWS: tl.constexpr):
    tile = tiles.load([tiles.shape[0] - 1, tiles.shape[1] - ROWS // 2, 0]).reshape(ROWS * 64)
    tl.store(out + tl.arange(0, ROWS * 64), tile)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8])
def test_each_launch_encodes_its_own_descriptor(dtype):
    before, launches = from_c(), 0
    for rows in (8, 16):
        for sizes in ((2, 20, 64), (3, 33, 48), (64, 500, 64), (1, 9, 16)):
            for padding in ("zero", "nan") if dtype.is_floating_point else ("zero",):
                x = torch.randint(100, (sizes[0], sizes[1] + 3, 128), device="cuda").to(dtype)
                x = x[:, : sizes[1], : sizes[2]]
                out = torch.empty(rows, 64, device="cuda", dtype=dtype)
                expected = torch.full_like(out, torch.nan if padding == "nan" else 0)
                expected[: rows // 2, : sizes[2]] = x[-1, -(rows // 2) :]
                last_tile[(1,)](TensorDescriptor.from_tensor(x, [1, rows, 64], padding), out, rows)
                torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
                launches += 1
    assert from_c() - before >= launches - 3


def test_memory_that_the_gpu_cannot_reach_is_refused_on_a_warm_launch(tmp_path):
    names = call_kinds.data("cuda") | call_kinds.new_kernels([4], tmp_path)
    for kind in ("pinned tensor", "device descriptors") * 3:
        eval(call_kinds.CALLS[kind], names)
    with pytest.raises(ValueError, match="'x' is on cpu"):
        eval(call_kinds.CALLS["pinned tensor"], names | {"x_pinned": names["x"].cpu()})
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
    with pytest.raises(ValueError, match="cannot reach"):
        eval(call_kinds.CALLS["device descriptors"], names)
    torch.cuda.synchronize()
