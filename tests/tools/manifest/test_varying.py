"""General binaries, which assume nothing about the integers that varied or were named."""

import os

import pytest
import torch

import cachetune
from cachetune.core.devices import parse_target
from cachetune.tools.manifest import tasks
from cachetune.tools.manifest.workload import Workload
from tests.tools.manifest import kernels
from tests.tools.manifest.conftest import calls_in, search

pytestmark = pytest.mark.usefixtures("installed")


def declare(work, *calls):
    for n, by in calls:
        cachetune.Manifest(work).add(kernels.shift, torch.float32, n, by)


def compiled(command, *words):
    result = command("precompile", *words, "--target", "sm_90", "--json")
    assert result.code == 0, result
    return result.data["compiled"]


@pytest.mark.parametrize("recordings", [[range(1024, 2048, 16)], [[1024], [2048], [4096], [1024]]])
def test_alike_calls_add_one_line_to_show_that_an_integer_varies(work, driver, recordings):
    for sizes in recordings:
        with cachetune.record(work):
            for n in sizes:
                kernels.run_shift(n)
    assert [line.general for line in Workload([work])] == [("n",)] * 2


def test_a_seed_of_a_tuned_kernel_adds_one_line(work):
    declared = cachetune.Manifest(work)
    for n in range(16, 160, 16):
        declared.add(kernels.fill, torch.float32, n)
    assert [call["arguments"]["n"] for call in calls_in(work)] == [16, 32]


def test_variation_is_judged_within_a_kernel_and_across_manifests(work, tmp_path):
    declare(work, (1024, 16))
    cachetune.Manifest(work).add(kernels.fill, torch.float32, 2048)
    assert [line.general for line in Workload([work])] == [(), ()]
    declare(tmp_path / "more.jsonl", (1024, 1))
    assert [line.general for line in Workload([work, tmp_path / "more.jsonl"])] == [("by",), (), ("by",)]


def test_other_sizes_run_sealed_and_the_rest_stays_assumed(work, driver, command, deployed):
    declare(work, (1024, 16), (2048, 16), (1, 16))
    assert compiled(command, work) == 3
    with deployed():
        kernels.run_shift(1000, by=32)
        with pytest.raises(cachetune.CacheMissError):
            kernels.run_shift(1024, by=3)


def test_only_the_item_of_a_tuple_that_varied_is_left_open(work, driver, command, deployed):
    for stride in (64, 128):
        cachetune.Manifest(work).add(kernels.strided, torch.float32, (stride, 1), 48)
    assert compiled(command, work) == 2
    with deployed():
        kernels.run_strided(torch.zeros(4, 50)[:, :48])
        with pytest.raises(cachetune.CacheMissError):
            kernels.run_strided(torch.zeros(4, 96)[:, ::2])


@pytest.mark.parametrize(
    ("patterns", "general"),
    [
        (["n"], [("n",), ()]),
        (["shift.by", "str*.col*"], [("by",), ("columns",)]),
        (["strides"], [(), ("strides[0]", "strides[1]")]),
        (["strided.strides[0]"], [(), ("strides[0]",)]),
        (["*"], [("BLOCK", "by", "n"), ("BLOCK", "columns", "strides[0]", "strides[1]")]),
    ],
)
def test_patterns_name_integers(work, patterns, general):
    declare(work, (1024, 16))
    cachetune.Manifest(work).add(kernels.strided, torch.float32, (64, 1), 48)
    assert [line.general for line in Workload([work], patterns)] == general


def test_naming_every_integer_adds_one_binary(work, driver, command, deployed):
    declare(work, (1024, 1))
    assert compiled(command, work, "--vary", "*") == 2
    with deployed():
        kernels.run_shift(1000, by=7)
        kernels.run_shift(1, by=32)


@pytest.mark.parametrize("tool", [("precompile", "--target", "sm_90"), ("tune",)])
@pytest.mark.parametrize("pattern", ["m", "x*", "BLOCK", "fill.n", ""])
def test_a_name_that_fits_no_run_time_integer_is_an_error(work, command, tool, pattern):
    declare(work, (1024, 16))
    result = command(*tool, work, "--vary", "n", "--vary", pattern)
    assert result.code == 1 and f"--vary {pattern!r} names no run-time integer" in result.err
    assert command("ls", "--json").data == []


def test_exact_builds_no_general_binary(work, command):
    declare(work, (1024, 16), (2048, 16))
    assert compiled(command, work, "--exact") == 1


def test_a_value_that_needs_its_own_winner_is_not_left_open(work, command):
    for n in (1024, 2048):
        cachetune.Manifest(work).add(kernels.scale, torch.float32, torch.float32, n, 2.0)
    assert compiled(command, work) == 2


def test_exact_leaves_open_what_is_named(work):
    declare(work, (1024, 16), (2048, 16))
    assert [line.general for line in Workload([work], ["by"], exact=True)] == [("by",)] * 2


def test_a_named_pointer_may_be_unaligned_and_an_aligned_one_stays_assumed(work, driver, command, deployed):
    declare(work, (1024, 3))
    assert compiled(command, work, "--vary", "n", "--vary", "shift.x") == 3
    x = torch.zeros(64)
    with deployed():
        assert list(kernels.shift[(1,)](x[1:], 63, 3).src.attrs) == []
        assert list(kernels.shift[(1,)](x, 63, 3).src.attrs) == [(0,)]


def test_an_alignment_that_varied_is_left_open_in_every_call(work, driver, command, deployed):
    x = torch.zeros(64)
    with cachetune.record(work), cachetune.configure(dir=work.parent / "recording"):
        kernels.shift[(1,)](x, 32, 3, BLOCK=32)
        kernels.shift[(1,)](x[1:], 32, 3, BLOCK=64)
    assert compiled(command, work) == 3
    with deployed():
        kernels.shift[(1,)](x[1:], 32, 3, BLOCK=32)


TRANSPOSED = """
    import triton, triton.language as tl

    @triton.jit
    def dense(x, stride, ROWS: tl.constexpr):
        if ROWS:
            tl.static_assert(stride == 1)
"""


def test_a_general_binary_that_nobody_asked_for_may_fail(work, library, driver, command, warned):
    module = library(TRANSPOSED)
    for stride in (1, 64):
        cachetune.Manifest(work).add(module.dense, torch.float32, stride, stride == 1)
    result = command("precompile", work, "--target", "sm_90", "--json")
    assert (result.code, result.data["compiled"]) == (0, 3)
    assert "any stride: no config can run, so only the recorded" in result.err
    assert [outcome.status for outcome in search(work)] == ["unsearched"] * 2
    assert "cannot run for any stride" in warned()[-1]
    assert [outcome.status for outcome in search(work, vary=["stride"])] == ["skipped", "unsearched"]


def test_a_pipe_is_judged_whole(work, command):
    declare(work, (1024, 16), (2048, 16))
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as sink:
        sink.write(work.read_bytes())
        sink.close()
        assert compiled(command, f"/dev/fd/{reader}") == 2


def test_a_kernel_that_needs_its_assumption_is_a_problem(work, library, command):
    module = library("""
        import triton, triton.language as tl

        @triton.jit
        def dense(x, stride):
            tl.static_assert(stride == 1)
    """)
    cachetune.Manifest(work).add(module.dense, torch.float32, 1)
    result = command("precompile", work, "--target", "sm_90", "--vary", "*", "--json")
    assert (result.code, result.data["compiled"]) == (1, 1)
    assert "dense for sm_90 and any stride: no config can run" in result.err


@pytest.mark.parametrize("precompiled", [False, True])
def test_the_winners_general_binary_is_in_the_bundle(work, driver, command, deployed, precompiled):
    cachetune.Manifest(work).add(kernels.fill, torch.empty(1024, device="meta"), 1024, grid=(32,))
    if precompiled:
        assert compiled(command, work, "--vary", "n") == 4
    driver.cost = lambda config: 1 / config["BLOCK"]
    assert [outcome.status for outcome in search(work, vary=() if precompiled else ["n"])] == ["tuned"]
    with deployed():
        assert command("ls", "--json").data[0]["binaries"] == {"sm_90": 2}
        kernels.run_fill(1000)
    assert driver.last.grid[0] == 16


def test_a_clusters_task_builds_the_general_binary(work):
    declare(work, (1024, 16))
    [line] = Workload([work], ["n"])
    gains, _ = tasks.build(line, parse_target("sm_90"), [], {})
    [(binary, _)] = gains.binaries
    assert "n=" not in binary.key.parts["attributes"] and "by=" in binary.key.parts["attributes"]
