"""What only a real GPU can show about launches."""

import threading

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from tests import kernels
from tests.kernels import blocks, covering

pytestmark = pytest.mark.gpu


def bumper():
    return cachetune.autotune(blocks(64, 128, 256), ["n"])(kernels.bump)


def test_warm_launches_go_straight_to_the_driver(counted):
    kernel, x = bumper(), torch.zeros(1000, device="cuda")
    for _ in range(4):
        compiled = kernel[covering(1000)](x, 1000)
    assert x.tolist() == [4] * 1000
    assert counted.direct_launches >= 2 and counted.compiles == 3
    assert compiled.n_regs > 0 and ".entry bump" in compiled.asm["ptx"]
    compiled[(1, 1, 1)](x, 1000, 1, kernel.best_config.kwargs["BLOCK"])
    assert x[0] == 5


def test_misaligned_and_retyped_tensors_get_their_own_binaries():
    kernel = cachetune.cached_autotune(blocks(1024))(kernels.add)
    for dtype in (torch.float32, torch.bfloat16, torch.int8):
        for offset in (0, 1, 0, 3):
            x, y, out = (
                torch.randint(50, (1100,), device="cuda").to(dtype)[offset:][:1024] for _ in range(3)
            )
            kernel.run(x, y, out, 1024, grid=(1,))
            assert torch.equal(out, x + y)


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_launches_are_ordered_on_the_chosen_stream(how):
    kernel, side = cachetune.cached_autotune(blocks(64, 128))(kernels.bump), torch.cuda.Stream()
    x = torch.zeros(64, device="cuda")
    for value in (10, 20, 30):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            if how == "current":
                kernel.run(x, 64, grid=(1,))
        if how != "current":
            kernel.run(x, 64, grid=(1,), stream=side if how == "object" else side.cuda_stream)
        torch.cuda.synchronize()
        assert x.tolist() == [value + 1] * 64


def test_a_new_thread_has_no_context_yet():
    kernel, x = bumper(), torch.zeros(64, device="cuda")
    for _ in range(3):
        thread = threading.Thread(target=kernel[(1,)], args=(x, 64))
        thread.start()
        thread.join()
    assert x.tolist() == [3] * 64


def test_a_cpu_tensor_is_an_error_unless_it_is_pinned():
    kernel, x = cachetune.cached_autotune(blocks(64, 128))(kernels.add), torch.ones(64, device="cuda")
    pinned = torch.ones(64).pin_memory()
    for _ in range(2):
        kernel.run(x, pinned, pinned, 64, grid=(1,))
    torch.cuda.synchronize()
    assert pinned.tolist() == [3] * 64
    with pytest.raises(ValueError, match="'y' is on cpu"):
        kernel.run(x, torch.ones(64), pinned, 64, grid=(1,))


def test_launch_hooks_hear_every_launch():
    kernel, x, heard = bumper(), torch.zeros(64, device="cuda"), []

    def hook(metadata):
        heard.append(metadata.get()["name"])

    for _ in range(2):
        kernel[(1,)](x, 64)
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        for _ in range(2):
            kernel[(1,)](x, 64)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    kernel[(1,)](x, 64)
    assert heard == ["bump", "bump"] and x.tolist() == [5] * 64


def test_launches_work_without_the_extension(script):
    script("""
        import sys
        sys.modules["cachetune.runtime.dispatch._dispatch"] = None
        import torch, cachetune
        from tests import kernels
        kernel = cachetune.autotune(kernels.blocks(64, 128), ["n"])(kernels.bump)
        x = torch.zeros(64, device="cuda")
        for _ in range(3):
            kernel[(1,)](x, 64)
        assert x.tolist() == [3] * 64 and cachetune.stats().direct_launches == 0
    """)


def test_a_warm_launch_can_be_captured():
    kernel, x, graph = bumper(), torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    kernel[(1,)](x, 64)
    with torch.cuda.graph(graph):
        kernel[(1,)](x, 64)
    graph.replay()
    graph.replay()
    assert x.tolist() == [3] * 64


def test_a_cold_key_during_capture_gets_a_stand_in_that_outlives_the_search(counted):
    kernel, x, graph = bumper(), torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel[covering(1000)](x, 1000)
    assert (counted.searches, counted.stand_ins) == (0, 1)
    graph.replay()
    kernel[covering(1000)](x, 1000)
    graph.replay()
    assert x.tolist() == [3] * 1000 and counted.searches == 1


def test_large_shared_memory_is_opted_into_and_too_much_is_skipped():
    configs = [
        triton.Config({"BLOCK": 128, "BK": 64}, num_warps=8, num_stages=stages) for stages in (12, 3, 4)
    ]
    kernel = cachetune.autotune(configs, ["K"])(kernels.matmul)
    a, b = torch.randn(2, 256, 256, device="cuda", dtype=torch.float16)
    c = torch.empty(256, 256, device="cuda")
    assert kernel[(2, 2)](a, b, c, 256, 256, 256).metadata.shared > 48 * 1024
    torch.testing.assert_close(c, a.float() @ b.float(), rtol=1e-2, atol=1e-1)
    assert kernel.configs_timings[configs[0]][0] == float("inf")


@pytest.mark.parametrize(
    "config",
    [
        triton.Config({"BLOCK": 256}, num_ctas=2),
        triton.Config({"BLOCK": 256}, maxnreg=32),
        triton.Config({"BLOCK": 256, "launch_pdl": True}),
        triton.Config({"BLOCK": 256, "launch_cooperative_grid": True}),
    ],
    ids=["clusters", "maxnreg", "pdl", "cooperative"],
)
def test_every_launch_option_works(config):
    kernel = cachetune.autotune([config, triton.Config({**config.kwargs, "BLOCK": 512})], ["n"])(kernels.bump)
    x = torch.zeros(1024, device="cuda")
    kernel[covering(1024)](x, 1024)
    assert max(times[0] for times in kernel.configs_timings.values()) < float("inf")
    alone = cachetune.autotune([config], [])(kernels.bump)
    for _ in range(2):
        alone[covering(1024)](x, 1024)
    assert x.tolist() == [3] * 1024


@triton.jit
def double_through_scratch(x, BLOCK: tl.constexpr):
    tiles = tl.make_tensor_descriptor(x, [64, 32], [32, 1], [BLOCK, 32])
    tiles.store([tl.program_id(0) * BLOCK, 0], tiles.load([tl.program_id(0) * BLOCK, 0]) * 2)


def test_descriptors_made_on_the_device_get_their_scratch():
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    kernel, x = (
        cachetune.autotune(blocks(16, 32), [])(double_through_scratch),
        torch.ones(64, 32, device="cuda"),
    )
    for _ in range(2):
        kernel[covering(64)](x)
    assert x.unique().tolist() == [4]


def test_a_gluon_kernel_is_tuned():
    from tests.gluon_kernels import gluon_bump

    configs = [triton.Config({"BLOCK": 256}, num_warps=warps) for warps in (1, 4)]
    kernel, x = cachetune.autotune(configs, [])(gluon_bump), torch.zeros(512, device="cuda")
    for _ in range(2):
        kernel[(2,)](x)
    assert x.tolist() == [2] * 512 and len(kernel.configs_timings) == 2


def test_a_search_leaves_torchs_allocator_alone():
    kernel, x = bumper(), torch.zeros(2**22, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    kernel[covering(len(x))](x, len(x))
    assert torch.cuda.max_memory_reserved() == before


@pytest.mark.parametrize("timer", [{"rep": 5, "warmup": 1}, {"use_cuda_graph": True, "rep": 5}])
def test_the_deprecated_timers_work(timer):
    with pytest.warns(DeprecationWarning):
        kernel = cachetune.autotune(blocks(64, 128), ["n"], **timer)(kernels.bump)
    x = torch.zeros(64, device="cuda")
    kernel[(1,)](x, 64)
    assert x.tolist() == [1] * 64 and len(kernel.configs_timings) == 2
