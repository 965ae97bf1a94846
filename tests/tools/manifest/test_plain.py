"""Kernels that need no search, from the recording to a sealed program."""

import json
from pathlib import Path

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from cachetune.core.devices import parse_target
from cachetune.tools.manifest import manifest, tasks
from cachetune.tools.manifest.tune import Plan
from tests.conftest import ROOT
from tests.tools.manifest import kernels
from tests.tools.manifest.conftest import calls_in, search

pytestmark = pytest.mark.usefixtures("installed")

LIBRARY = """
import triton, triton.language as tl, cachetune
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

@cachetune.jit(do_not_specialize=["n"])
def own(out, n):
    tl.store(out, n)

@gluon.jit
def count(out, LAYOUT: gl.constexpr):
    at = gl.arange(0, 128, layout=LAYOUT)
    gl.store(out + at, at)

class Entry:
    def __init__(self, fn):
        self.fn = fn

@Entry
@triton.jit
def wrapped(out):
    tl.store(out, 2)

@triton.autotune([triton.Config({})], key=[])
@triton.jit
def single(out, n):
    tl.store(out, n + 1)
"""


def precompile(command, work):
    result = command("precompile", work, "--target", "sm_90", "--json")
    assert result.code == 0, result
    return result.data["compiled"]


def test_every_kind_runs_sealed_after_precompile(work, tmp_path, library, driver, command, deployed):
    def step(module):
        out = torch.zeros(128, dtype=torch.int32)
        kernels.run_shift(100, num_warps=2, enable_fp_fusion=False)
        kernels.run_strided(torch.zeros(4, 48))
        kernels.shift.warmup(torch.float16, 100, 3, grid=(1,))
        module.own[(1,)](out, 16)
        module.count[(1,)](out, module.gl.BlockedLayout([1], [32], [4], [0]))
        module.wrapped.fn[(1,)](out)
        kernels.fill.fn[(1,)](out, 100, BLOCK=128)

    with cachetune.record(work), cachetune.configure(dir=tmp_path / "recording"):
        step(library(LIBRARY))
    assert [call["kind"] for call in calls_in(work)] == ["plain"] * 7
    elsewhere = library(LIBRARY)
    assert precompile(command, work) == 7
    with deployed():
        step(elsewhere)
        with pytest.raises(cachetune.CacheMissError):
            kernels.run_shift(100, num_warps=8)


def test_a_declared_call_equals_the_recorded_one(work, tmp_path, device):
    x = torch.empty(4, 48, device="meta")
    cachetune.Manifest(work).add(kernels.strided, x, x.stride(), 48, grid=(4,))
    with cachetune.record(tmp_path / "real.jsonl"):
        kernels.run_strided(torch.zeros(4, 48, device=device))
    assert calls_in(work) == calls_in(tmp_path / "real.jsonl")


def test_shapes_add_lines_only_where_they_need_another_binary(work, driver):
    with cachetune.record(work, contents=True):
        for rows, stride in [(2, 64), (3, 64), (4, 128), (5, 256), (6, 65), (7, 67)]:
            kernels.run_strided(torch.zeros(rows, stride, dtype=torch.int32)[:, :48])
    assert [call["arguments"]["strides"]["tuple"][0] for call in calls_in(work)] == [64, 128, 65]
    assert "contents" not in work.read_text()


def test_a_parameter_that_is_also_an_option_gets_a_line_for_each_binary(work, library, command):
    module = library("""
        import triton, triton.language as tl

        @triton.jit
        def put(out, num_warps: tl.constexpr):
            tl.store(out, num_warps)
    """)
    cachetune.Manifest(work).add(module.put, torch.float32, 2)
    cachetune.Manifest(work).add(module.put, torch.float32, num_warps=2)
    assert precompile(command, work) == 2


def test_descriptors_of_any_shape_share_a_line(work, driver, command, deployed):
    def source(rows):
        return TensorDescriptor.from_tensor(torch.ones(rows, 16), [8, 16])

    for rows in (16, 24):
        cachetune.Manifest(work).add(kernels.described.fn, source(rows), torch.float32, BLOCK=8)
    assert len(calls_in(work)) == precompile(command, work) == 1
    with deployed():
        assert kernels.described.fn.warmup(source(40), torch.float32, BLOCK=8, grid=(1,)).name == "described"


def test_a_remote_serves_them(work, tmp_path, driver, command):
    pytest.importorskip("fsspec")
    cachetune.Manifest(work).add(kernels.shift, torch.float32, 100, 3)
    with cachetune.configure(remote=(tmp_path / "remote").as_uri()):
        precompile(command, work)
        with cachetune.configure(dir=tmp_path / "node", mode="sealed"):
            kernels.run_shift(100)
            assert command("ls", "--json").data[0]["binaries"] == {"sm_90": 1}


def test_tune_builds_them_and_launches_nothing(work, driver, deployed):
    cachetune.Manifest(work).add(kernels.shift, torch.float32, 100, 3)
    launches = driver.last.count
    assert [outcome.status for outcome in search(work)] == ["unsearched"]
    assert driver.last.count == launches
    with deployed():
        kernels.run_shift(100)


def test_tune_counts_them_and_names_one_that_does_not_compile(work, command):
    for block in (64, 24):
        cachetune.Manifest(work).add(kernels.shift, torch.float32, 100, 3, BLOCK=block)
    result = command("tune", work, "--json")
    assert (result.code, result.data["unsearched"], result.data["skipped"]) == (1, 1, 1)
    assert "line 2: shift: [as called] cannot run" in result.err and "power of 2" in result.err


def test_a_clusters_tasks_send_their_binaries_back(work, driver):
    cachetune.Manifest(work).add(kernels.shift, torch.float32, 100, 3)
    [line] = manifest.read(work)
    built, failures = tasks.build(line, parse_target("sm_90"), [], {})
    searched, _ = tasks.search([line], Plan([]), {}, b"", [])
    assert not failures and len(built.binaries) == 1
    assert [binary.key for binary, _ in searched.binaries] == [built.binaries[0][0].key]


def test_a_single_config_needs_no_tune(work, library, driver, command, deployed):
    module = library(LIBRARY)
    cachetune.Manifest(work).add(module.single, torch.float32, 5)
    cachetune.Manifest(work).add(kernels.fill, torch.float32, 100)
    assert precompile(command, work) == 3
    with deployed():
        module.single[(1,)](torch.zeros(1), 5)
        assert [kernel["kernel"] for kernel in command("ls", "--json").data] == ["single"]


@pytest.mark.parametrize("filled_by", ["precompile", "tune", "a launch"])
def test_a_pinned_config_is_in_the_bundle(work, tmp_path, driver, command, deployed, monkeypatch, filled_by):
    monkeypatch.setattr(kernels.fill, "cache", {("torch.float32",): triton.Config({"BLOCK": 16})})
    with cachetune.record(work), cachetune.configure(dir=tmp_path / "recording"):
        kernels.run_fill(100)
    assert [call["kind"] for call in calls_in(work)] == ["pinned"]
    if filled_by == "precompile":
        assert precompile(command, work) == 1
    elif filled_by == "tune":
        assert [outcome.status for outcome in search(work)] == ["unsearched"]
    else:
        kernels.run_fill(100)
    with deployed():
        kernels.run_fill(100)
    assert driver.last.grid[0] == 7


@pytest.mark.parametrize("filled_by", ["precompile", "tune"])
def test_a_tuners_warmup_is_recorded_and_runs_sealed(work, tmp_path, driver, command, deployed, filled_by):
    def warm_up():
        return kernels.fill.warmup(torch.float32, 100, grid=kernels.covering(100))

    with cachetune.record(work), cachetune.configure(dir=tmp_path / "recording"):
        warm_up()
        warm_up()
    assert [call["kind"] for call in calls_in(work)] == ["warmup"]
    if filled_by == "precompile":
        assert precompile(command, work) == 2
    else:
        assert [outcome.status for outcome in search(work)] == ["unsearched"]
    with deployed():
        assert len(warm_up()) == 2


def test_a_generated_kernels_made_up_arguments_are_not_recorded(work, driver, warned):
    with cachetune.record(work):
        kernels.generated.precompile()
    assert (calls_in(work), warned()) == ([], [])


def test_the_store_commands_know_them(driver, command):
    kernels.run_shift(100)
    kernels.run_shift(128)
    [listed] = command("ls", "--json").data
    assert (listed["plain"], listed["binaries"], listed["winners"]) == (True, {"sm_90": 2}, [])
    assert "(plain)" in command("ls").out
    assert "as called [n:div16]" in command("show", "shift").out
    assert "differs in attributes" in command("why", "shift").out
    assert "tt.func" in command("inspect", "shift", "n:div16", "--stage", "ttir").out
    assert "2 stored configs fit 'shift'" in command("inspect", "shift", "--stage", "ttir").err
    assert command("verify").code == command("prune", "--kernel", "shift").code == 0
    assert command("ls", "--json").data == []


def test_an_unknown_kind_is_named(work, command):
    cachetune.Manifest(work).add(kernels.shift, torch.float32, 100, 3)
    work.write_text(json.dumps({**calls_in(work)[0], "kind": "other"}))
    assert "line 1: its 'kind' is 'other'" in command("precompile", work, "--target", "sm_90").err


def test_format_2_stays_readable(command):
    sample = Path(ROOT, "tests/fixtures/manifest-2.jsonl")
    assert [line.kind for line in manifest.read(sample)] == ["plain", "plain", "pinned", "tuned", "warmup"]
    assert precompile(command, sample) == 7


@pytest.mark.gpu
def test_a_gpu_runs_them_sealed_at_another_size(work, tmp_path, command, deployed):
    def step(n):
        assert kernels.run_shift(n, device="cuda").tolist() == [3] * n
        assert kernels.run_fill(n, "cuda").tolist() == [1] * n

    with cachetune.record(work), cachetune.configure(dir=tmp_path / "recording", mode="frozen"):
        step(1024)
        step(2048)
    assert command("precompile", work, "--json").data["compiled"] == 6
    result = command("tune", work, "--json")
    assert all("provisional" in problem for problem in result.data["problems"]), result
    with deployed():
        step(1000)
        step(1)
