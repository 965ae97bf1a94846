"""What `_torch/inductor.py` assumes of the installed torch, with and without a GPU."""

import importlib.metadata
import inspect

import pytest
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime import triton_heuristics

import cachetune
from cachetune._torch import inductor
from cachetune.decorators.inductor import backend, generated
from cachetune.heuristics import grids
from tests import kernels
from tests.kernels import blocks, covering

tuned_add = cachetune.autotune(blocks(16, 64), ["n"])(kernels.add)


@pytest.fixture
def offered(left_to_inductor, monkeypatch):
    """`offered(function, *inputs)` gives the kernels that the hook is shown, and takes none of them."""
    seen = []
    monkeypatch.setattr(generated, "take", lambda kernel: seen.append((kernel, kernel.configs())))
    monkeypatch.setattr(backend.users, "take", lambda kernel: seen.append((kernel, kernel.configs())))

    def compile_and_run(function, *inputs, **keywords):
        torch.compile(function, backend="cachetune", **keywords)(*inputs)
        return seen

    return compile_and_run


def test_this_torch_is_known_and_finds_the_entry_point():
    assert inductor.is_known()
    [entry] = importlib.metadata.entry_points(group="torch_dynamo_backends", name="cachetune")
    assert entry.load() is backend.compile_graph
    assert "cachetune" in torch.compiler.list_backends()


@pytest.mark.parametrize(
    ("function", "shape", "decorator"),
    [
        (lambda x: x + 1, (5, 70), "pointwise"),
        (lambda x: x.sum(1), (5, 30), "persistent_reduction"),
        (lambda x: x.amax(1), (5, 3000), "reduction"),
    ],
)
def test_a_generated_kernel_shows_all_that_is_read_of_it(offered, device, function, shape, decorator):
    [(kernel, configs)] = offered(function, torch.randn(shape, device=device))
    assert kernel.decorator == decorator
    assert kernel.size_hints["x"] in (8, 512)
    assert kernel.device.type == device
    assert kernel.triton_meta["signature"]["in_ptr0"] == "*fp32"
    assert kernel.inductor_meta["grid_type"] == "Grid1D"
    assert configs and all({"XBLOCK", "num_warps", "num_stages"} <= config.keys() for config in configs)
    rewritten = kernel.with_decorator("@ours\n")
    assert f"@ours\n@triton.jit\ndef {kernel.name}(" in rewritten
    assert "set_driver" in kernel.source and "set_driver" not in rewritten
    assert ("min_elem_per_thread=" in kernel.source) == (decorator == "pointwise")
    read = {"grid_type", "no_x_dim", "assert_indirect_indexing", "batch_invariant", *generated.DETERMINISM}
    assert kernel.inductor_meta.keys() <= {*read, *generated._IRRELEVANT}


def test_a_users_kernel_shows_its_grids_and_its_tuner_is_found(offered, device):
    def summed(x):
        out = torch.empty_like(x)
        tuned_add[covering(x.numel())](x, x, out, x.numel())
        return out

    seen = offered(summed, torch.randn(100, device=device), dynamic=True)
    [kernel] = [kernel for kernel, _ in seen if kernel.decorator == "user_autotune"]
    sizes = {config["BLOCK"]: grid(200) for config, grid in kernel.precomputed_grids()}
    assert sizes == {16: (13, 1, 1), 64: (4, 1, 1)}
    assert any(each is tuned_add for each in inductor.traced_kernels())
    assert kernel.is_copy_of(kernels.add)
    assert not kernel.is_copy_of(kernels.total)


@pytest.mark.parametrize("kind", grids.BY_TYPE)
@pytest.mark.parametrize("ynumel", [0, 1, 1000, 65535 * 4, 65535 * 4 + 1, 10**6])
def test_our_grids_are_inductors(kind, ynumel):
    config = {"XBLOCK": 8, "YBLOCK": 4, "ZBLOCK": 2, "RSPLIT_SIZE": 32}
    sizes = {"xnumel": 100, "ynumel": ynumel, "znumel": 7}
    ours = (*grids.BY_TYPE[kind](config | sizes), 1, 1)[:3]
    try:
        theirs = triton_heuristics.GridExpr.from_meta({"grid_type": kind}, config).eval_slow(sizes)
    except ZeroDivisionError:
        theirs = (0,)
    assert ours == theirs or (0 in ours and 0 in theirs)


def test_our_blocks_are_within_those_for_which_masks_are_dropped():
    from torch._inductor.runtime.hints import TRITON_MAX_BLOCK

    from cachetune.heuristics.hints import _UNMASKED_BLOCKS

    for name, block in TRITON_MAX_BLOCK.items():
        assert block % _UNMASKED_BLOCKS[name[0].lower()] == 0


def test_libdevice_is_chosen_as_inductor_chooses_it(offered, device, monkeypatch):
    from torch._inductor import async_compile

    calls, name = [], "_set_triton_libdevice_path"
    assert hasattr(async_compile, name) == ("libdevice" in inspect.getsource(async_compile))
    monkeypatch.setattr(async_compile, name, lambda: calls.append(name), raising=False)
    monkeypatch.setattr(generated, "take", lambda kernel: calls.append("take"))
    offered(lambda x: x - 5, torch.randn(9, device=device))
    assert calls[:2] == [name, "take"]


def test_the_mark_is_in_the_keys_of_inductors_caches(offered, left_to_inductor, device):
    def function(x):
        return x * 3

    x = torch.randn(50, device=device)
    torch.compile(function)(x)
    assert len(offered(function, x)) == 1
    torch.compiler.reset()
    torch._inductor.utils.clear_caches()
    torch._dynamo.utils.counters.clear()
    assert len(offered(function, x)) == 2
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1
    torch.compile(function)(x)
    assert len(offered(lambda x: x, x)) == 2
    assert AsyncCompile.triton.__wrapped__.__qualname__ == "AsyncCompile.triton"
