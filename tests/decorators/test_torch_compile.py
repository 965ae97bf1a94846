import pytest
import torch

import cachetune
from tests import kernels
from tests.kernels import blocks, covering

pytestmark = pytest.mark.gpu

tuned_add = cachetune.autotune(blocks(128, 512), ["n"])(kernels.add)


def summed(x, y, wrap=lambda kernel: kernel):
    out = torch.empty_like(x)
    wrap(tuned_add)[covering(x.numel())](x, y, out, x.numel())
    return out


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_tuned_kernel_runs_in_a_full_graph(backend, counted):
    x, y = torch.randn(2, 1024, device="cuda")
    with torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(lambda a, b: summed(a, b) * 2, fullgraph=True, backend=backend)
        torch.testing.assert_close(compiled(x, y), (x + y) * 2)
    assert counted.searches == (backend == "eager")


def test_a_tuned_kernel_runs_in_a_triton_op(counted):
    @torch.library.triton_op("cachetune_tests::summed", mutates_args=())
    def operator(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return summed(x, y, torch.library.wrap_triton)

    x, y = torch.randn(2, 2048, device="cuda")
    torch.testing.assert_close(operator(x, y), x + y)
    assert counted.searches == 1
    with torch._inductor.config.patch(compile_threads=1):
        torch.testing.assert_close(torch.compile(operator, fullgraph=True)(x, y), x + y)


def test_a_custom_op_keeps_any_kernel_with_cachetune(counted):
    cached_add = cachetune.cached_autotune(blocks(128, 512))(kernels.add)

    @torch.library.custom_op("cachetune_tests::opaque", mutates_args=())
    def operator(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return summed(x, y, lambda _: cached_add)

    operator.register_fake(lambda x, y: torch.empty_like(x))
    x, y = torch.randn(2, 512, device="cuda")
    with torch._inductor.config.patch(compile_threads=1):
        torch.testing.assert_close(torch.compile(operator, fullgraph=True)(x, y), x + y)
    assert counted.searches == 1
