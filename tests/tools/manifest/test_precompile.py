import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune._triton import frontend
from cachetune.core.devices import parse_target
from cachetune.store import open_store
from cachetune.tools.manifest import precompile
from cachetune.tools.manifest.kernels import tuner_in
from tests import tables
from tests.conftest import ROOT, has_gpu
from tests.tools.manifest import kernels
from tests.tools.manifest.conftest import calls_in

LIBRARY = """
import os, triton, triton.language as tl, cachetune

HOPPER = "LIBRARY_SEES_HOPPER" in os.environ
FILL = tl.constexpr(2.0 if HOPPER else 1.0)

@triton.jit
def fast(x): return x * FILL

@triton.jit
def slow(x): return x + 1

combine = fast if HOPPER else slow

@cachetune.autotune([triton.Config({"BLOCK": b}) for b in ([64, 128] if HOPPER else [16])], key=[])
@triton.heuristics({"WIDE": lambda args: HOPPER})
@triton.jit(do_not_specialize=["n"] if HOPPER else [])
def fill(out, n, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), combine(n) + WIDE)
"""

SCRIPT = """
from __future__ import annotations
import pathlib, torch, triton, triton.language as tl, cachetune
from neighbour import VALUE

@triton.autotune([triton.Config({}, num_warps=w) for w in (1, 2)], key=[])
@triton.jit
def put(out):
    tl.store(out, later())

@triton.jit
def later():
    return VALUE

if __name__ == "__main__":
    cachetune.Manifest("work.jsonl").add(put, torch.float32)
    pathlib.Path(__file__).with_name("guarded").touch()
pathlib.Path(__file__).with_name("unguarded").touch()
out = tl.constexpr(1)

@torch.no_grad()
def evaluate(): ...
"""


def declare(work, *sizes):
    for n in sizes:
        cachetune.Manifest(work).add(kernels.scale, torch.float32, torch.float32, n, 2.0)


def every_kind(device="cpu"):
    kernels.run_varied(device)
    kernels.run_described(device)
    kernels.run_generated(device)


def test_a_search_finds_every_binary_after_a_move(work, tmp_path, simulated, command, counted):
    simulated.executes = False
    with cachetune.record(work), cachetune.configure(mode="frozen"):
        every_kind()
    result = command("precompile", work, "--target", "sm_90", "--json")
    assert (result.code, result.data["compiled"], result.data["failed"]) == (0, 6, 0), result
    assert command("export", tmp_path / "warm.zip").code == 0
    assert command("import", tmp_path / "warm.zip", "--dir", tmp_path / "node").code == 0
    simulated.compiles = True
    counted.reset()
    with cachetune.configure(dir=tmp_path / "node"):
        every_kind()
    assert (counted.searches, counted.compiles) == (3, 0) and counted.binary_hits >= 6


@pytest.mark.gpu
def test_a_gpu_compiles_nothing_after_precompile(work, tmp_path, command, counted):
    hopper = torch.cuda.get_device_capability() >= (9, 0)

    def step():
        kernels.run_scale(1000, "cuda")
        every_kind("cuda") if hopper else kernels.run_varied("cuda")

    with cachetune.record(work), cachetune.configure(mode="frozen"):
        step()
    assert command("precompile", work, "--dir", tmp_path / "node").code == 0
    counted.reset()
    with cachetune.configure(dir=tmp_path / "node"):
        step()
    assert counted.searches >= 2 and counted.compiles == 0


def test_what_a_library_chose_by_its_gpu_is_put_back(work, library, simulated, command, counted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("LIBRARY_SEES_HOPPER", "1")
        on_gpu = library(LIBRARY)
    cachetune.Manifest(work).add(on_gpu.fill, torch.zeros(128), 16)
    in_ci = library(LIBRARY)
    result = command("precompile", work, "--target", "90", "--json")
    assert (result.code, result.data["compiled"]) == (0, 2), result
    assert in_ci.FILL.value == 1.0 and in_ci.combine is in_ci.slow
    simulated.compiles, simulated.executes = True, False
    counted.reset()
    on_gpu.fill[(1,)](torch.zeros(128), 16)
    assert (counted.searches, counted.compiles) == (1, 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2.0 if", "3.0 if", "fleet_library.FILL differs"),
        ('["n"] if', "[] if", "an argument of triton.jit differs"),
        ("[64, 128]", "[64, 256]", "its list of configs differs"),
        ("import os,", "import sys, os,", None),
    ],
)
def test_an_edit_is_not_taken_for_another_machine(work, library, command, monkeypatch, old, new, cause):
    monkeypatch.setenv("LIBRARY_SEES_HOPPER", "1")
    cachetune.Manifest(work).add(library(LIBRARY).fill, torch.float32, 16)
    library(LIBRARY.replace(old, new))
    result = command("precompile", work, "--target", "90", "--json")
    assert (result.code, result.data["compiled"]) == ((1, 0) if cause else (0, 2)), result
    assert cause is None or cause in result.data["problems"][0]


def test_binaries_that_the_cap_evicts_are_a_problem(work, command):
    declare(work, 1, 3, 64)
    with cachetune.configure(max_size="60K"):
        result = command("precompile", work, "--target", "sm_90", "-j", "1")
    assert result.code == 1 and "of the binaries were evicted" in result.err


def test_bad_lines_are_named_and_the_rest_go_on(work, library, command):
    cachetune.Manifest(work).add(library(LIBRARY).fill, torch.float32, 16)
    library(LIBRARY.replace("x + 1", "x + 2"))
    declare(work, 64)
    changed, good = calls_in(work)
    missing = {**good, "kernel": {**good["kernel"], "module": "no_such_module"}}
    short = {**good, "arguments": {}}
    lines = [
        *map(json.dumps, [changed, missing, {**good, "format": 3}, [], short]),
        "{oops",
        json.dumps(good),
    ]
    work.write_text("\n".join(lines))
    result = command("precompile", work, "--target", "sm_90", "--json")
    assert (result.code, result.data["compiled"]) == (1, 2)
    causes = ["source of slow", "no_such_module", "format 3", "not a JSON object", "missing", "not JSON"]
    for number, (problem, cause) in enumerate(zip(result.data["problems"], causes, strict=True), 1):
        assert f"line {number}: " in problem and cause in problem


def test_it_resumes_and_serves_several_vendors(work, command):
    declare(work, 64, 128)
    first = command("precompile", work, "--target", "sm_80", "--json").data
    both = command("precompile", work, "--target", "sm_80", "--target", "gfx942", "--json").data
    assert [(run["compiled"], run["stored"]) for run in (first, both)] == [(2, 0), (2, 2)]
    assert command("ls", "--json").data[0]["binaries"] == {"gfx942": 2, "sm_80": 2}


def test_configs_that_cannot_run_are_marked(work, library, command):
    module = library("""
        import triton, triton.language as tl, cachetune

        @cachetune.autotune([triton.Config({"B": b}, num_stages=s) for b, s in [(24, 1), (64, 9)]], key=[])
        @triton.jit
        def product(a, b, out, n, B: tl.constexpr):
            at = tl.arange(0, B)[:, None] * B + tl.arange(0, B)[None, :]
            total = tl.zeros((B, B), tl.float32)
            for k in range(n):
                total += tl.dot(tl.load(a + k * B * B + at), tl.load(b + k * B * B + at))
            tl.store(out + at, total)
    """)
    cachetune.Manifest(work).add(module.product, torch.float32, torch.float32, torch.float32, 64)
    result = command("precompile", work, "--target", "sm_86", "--json")
    assert (result.code, result.data["too_large"], result.data["failed"]) == (1, 1, 1)
    assert "power of 2" in result.data["failures"][0] and "no config can run" in result.data["problems"][0]
    assert "resources" in command("show", "product").out


def test_a_moved_script_is_loaded_without_running_its_program(tmp_path, script, command):
    (tmp_path / "neighbour.py").write_text("import triton.language as tl\nVALUE = tl.constexpr(3.0)\n")
    script(SCRIPT)
    (moved := tmp_path / "moved").mkdir()
    for name in ("script_1.py", "neighbour.py"):
        shutil.move(tmp_path / name, moved)
    assert "--path" in command("precompile", tmp_path / "work.jsonl", "--target", "sm_90").err
    result = command("precompile", tmp_path / "work.jsonl", "--target", "sm_90", "--path", moved, "--json")
    assert (result.code, result.data["compiled"]) == (0, 2), result
    assert not list(moved.glob("*guarded"))


def test_builds_under_way_are_bounded(work, command, monkeypatch):
    declare(work, 1, 3, 64)
    waiting, submit = [], precompile.LocalBuilder.submit
    monkeypatch.setattr(precompile, "_QUEUED_PER_WORKER", 2)
    monkeypatch.setattr(
        precompile.LocalBuilder,
        "submit",
        lambda self, *a: (submit(self, *a), waiting.append(len(self._builds))),
    )
    assert command("precompile", work, "--target", "sm_90", "-j", "1", "--json").data["compiled"] == 6
    assert max(waiting) == 3


def test_a_store_that_cannot_be_written_is_an_error(work, command):
    declare(work, 64)
    result = command("precompile", work, "--target", "sm_90", "--dir", work / "below-a-file")
    assert result.code == 1 and "not writable" in result.err


def test_bad_arguments_are_named(work, command):
    assert "work.jsonl" in command("precompile", work, "--target", "sm_90").err
    work.touch()
    assert "sm_9000" in command("precompile", work, "--target", "sm_9000").err
    empty = command("precompile", work, "--target", "sm_90")
    assert empty.code == 1 and "no call is recorded" in empty.err
    assert has_gpu() or "--target" in command("precompile", work).err


def test_format_1_stays_readable(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.fleet.kernels", kernels)  # the module that the sample names
    result = command("precompile", Path(ROOT, "tests/fixtures/manifest-1.jsonl"), "--target", "90", "--json")
    assert (result.code, result.data["calls"], result.data["compiled"]) == (0, 2, 4), result


def test_gluon_layouts_and_reinterpreted_tensors_get_the_keys_of_a_real_call(work, library, command):
    module = library("""
        import triton, cachetune
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl

        @cachetune.autotune([triton.Config({})], key=[])
        @gluon.jit
        def count(out, source, LAYOUT: gl.constexpr):
            at = gl.arange(0, 128, layout=LAYOUT)
            gl.store(out + at, at)
    """)
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    shared = module.gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=32, rank=2)
    arguments = (
        triton.reinterpret(torch.zeros(128), tl.int32),
        TensorDescriptor.from_tensor(torch.zeros(16, 16), [16, 16], shared),
        module.gl.BlockedLayout([1], [32], [4], [0]),
    )
    cachetune.Manifest(work).add(module.count, *arguments)
    result = command("precompile", work, "--target", "sm_90", "--json")
    assert (result.code, result.data["compiled"]) == (0, 1), result
    binder = tuner_in(module.count).launcher.binder
    resolved = binder.resolve(binder.bind(arguments, {}, (1,)), module.count.configs[0])
    key, _ = frontend.binary_key(binder.variant(parse_target(90), resolved))
    assert open_store().has_binary(key)


def test_path_comes_before_an_installed_copy(library, work, command):
    checkout = library(tables.LIBRARY)
    cachetune.Manifest(work).add(checkout.kernel, torch.float32, 5)
    library(tables.EDITED)
    del sys.modules["fleet_library"]
    assert "has changed" in command("precompile", work, "--target", "sm_90").err
    del sys.modules["fleet_library"]
    folder = Path(checkout.__file__).parent
    assert command("precompile", work, "--target", "sm_90", "--path", folder).code == 0
