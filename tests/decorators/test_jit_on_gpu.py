"""Plain kernels on a real GPU."""

import pytest
import torch
import triton

import cachetune
from tests import kernels
from tests.decorators.test_jit import installed, jit, on_stock, raised  # noqa: F401
from tests.gluon_kernels import gluon_bump
from tests.kernels import covering

pytestmark = pytest.mark.gpu


def summed(kernel, x, y):
    out = torch.empty_like(x)
    kernel[covering(x.numel())](x, y, out, x.numel(), BLOCK=128)
    return out


@pytest.fixture
def add(jit):  # noqa: F811
    return jit(kernels.add.fn)


def test_results_and_the_returned_kernel_are_tritons(add, counted):
    x, y = torch.randn(2, 1024, device="cuda")
    for _ in range(3):
        assert torch.equal(summed(add, x, y), x + y)
    assert (counted.jit_launches, counted.jit_compiles, counted.compiles) == (3, 1, 0)

    def by_hand(kernel):
        out = torch.zeros_like(x)
        compiled = kernel.warmup(torch.float32, torch.float32, torch.float32, 1024, BLOCK=128, grid=(1,))
        compiled._init_handles()
        compiled[(8, 1, 1)](x, y, out, 1024, 128)
        assert torch.equal(out, x + y)
        return compiled.name, compiled.n_regs, compiled.n_spills, compiled.metadata.shared

    assert by_hand(add) == on_stock(lambda decorate: by_hand(decorate(kernels.add.fn)))


def test_a_cold_kernel_is_captured(add, counted):
    x, y = torch.randn(2, 1024, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = summed(add, summed(add, summed(add, x, y), y), y)
    x.add_(1)
    graph.replay()
    assert torch.equal(out, x + y + y + y) and counted.jit_compiles == 1


def test_too_big_a_kernel_raises_tritons_error(jit):  # noqa: F811
    def outcome(decorate):
        kernel, x = decorate(kernels.matmul.fn), torch.zeros(512, 512, device="cuda")
        args, options = (x, x, x, 512, 512, 512), {"BLOCK": 64, "BK": 128, "num_stages": 8}
        compiled = kernel.warmup(*args, grid=(1,), **options)
        errors = [raised(compiled._init_handles), raised(lambda: kernel[(1,)](*args, **options))]
        return [(type(error), str(error)) for error in errors]

    assert outcome(jit) == on_stock(outcome)


def test_preload_spares_the_launch_its_compile(jit, counted, monkeypatch):  # noqa: F811
    texts, x = [], torch.ones(1024, device="cuda")

    def refuse(*, compile, **told):
        texts.append(compile["specialization_data"])
        return True

    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", refuse)
        summed(jit(kernels.add.fn), x, x)
    kernel = jit(kernels.add.fn)
    assert kernel.preload(texts[0]).name == "add" and counted.jit_compiles == 1
    assert torch.equal(summed(kernel, x, x), 2 * x) and counted.jit_compiles == 1


def test_gluon(installed, counted):  # noqa: F811
    x = torch.zeros(128, device="cuda")
    for _ in range(3):
        gluon_bump[(2,)](x, BLOCK=64, num_warps=2)
    assert x.tolist() == [3] * 128 and counted.jit_launches == 3


def test_tritons_tuner_times_it(counted):
    x, y, out = torch.randn(3, 1024, device="cuda")
    triton.autotune(kernels.blocks(64, 128), [])(cachetune.jit(kernels.add.fn))[covering(1024)](
        x, y, out, 1024
    )
    assert torch.equal(out, x + y) and (counted.searches, counted.jit_compiles) == (0, 2)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_it_runs_in_a_full_graph(add, backend, counted):
    x, y = torch.randn(2, 1024, device="cuda")
    summed(add, x, y)  # Dynamo then meets a function that cachetune has launched
    counted.reset()
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(lambda a, b: summed(add, a, b) * 2, fullgraph=True, backend=backend)
        torch.testing.assert_close(compiled(x, y), (x + y) * 2)
    assert counted.jit_launches == (backend == "eager")


def test_it_runs_in_a_triton_op(add, counted):
    @torch.library.triton_op(f"cachetune_tests::plain_{type(add).__name__}", mutates_args=())
    def operator(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return summed(torch.library.wrap_triton(add), x, y)

    x, y = torch.randn(2, 2048, device="cuda")
    torch.testing.assert_close(operator(x, y), x + y)
    assert counted.jit_launches == 1
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        torch.testing.assert_close(torch.compile(operator, fullgraph=True)(x, y), x + y)
