import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.store import manage, open_store
from tests import kernels
from tests.watching import children, has_ended, wait_until

PRECOMPILE = """
    import triton, triton.language as tl, cachetune
    def make(value):
        CAPTURED = tl.constexpr(value)
        @cachetune.cached_autotune([triton.Config({"B": b}) for b in (1, 2)], {"signature": {0: "*i32"}})
        @triton.jit
        def kernel(out, B: tl.constexpr):
            tl.store(out, B + CAPTURED)
        return kernel
"""


@pytest.fixture
def unruly_ptxas(tmp_path, monkeypatch):
    """A ptxas that aborts its worker when given `--abort`, and never ends when given `--hang`."""
    wrapper = tmp_path / "ptxas"
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *--abort*) kill -ABRT $PPID; exit;;\n'
        f'*--hang*) touch "{tmp_path}/hung"; sleep 600;; esac\n'
        f'exec "{triton.knobs.nvidia.ptxas.path}" "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(wrapper))
    return tmp_path / "hung"


@triton.jit
def picky(a, b, c, M, N, K, BLOCK: tl.constexpr, BK: tl.constexpr = 32):
    tl.static_assert(BLOCK != 64, "64 is unlucky")
    kernels.matmul(a, b, c, M, N, K, BLOCK, BK)


BAD = {
    "64 is unlucky": triton.Config({"BLOCK": 64}),
    "power of 2": triton.Config({"BLOCK": 24}),
    "process died": triton.Config({"BLOCK": 16, "ptx_options": "--abort"}),
    "compile_timeout": triton.Config({"BLOCK": 16, "ptx_options": "--hang"}),
    "shared memory": triton.Config({"BLOCK": 32, "BK": 256}, num_stages=12),
}


def test_each_bad_config_costs_only_itself(simulated, unruly_ptxas, caplog):
    simulated.compiles = True
    cachetune.configure(compile_timeout=12, jobs=2)
    a, b, c = torch.randn(32, 32).half(), torch.randn(32, 32).half(), torch.zeros(32, 32)
    with pytest.raises(cachetune.NoViableConfigError) as raised:
        cachetune.cached_autotune(BAD.values())(picky).run(a, b, c, 32, 32, 32, grid=(1,))
    assert all(reason in str(raised.value) for reason in BAD)
    assert not [entry for entry in manage.list_entries(open_store(), ()) if hasattr(entry.record, "winner")]
    caplog.clear()
    kernel = cachetune.cached_autotune([*BAD.values(), good := triton.Config({"BLOCK": 32})])(picky)
    kernel.run(a, b, c, 32, 32, 32, grid=(1,))
    assert kernel.best_config is good and all(reason in caplog.text for reason in BAD)
    torch.testing.assert_close(c, a.float() @ b.float(), rtol=1e-2, atol=1e-2)


def test_the_front_end_runs_once_per_distinct_input(monkeypatch, counted):
    from triton.compiler import ASTSource

    runs, make_ir = [], ASTSource.make_ir
    monkeypatch.setattr(ASTSource, "make_ir", lambda *args: runs.append(1) or make_ir(*args))
    configs = [
        triton.Config({"BLOCK": b}, num_warps=w, num_stages=s)
        for b in (71, 72)
        for w in (1, 2)
        for s in (1, 2)
    ]
    cachetune.cached_autotune(configs, {"signature": {0: "*i32", 1: "i32"}})(kernels.mark).precompile(90)
    assert (len(runs), counted.compiles) == (2, 8)


def test_it_works_without_a_main_guard_and_in_a_daemonic_fork(script):
    printed = script(
        PRECOMPILE
        + """
    import multiprocessing
    print("started", flush=True)
    make(1).precompile(90)
    def child():
        make(2).precompile(90)
        print(cachetune.stats().compiles, flush=True)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join()
    make(3).precompile(90)
    print(cachetune.stats().compiles)
    """
    ).stdout
    assert printed.split() == ["started", "2", "4"]


def test_it_works_from_a_notebook_cell(counted):
    import linecache
    import textwrap

    cell, scope = textwrap.dedent(PRECOMPILE), {"__name__": "__main__"}
    linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(keepends=True), "<cell 1>")
    exec(compile(cell, "<cell 1>", "exec"), scope)
    scope["make"](4).precompile(90)
    assert counted.compiles == 2


def test_workers_and_their_ptxas_die_with_a_killed_parent(script, unruly_ptxas):
    process = script.start(
        PRECOMPILE + '    k = make(1); k.configs[0].kwargs["ptx_options"] = "--hang"; k.precompile(90)'
    )
    wait_until(unruly_ptxas.exists, seconds=60)
    family = {process.pid, *children(process.pid)}
    assert len(family) >= 4
    process.kill()
    script.finish(process, check=False)
    wait_until(lambda: all(map(has_ended, family)), seconds=60)


def test_idle_workers_go_away_and_come_back(script):
    process = script.start(
        PRECOMPILE
        + """
    from cachetune.compiler import pool
    pool.IDLE_SECONDS = 0.2
    make(1).precompile(90)
    print(flush=True)
    input()
    make(2).precompile(90)
    print(cachetune.stats().compiles)
    """
    )
    process.stdout.readline()
    wait_until(lambda: not children(process.pid) and not has_ended(process.pid), seconds=60)
    process.stdin.write("\n")
    assert script.finish(process).stdout == "4\n"


def test_without_workers_it_compiles_in_the_caller(script):
    done = script(
        PRECOMPILE
        + "    import sys; sys.executable = '/missing'\n"
        + "    make(1).precompile(90); print(cachetune.stats().compiles)"
    )
    assert done.stdout == "2\n" and done.stderr.count("cannot start compile workers") == 1


def test_a_timeout_is_forgotten_when_the_limit_rises(counted):
    kernel = cachetune.cached_autotune(kernels.blocks(73), {"signature": {0: "*i32", 1: "i32"}})(kernels.mark)
    with (
        cachetune.configure(compile_timeout=1e-6),
        pytest.raises(cachetune.NoViableConfigError, match="took over"),
    ):
        kernel.precompile(90)
    with cachetune.configure(compile_timeout=1e12):
        kernel.precompile(90)
    assert counted.compiles == 1


def test_a_fault_in_the_pool_fails_the_config_and_not_the_pool(monkeypatch, counted):
    from cachetune.compiler.processes import Worker

    def precompile(block):
        meta = {"signature": {0: "*i32", 1: "i32"}}
        cachetune.cached_autotune(kernels.blocks(block), meta)(kernels.mark).precompile(90)

    with monkeypatch.context() as patch, pytest.raises(cachetune.NoViableConfigError, match="ZeroDivision"):
        patch.setattr(Worker, "run", lambda *args: 1 / 0)
        precompile(74)
    precompile(75)
    assert counted.compiles == 1
