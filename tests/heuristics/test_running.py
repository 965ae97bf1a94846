"""Generated kernels run under each generator, in both spellings."""

import json

import pytest
import torch
from torch._inductor.runtime import hints as inductor

import cachetune
from cachetune.heuristics import (
    grid,
    persistent_reduction,
    pointwise,
    reduction,
    template,
    triton_config,
    triton_config_reduction,
)
from tests.heuristics import kernels


@pytest.mark.parametrize("shape", [(300,), (1,), (20, 9), (1, 40), (5, 3, 9)])
def test_pointwise(device, shape):
    source = torch.randn(shape, device=device)
    target = torch.empty(shape[::-1], device=device)
    pointwise(list(shape))(kernels.POINTWISE[len(shape)]).run(source, target, *shape, grid=grid(*shape))
    expected = 2 * source if len(shape) == 1 else source.permute(*reversed(range(len(shape))))
    assert torch.equal(target, expected)


@pytest.mark.parametrize(
    ("generator", "kernel", "shape"),
    [
        (reduction, kernels.row_sum, (5, 70)),
        (reduction, kernels.row_sum_r0, (5, 70)),
        (reduction, kernels.tiled_sum, (3, 2, 20)),
        (persistent_reduction, kernels.row_sum, (9, 50)),
        (persistent_reduction, kernels.row_sum_of_64, (9, 50)),
        (persistent_reduction, kernels.tiled_sum, (3, 2, 20)),
    ],
)
@pytest.mark.parametrize("max_autotune", [False, True])
def test_reductions(device, generator, kernel, shape, max_autotune):
    source, target = torch.randn(shape, device=device), torch.empty(shape[:-1], device=device)
    with cachetune.configure(max_autotune=max_autotune):
        generator(shape)(kernel)[grid(*shape[:-1])](source, target, *shape)
    torch.testing.assert_close(target, source.sum(-1))


def test_template(device):
    source, target = torch.randn(3, 50, device=device), torch.empty(3, device=device)
    template(1, 2, None)(kernels.one_row_of_64).run(source, target, 3, 50, grid=(3,))
    torch.testing.assert_close(target, source.sum(-1))


def test_the_winner_is_written_beside_the_source(device, tmp_path):
    tuner = reduction([4, 512], filename=str(tmp_path / "generated.py"))(kernels.row_sum)
    tuner.run(torch.ones(4, 300, device=device), torch.empty(4, device=device), 4, 300, grid=grid(4))
    saved = json.loads((tmp_path / "generated.best_config").read_text())
    assert tuner.best_config.kwargs.items() <= saved.items()


def test_other_hints_get_their_own_winner(device):
    source, target = torch.ones(8, 16, device=device), torch.empty(8, device=device)
    searches = []
    for rows in (8, 16, 8):
        before = cachetune.stats().searches
        persistent_reduction([rows, 16])(kernels.row_sum).run(source, target, 8, 16, grid=grid(8))
        searches.append(cachetune.stats().searches - before)
    assert searches == [1, 1, 0]


def test_inductors_spelling(device):
    major, minor = torch.cuda.get_device_capability() if device == "cuda" else (9, 0)
    types = ["*fp32", "*fp32", "i32", "i32", "constexpr", "constexpr"]
    decorator = reduction(
        size_hints={"x": 8, "r0_": 512},
        reduction_hint=inductor.ReductionHint.INNER,
        filename=None,
        triton_meta={
            "signature": dict(zip(kernels.row_sum_r0.arg_names, types, strict=True)),
            "device": inductor.DeviceProperties("cuda", 0, 132, 10 * major + minor),
            "constants": {},
            "configs": [{(0,): [["tt.divisibility", 16]]}],
        },
        inductor_meta={"grid_type": "Grid1D", "mutated_arg_names": []},
    )
    tuner = decorator(kernels.row_sum_r0)
    source, target = torch.randn(5, 300, device=device), torch.empty(5, device=device)
    tuner.run(source, target, 5, 300, grid=grid(5))
    torch.testing.assert_close(target, source.sum(-1), rtol=1e-4, atol=1e-4)
    assert tuner.best_config.kwargs == {"XBLOCK": 1, "R0_BLOCK": 512}


def test_named_axes_go_by_name_and_not_by_order():
    assert triton_config({"y": 4, "x": 4096}, 32, 32).kwargs == {"XBLOCK": 256, "YBLOCK": 4}
    blocks = triton_config_reduction({"x": 64, "r0_": 64, "r1_": 16}, 2, 64).kwargs
    assert blocks == {"XBLOCK": 2, "R0_BLOCK": 4, "R1_BLOCK": 16}


def test_named_axes_keep_to_the_blocks_for_which_inductor_drops_masks():
    assert triton_config([2, 8192], 64, 64).kwargs["YBLOCK"] == 2048
    assert triton_config({"x": 2, "y": 8192}, 64, 64).kwargs["YBLOCK"] == 1024


def test_mixed_order_reductions_keep_within_their_run_of_rows(device):
    tuner = persistent_reduction({"x": 64, "r0_": 8}, inductor_meta={"RSPLIT_SIZE": 16})(kernels.runs_of_rows)
    assert [config.kwargs["XBLOCK"] for config in tuner.configs] == [1, 8, 16]
    source, target = torch.randn(64, 8, device=device), torch.empty(64, device=device)
    tuner.run(source, target, grid=(4,))
    torch.testing.assert_close(target, source.sum(1))


def test_min_elem_per_thread_lowers_the_warps():
    assert kernels.listed(pointwise([2**20], min_elem_per_thread=16), kernels.double) == [(1024, 2, 1)]


@pytest.mark.gpu
def test_kernels_from_torch_compile(tmp_path):
    from benchmarks import inductor_kernels
    from benchmarks.inductor_capture import capture

    for case in inductor_kernels.select(capture("transformer"), 4, sample=0):
        kernel = case.kernel
        inductor_kernels.decorate(case, tmp_path)
        ours, theirs = kernel.random_arguments("cuda"), kernel.random_arguments("cuda")
        case.with_grid(case.tuner.run)(*ours)
        inductor_kernels.inductor_peer.launcher(kernel, case.tuner.best_config)(*theirs)
        assert inductor_kernels.worst_deviation(ours, theirs) <= inductor_kernels.TOLERANCE


@pytest.mark.parametrize("kernel", [kernels.row_sum, kernels.row_sum_r0])
@pytest.mark.parametrize("where", ["device", "driver"])
def test_a_row_longer_than_a_persistent_block_is_refused_on_warm_calls_too(request, kernel, where):
    found = request.getfixturevalue(where)
    source, target = (torch.ones(8, n, device=found if where == "device" else "cpu") for n in (144, 1))
    tuner = persistent_reduction([8, 100])(kernel)
    for _ in range(3):
        tuner.run(source, target, 8, 128, grid=grid(8))
    with pytest.raises(ValueError, match=r"numel=144, but .* block of 128"):
        tuner.run(source, target, 8, 144, grid=grid(8))
