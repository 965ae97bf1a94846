"""The kernels of each release of Inductor compute here what they compute there, or are refused."""

import copy
import json

import pytest
import torch

import cachetune
from cachetune._triton import toolchain
from cachetune.core import devices
from cachetune.heuristics import grid, persistent_reduction, pointwise, reduction, template
from cachetune.runtime.batches import Batch
from tests.heuristics import kernels

HEADER = "import triton\nimport triton.language as tl\n\n@triton.jit\n"

Y_FIRST = """def transposed(in_ptr0, out_ptr0, ynumel, xnumel, YBLOCK: tl.constexpr, XBLOCK: tl.constexpr):
    yindex = {y_program} * YBLOCK + tl.arange(0, YBLOCK)[None, :]
    ymask = {ymask}
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    xmask = xindex < xnumel
    tl.store(out_ptr0 + xindex + xnumel * yindex, tl.load(in_ptr0 + yindex + ynumel * xindex, {mask}), {mask})
"""
OVERFLOWING = "(tl.program_id(1) + tl.program_id(2) * tl.num_programs(1))"

GATHER = """def gather(in_ptr0, in_ptr1, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    xmask = xindex < xnumel
    index = tl.load(in_ptr0 + xindex, xmask)
    tl.device_assert((index < 64) | ~xmask, "index out of bounds")
    value = tl.load(in_ptr1 + index, xmask)
    tl.store(out_ptr0 + xindex, triton.language.extra.cuda.libdevice.floor(value * value + value), xmask)
"""
GATHER_META = {"signature": {"in_ptr0": "*i64", "in_ptr1": "*fp32", "out_ptr0": "*fp32", "xnumel": "i32"}}
DOUBLE_META = {"signature": {"source": "*fp32", "target": "*fp32", "xnumel": "i32"}}


def jitted(text):
    module = cachetune.load_source(HEADER + text)
    return getattr(module, text.removeprefix("def ").partition("(")[0])


def y_first(y_program="tl.program_id(1)", ymask="yindex < ynumel", mask="xmask & ymask"):
    return jitted(Y_FIRST.format(y_program=y_program, ymask=ymask, mask=mask))


def batch_of(tuner, target=90):
    now = cachetune.core.settings.current()
    return Batch(tuner._binder, tuner._example_call(), devices.parse_target(target), now)


def ptx(**metas):
    tuner = pointwise({"x": 512}, **metas)(jitted(GATHER))
    [build] = batch_of(tuner).build({"only": tuner.configs[0]}).values()
    return build.compiled_kernel().asm["ptx"]


def test_the_options_in_meta_change_the_code():
    usual = ptx(triton_meta=GATHER_META | {"enable_fp_fusion": True, "disable_ftz": False})
    assert "fma.rn" in usual and ".ftz" in usual
    assert "fma.rn" not in ptx(triton_meta=GATHER_META | {"enable_fp_fusion": False})
    if toolchain.VERSION >= (3, 6):
        assert ".ftz" not in ptx(triton_meta=GATHER_META | {"disable_ftz": True})


def test_a_triton_that_always_flushes_denormals_is_refused(monkeypatch):
    monkeypatch.setattr("cachetune._triton.VERSION", (3, 5))
    with pytest.raises(ValueError, match=r"disable_ftz needs Triton 3\.6"):
        pointwise({"x": 512}, triton_meta=GATHER_META | {"disable_ftz": True})(jitted(GATHER))


@pytest.mark.parametrize(
    ("metas", "checks"),
    [
        ({"meta": GATHER_META}, False),
        ({"meta": GATHER_META | {"device_type": "cuda"}}, True),
        ({"triton_meta": GATHER_META, "inductor_meta": {}}, True),
        ({"triton_meta": GATHER_META, "inductor_meta": {"assert_indirect_indexing": True}}, True),
        ({"triton_meta": GATHER_META, "inductor_meta": {"assert_indirect_indexing": False}}, False),
    ],
)
def test_index_checks_stay_where_inductor_keeps_them(metas, checks):
    assert ("__assertfail" in ptx(**metas)) == checks


def test_options_that_change_nothing_leave_a_binarys_key_alone():
    def key(target=90, **metas):
        tuner = pointwise({"x": 512}, **metas)(kernels.double)
        return batch_of(tuner, target).variant(tuner.configs[0]).key_parts

    usual = {"enable_fp_fusion": True, "launch_pdl": False, "waves_per_eu": 2}
    assert key(triton_meta=DOUBLE_META | usual, inductor_meta={}) == key(meta=DOUBLE_META)
    assert "waves_per_eu=2" in key("gfx942", triton_meta=DOUBLE_META | usual)["options"]
    assert "launch_pdl=True" in key(triton_meta=DOUBLE_META | {"launch_pdl": True})["options"]


@pytest.mark.parametrize(
    ("metas", "named"),
    [
        ({"triton_meta": DOUBLE_META | {"enable_novelty": False}}, "enable_novelty"),
        ({"triton_meta": DOUBLE_META | {"backend_options": {"kpack": 2}}}, "backend_options"),
        ({"inductor_meta": {"grid_type": "SplitScanGrid"}}, "SplitScanGrid"),
        ({"inductor_meta": {"strict_sum_rblock": 64}}, "strict_sum_rblock"),
        ({"inductor_meta": {"batch_invariant": True}}, "batch_invariant"),
    ],
)
@pytest.mark.parametrize("generator", [reduction, persistent_reduction])
def test_what_is_not_understood_is_refused(generator, metas, named):
    with pytest.raises(ValueError, match=named):
        generator({"x": 8, "r0_": 8}, **metas)


def test_a_generators_own_notes_in_meta_are_no_refusal():
    assert template(1, 2, DOUBLE_META | {"note": "mine"}, inductor_meta={"grid_type": "FixedGrid"})


@pytest.mark.parametrize("generator", [reduction, persistent_reduction])
def test_no_timing_chooses_a_deterministic_reductions_config(generator):
    assert len(generator([64, 64])(kernels.row_sum).configs) > 1
    assert len(generator([64, 64], inductor_meta={"deterministic": True})(kernels.row_sum).configs) == 1


@pytest.mark.parametrize(
    ("hints", "sizes"),
    [([512, 8], (512, 8)), ({"y": 512, "x": 8}, (512, 8)), ({"y": 512, "x": 8}, (8, 512))],
    ids=["2.1 to 2.5", "2.6", "x first"],
)
def test_sizes_that_are_listed_y_first_cover_every_element(device, hints, sizes):
    source, target = torch.randn(8, 512, device=device), torch.zeros(512, 8, device=device)
    tuner = pointwise(hints, tile_hint=cachetune.TileHint.SQUARE, inductor_meta={})(y_first())
    tuner.run(source, target, 512, 8, grid=grid(*sizes))
    assert torch.equal(target, source.t())
    assert tuner.best_config.kwargs == {"XBLOCK": 8, "YBLOCK": 128}


def test_without_inductors_metadata_only_the_body_can_show_that_hints_are_y_first(device):
    source, target = torch.randn(8, 512, device=device), torch.zeros(512, 8, device=device)
    pointwise([512, 8])(y_first()).run(source, target, 512, 8, grid=grid(512, 8))
    assert torch.equal(target, source.t())
    assert {config.kwargs["YBLOCK"] for config in pointwise([512, 1])(y_first()).configs} == {1}
    static = y_first(ymask="yindex < ynumel\n    xnumel = 7")
    for hints in ([512, 8], [8, 512]):
        assert max(config.kwargs["XBLOCK"] for config in pointwise(hints)(static).configs) == 8


def test_three_sizes_that_are_listed_z_first():
    values = {"xnumel": 8, "ynumel": 20, "znumel": 50, "XBLOCK": 8, "YBLOCK": 4, "ZBLOCK": 2}
    assert grid(50, 20, 8)(values) == grid(8, 20, 50)(values) == (1, 5, 25)


@pytest.mark.parametrize(
    "dropped", [{"mask": "xmask"}, {"ymask": "tl.full([XBLOCK, YBLOCK], True, tl.int1)"}]
)
@pytest.mark.parametrize("hints", [[8192, 1], {"y": 2**27, "x": 2}])
def test_no_block_outgrows_a_dropped_mask(dropped, hints):
    def largest(kernel):
        return max(config.kwargs["YBLOCK"] for config in pointwise(hints, inductor_meta={})(kernel).configs)

    assert largest(y_first()) > 1024
    assert largest(y_first(**dropped)) == 1024


@pytest.mark.parametrize(
    ("inductor_meta", "given"),
    [
        ({"grid_type": "Grid2DWithYZOverflow"}, None),
        ({"grid_type": "Grid2DWithYZOverflow"}, "x"),
        (None, "y"),
    ],
)
def test_y_programs_overflow_onto_z(driver, inductor_meta, given):
    tuner = pointwise({"y": 64, "x": 2}, inductor_meta=inductor_meta)(y_first(OVERFLOWING))
    rows = 65535 * 64 * 2 + 1
    grids = {None: {}, "x": {"grid": grid(2, rows)}, "y": {"grid": grid(rows, 2)}}
    for _ in range(2):
        tuner.run(torch.empty(4), torch.empty(4), rows, 2, **grids[given])
        _, down, layers = driver.last.grid
        needed = -(-rows // tuner.best_config.kwargs["YBLOCK"])
        assert down <= 65535 and needed <= down * layers < needed + layers


def test_a_kernel_that_cannot_count_on_z_is_not_given_programs_there(driver):
    with pytest.raises(cachetune.NoViableConfigError, match="grid axis 1"):
        pointwise({"y": 64, "x": 2})(y_first()).run(
            torch.empty(4), torch.empty(4), 2**23, 2, grid=grid(2**23, 2)
        )


def test_from_2_7_on_a_call_needs_no_grid(driver, counted):
    tuner = pointwise({"x": 512}, inductor_meta={"grid_type": "Grid1D"})(kernels.double)
    x = torch.empty(1000)
    for each in (tuner, tuner, copy.deepcopy(tuner)):
        each.run(x, x, 1000, stream=0)
        assert list(driver.last.grid) == [4, 1, 1]
    assert counted.direct_launches == 1
    tuner.run(x, x, 1000, grid=(9,))
    tuner[(9,)](x, x, 1000)
    assert list(driver.last.grid) == [9, 1, 1]
    with pytest.raises(TypeError, match="needs a grid"):
        pointwise({"x": 512})(kernels.double).run(x, x, 1000)


def test_a_kernel_without_an_x_dimension_has_a_program_for_each_row(device):
    kernel = jitted("""def one_row(source, target, xnumel, rnumel):
    XBLOCK: tl.constexpr = 1
    row = tl.program_id(0) * XBLOCK
    tl.store(target + row, tl.sum(tl.load(source + row * 64 + tl.arange(0, 64))))
""")
    source, target = torch.randn(5, 64, device=device), torch.empty(5, device=device)
    persistent_reduction([8, 64])(kernel).run(source, target, 5, 64, grid=grid(5))
    torch.testing.assert_close(target, source.sum(1))


def test_a_mixed_order_reduction_has_a_program_for_each_run_of_rows():
    assert grid(64)({"XBLOCK": 2, "RSPLIT_SIZE": 16}) == (4, 1, 1)


def test_another_tools_best_config_is_left_as_it_is(device, tmp_path, counted):
    theirs = json.dumps({"XBLOCK": 1, "R0_BLOCK": 8, "num_warps": 2, "configs_hash": "0", "time_taken_ms": 9})
    (tmp_path / "generated.best_config").write_text(theirs)
    for _ in range(2):
        tuner = reduction([4, 64], filename=str(tmp_path / "generated.py"))(kernels.row_sum)
        tuner.run(torch.ones(4, 30, device=device), torch.empty(4, device=device), 4, 30, grid=grid(4))
    assert (tmp_path / "generated.best_config").read_text() == theirs
    assert counted.searches == 1
