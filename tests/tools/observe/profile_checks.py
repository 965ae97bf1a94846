"""Checks of `cachetune.profile` that hold on a GPU and on the stub driver. They need a process of their own.

Each prints what it found before it asserts, and a failure does not stop the others.
"""

import faulthandler
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
import triton.profiler as proton

import cachetune
from cachetune._triton import hooks
from cachetune.core import settings
from examples.profile_matmul import CONFIGS, matmul, problem

SCOPES = {("loop",), ("loop", "load"), ("loop", "dot"), ("store",)}


@triton.jit
def unscoped(x):
    tl.store(x, 1.0)


def stored():
    return {
        path: path.read_bytes() for path in settings.current().dir.glob("v*/[bst]*/**/*") if path.is_file()
    }


def show(result):
    print(result.tree())
    for path in result.files[1:]:
        print(f"--- {path.name}\n{' '.join(path.read_text().split())[:700]}")


def names_in(node):
    return {node["frame"]["name"]}.union(*map(names_in, node["children"]))


def check_product(device, arguments):
    if device == "cuda":
        a, b, c = arguments[:3]
        torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-2, atol=0.1)


def the_winner_is_found_plainly_then_profiled(device):
    grid, arguments = problem(256, device)
    with cachetune.profile("winner") as result:
        for _ in range(3):
            instrumented = matmul[grid](*arguments)
        unscoped[(1,)](torch.zeros(1, device=device))
    show(result)
    check_product(device, arguments)
    [variant] = {row.variant for row in result.rows}
    assert f"BLOCK_M={matmul.best_config.kwargs['BLOCK_M']}, " in variant
    warps = range(matmul.best_config.num_warps)
    assert {(row.scope, row.warp) for row in result.rows} == {(s, warp) for s in SCOPES for warp in warps}
    assert all(row.cycles > 0 for row in result.rows)
    assert {row.entries for row in result.rows if row.scope == ("store",)} == {1}
    assert {variant, "load", "dot"} <= names_in(json.loads(Path("winner.hatchet").read_text())[0])
    assert {e["cat"] for e in json.loads(Path("winner.chrome_trace").read_text())["traceEvents"]} == {variant}
    assert not hooks.profiling() and not hooks.launch_hooks_active()
    plain = matmul[grid](*arguments)
    assert "proton.record" in instrumented.asm["ttgir"] and "proton.record" not in plain.asm["ttgir"]
    assert cachetune.stats().searches == 1
    assert not any(b"default:metric_type" in content for content in stored().values())


def configs_stand_side_by_side_and_leave_no_trace(device):
    grid, arguments = problem(256, device)
    before = stored()
    with cachetune.profile("configs", launches=2) as result:
        result.compare(matmul, grid, *arguments)
        result.compare(matmul, grid, *arguments, configs=CONFIGS[:1])
    show(result)
    variants = list(dict.fromkeys(row.variant for row in result.rows))
    assert [len({row.warp for row in result.rows if row.variant == name}) for name in variants] == [4, 8]
    assert {row.scope for row in result.rows} == SCOPES
    assert {row.entries for row in result.rows if row.scope == ("store",)} == {1}
    assert set(variants) <= names_in(json.loads(Path("configs.hatchet").read_text())[0])
    assert not arguments[2].any()
    assert before and stored() == before


def a_mode_reaches_the_compiler(device):
    grid, arguments = problem(256, device)
    with cachetune.profile("winner", mode="default:granularity=warp:optimizations=clock32") as result:
        kernel = matmul[grid](*arguments)
    show(result)
    assert "clock32" in kernel.metadata.instrumentation_mode and "%clock_hi" not in kernel.asm["ptx"]
    assert result.files[0].name == "winner-2.txt" and {row.scope for row in result.rows} == SCOPES


def a_plain_kernel_is_profiled_once_and_then_runs_plainly(device):
    grid, arguments = problem(256, device)
    options = CONFIGS[0].all_kwargs()
    cachetune.install()
    try:
        for kernel in (matmul.fn, cachetune.jit(matmul.fn.fn)):
            plain = [kernel[grid](*arguments, **options) for _ in range(3)][-1]
            with cachetune.profile("plain", launches=5) as result:
                instrumented = kernel[grid](*arguments, **options)
            show(result)
            check_product(device, arguments)
            assert {row.entries for row in result.rows if row.scope == ("store",)} == {1}
            assert "proton.record" in instrumented.asm["ttgir"]
            assert kernel[grid](*arguments, **options).hash == plain.hash != instrumented.hash
    finally:
        cachetune.uninstall()


def a_second_session_is_refused(device):
    with cachetune.profile("outer"), pytest.raises(cachetune.CachetuneError, match="already active"):
        cachetune.profile("inner").__enter__()
    proton.start("theirs", backend="instrumentation")
    try:
        with pytest.raises(cachetune.CachetuneError, match="already active"):
            cachetune.profile("inner").__enter__()
    finally:
        proton.finalize()
    assert not list(Path().glob("outer*"))


def an_ordinary_session_sees_our_launches(device):
    """On a GPU this is Proton's default, CUPTI. The stub has only instrumentation."""
    grid, arguments = problem(256, device)
    matmul[grid](*arguments)
    before, (new_grid, untuned) = stored(), problem(128, device)
    triton.profiler.language.enable_semantic("triton")
    proton.start("ordinary", **({} if device == "cuda" else {"backend": "instrumentation"}))
    try:
        with proton.scope("warm"):
            matmul[grid](*arguments)
        with proton.scope("cold"):
            matmul[new_grid](*untuned)
    finally:
        proton.finalize()
    root = json.loads(Path("ordinary.hatchet").read_text())[0]
    seen = {child["frame"]["name"]: names_in(child) for child in root["children"]}
    print({scope: sorted(name[:60] for name in names) for scope, names in seen.items()})
    check_product(device, untuned)
    assert any(name.startswith("matmul") for name in seen["warm"])
    assert stored() == before


def main(device, *extra):
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"triton {triton.__version__}, torch {torch.__version__}, {device}, in {os.getcwd()}")
    failed = []
    for check in (
        the_winner_is_found_plainly_then_profiled,
        configs_stand_side_by_side_and_leave_no_trace,
        a_mode_reaches_the_compiler,
        a_plain_kernel_is_profiled_once_and_then_runs_plainly,
        a_second_session_is_refused,
        *extra,
        an_ordinary_session_sees_our_launches,
    ):
        print(f"===== {check.__name__}")
        try:
            check(device)
        except BaseException:
            traceback.print_exc(file=sys.stdout)
            failed.append(check.__name__)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
