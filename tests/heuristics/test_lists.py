"""The classic lists, number for number, and the errors for bad hints."""

import numpy as np
import pytest

import cachetune
from cachetune.heuristics import (
    ReductionHint,
    TileHint,
    grid,
    persistent_reduction,
    pointwise,
    reduction,
    template,
    triton_config,
    triton_config_reduction,
    triton_config_tiled_reduction,
)
from tests.heuristics import kernels
from tests.heuristics.kernels import POINTWISE, listed, numbers

INNER, OUTER, TINY, DEFAULT = ReductionHint
REDUCTIONS_512 = [(1, 512, 4, 1), (128, 8, 8, 2), (1, 512, 4, 2), (64, 64, 8, 2), (8, 512, 8, 2)]


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (triton_config, ([1000], 256), (256, 1, 1)),
        (triton_config, ([np.int64(100)], 1024), (128, 1, 1)),
        (triton_config, ([4096], 300), (512, 2, 1)),
        (triton_config, ([4, 4096], 32, 32, None, 3), (4, 256, 4, 3)),
        (triton_config, ([64, 4], 64, 64), (64, 4, 1, 1)),
        (triton_config, ([1024, 2**20], 1024, 1), (1024, 32, 8, 1)),
        (triton_config, ([2, 2, 2**18], 2, 2, 1), (2, 2, 8, 1, 1)),
        (triton_config, ([2**33], 1), (8, 1, 1)),
        (triton_config_reduction, ([4096, 16], 1, 2048), (128, 16, 8, 2)),
        (triton_config_reduction, ([64, 16], 1, 2048), (16, 16, 2, 2)),
        (triton_config_tiled_reduction, ([2, 1024, 16], 32, 4, 4), (2, 16, 16, 2, 2)),
    ],
)
def test_shaping(function, arguments, expected):
    assert numbers(function(*arguments)) == expected


@pytest.mark.parametrize(
    ("hints", "expected"),
    [
        ([65536], [(512, 2, 1)]),
        ([64], [(64, 1, 1)]),
        ([1], [(1, 1, 1)]),
        ([10**7], [(1024, 4, 1)]),
        ([2048, 8], [(128, 8, 4, 1), (512, 8, 8, 1), (256, 1, 1, 1), (32, 8, 1, 1)]),
        (
            [1024, 1024, 1024],
            [
                *[(16, 16, 16, 8, 1), (64, 8, 8, 8, 1), (8, 64, 8, 8, 1), (8, 8, 64, 8, 1)],
                *[(1024, 1, 1, 4, 1), (1, 1024, 1, 4, 1), (1, 1, 1024, 4, 1)],
            ],
        ),
    ],
)
def test_pointwise(hints, expected):
    assert listed(pointwise(hints, None), POINTWISE[len(hints)]) == expected


def test_square_hint_keeps_the_first_of_two_axes_only():
    assert listed(pointwise([512, 512], None, TileHint.SQUARE), kernels.transpose) == [(32, 32, 4, 1)]
    assert len(listed(pointwise([512] * 3, None, TileHint.SQUARE), kernels.reverse_axes)) == 7


@pytest.mark.parametrize(
    ("hints", "hint", "expected"),
    [
        *[([512, 512], hint, REDUCTIONS_512) for hint in (DEFAULT, False, None)],
        ([32, 16384], OUTER, [(32, 32, 8, 2)]),
        ([512, 16384], INNER, [(1, 2048, 8, 1)]),
        ([512, 128], INNER, [(16, 128, 8, 1)]),
        ([512, 64], TINY, [(8, 64, 4, 2)]),
    ],
)
def test_reduction(hints, hint, expected):
    assert listed(reduction(hints, hint), kernels.row_sum) == expected


@pytest.mark.parametrize(
    ("hints", "hint", "expected"),
    [
        ([1024, 128], DEFAULT, [(1, 128, 2, 2), (8, 128, 8, 2), (32, 128, 8, 2)]),
        ([8, 128], INNER, [(1, 128, 2, 2), (8, 128, 8, 2)]),
        ([1024, 200], INNER, [(1, 256, 2, 2)]),
        ([1024, 128], OUTER, [(32, 128, 8, 2)]),
        ([1024, 128], TINY, [(4, 128, 4, 2)]),
        *[([1024, 8192], hint, [(1, 8192, 8, 2)]) for hint in ReductionHint],
    ],
)
def test_persistent_reduction(hints, hint, expected):
    assert listed(persistent_reduction(hints, hint), kernels.row_sum) == expected


def test_persistent_kernels_may_fix_their_blocks():
    assert listed(persistent_reduction([16, 64]), kernels.row_sum_of_64) == [(1, 2, 2), (8, 4, 2)]
    assert listed(persistent_reduction([1024, 64]), kernels.one_row_of_64) == [(2, 2)]


def test_template():
    assert listed(template(3, 8, None), kernels.one_row_of_64) == [(8, 3)]


def test_without_autotune_pointwise_there_is_one_config():
    with cachetune.configure(autotune_pointwise=False):
        assert listed(pointwise([512, 512]), kernels.transpose) == [(32, 32, 4, 1)]
        assert listed(pointwise([512] * 3), kernels.reverse_axes) == [(16, 16, 16, 8, 1)]
        assert listed(reduction([512, 512]), kernels.row_sum) == [(32, 128, 8, 2)]
        assert listed(reduction([512, 512], INNER), kernels.row_sum) == [(1, 512, 4, 1)]
        assert len(listed(reduction([512] * 3), kernels.tiled_sum)) == 1


def test_max_autotune_starts_with_the_whole_classic_list():
    classic = listed(pointwise([512, 512]), kernels.transpose)
    with cachetune.configure(max_autotune=True):
        assert listed(reduction([512, 512], INNER), kernels.row_sum)[:5] == REDUCTIONS_512
        with cachetune.configure(autotune_pointwise=False):
            assert listed(pointwise([512, 512], None, TileHint.SQUARE), kernels.transpose)[:6] == classic


def test_grid():
    assert grid(1000)({"XBLOCK": 256}) == (4, 1, 1)
    assert grid(0, 1, 9)({"XBLOCK": 8, "YBLOCK": 1, "ZBLOCK": 4}) == (0, 1, 3)
    with pytest.raises(ValueError, match=r"axis y .* YBLOCK=1, not 2"):
        grid(8, 1)({"XBLOCK": 8, "YBLOCK": 2})
    with pytest.raises(ValueError, match="no ZBLOCK"):
        grid(8, None, 8)({"XBLOCK": 8})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pointwise([]), ValueError, "size_hints is empty"),
        (lambda: reduction({}), ValueError, "size_hints is empty"),
        (lambda: pointwise([8, 0]), ValueError, "axis y in size_hints must be positive"),
        (lambda: persistent_reduction([8, -4]), ValueError, "axis r in size_hints must be positive"),
        (lambda: pointwise([8.5]), TypeError, "size_hints must be a whole number"),
        (lambda: pointwise([True]), TypeError, "size_hints must be a whole number"),
        (lambda: pointwise(8), TypeError, "size_hints must be a list or a dict"),
        (lambda: pointwise("8"), TypeError, "size_hints must be a list or a dict"),
        (lambda: pointwise([2, 2, 2, 2]), ValueError, r"\[x, y, z\]"),
        (lambda: reduction([8]), ValueError, r"\[x, r\]"),
        (lambda: pointwise({"x": 8, "r0_": 8}), ValueError, "must name the axes"),
        (lambda: pointwise({"x": 8, "z": 8}), ValueError, "must name the axes"),
        (lambda: reduction({"r0_": 8}), ValueError, "must name the axes"),
        (lambda: reduction({"x": 8, "y": 8}), ValueError, "must name the axes"),
        (lambda: persistent_reduction([1, 2**20 + 1]), ValueError, "too long for one block"),
        (lambda: reduction([8, 8], {"signature": {}}), TypeError, "reduction_hint must be a ReductionHint"),
        (lambda: pointwise([8], None, INNER), TypeError, "tile_hint must be a TileHint"),
        (lambda: pointwise([8], TileHint.SQUARE), TypeError, "meta must be a dict"),
        (lambda: pointwise([8], {}, triton_meta={}), TypeError, "only one"),
        (lambda: pointwise([8], inductor_meta={"min_xblock": 8}), ValueError, "min_xblock"),
        (lambda: template(2, 3), ValueError, "num_warps must be a power of two"),
        (lambda: triton_config([8], 0), ValueError, "block x must be positive"),
        (lambda: triton_config([8], 8, 8), ValueError, "axis y"),
        (lambda: triton_config([8, 8, 8], 8, z=8), ValueError, "needs a block y"),
        (lambda: grid(-1), ValueError, "xnumel"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
