"""A fault of the machine never settles on a config."""

import dataclasses
import errno
import itertools
import json
import os
import threading

import pytest
import torch
import triton

import cachetune
from cachetune._triton import stages
from cachetune.compiler import builds, compiles
from cachetune.compiler.pool import Pool, pool
from cachetune.compiler.processes import Worker
from cachetune.core import ConfigFailure, Failure, FailureKind, Tuning
from cachetune.core.records import STRIKES
from cachetune.store import entries, open_store
from tests import kernels
from tests.runner.kernels import prefers
from tests.watching import failures, stored

BEST = 5
ACCIDENTS = [FailureKind.COMPILER_CRASH, FailureKind.COMPILER_TIMEOUT, FailureKind.LAUNCH]
SHORTAGES = [FailureKind.MACHINE, FailureKind.LOST]


def launched(blocks=(1, 2, 3, 4, BEST, 6), n=5, **options):
    """The block that a new tuner launches."""
    out = torch.zeros(1)
    cachetune.autotune(kernels.blocks(*blocks), ["n"], **options)(kernels.mark)[(1,)](out, n)
    return int(out)


@pytest.fixture
def broken(simulated):
    """Maps blocks to the kind of failure that loading them is."""
    kinds, load = {}, simulated.load

    def faulty_load(build, *, trial=False):
        kind = kinds.get(build.variant.named_constants["BLOCK"])
        if kind is not None:
            raise ConfigFailure(kind, "a scripted failure")
        return load(build, trial=trial)

    simulated.load = faulty_load
    simulated.cost = lambda settings: 1.0 if settings["BLOCK"] == BEST else 2.0 * settings["BLOCK"]
    return kinds


@pytest.mark.parametrize("kind", ACCIDENTS + SHORTAGES)
def test_the_next_start_times_only_what_was_missing_and_the_leaders(broken, simulated, restart, kind):
    broken[BEST] = kind
    assert launched() == 1 and stored()[0].provisional
    broken.clear()
    assert launched() == 1, "a process that began before the search takes its winner"
    restart()
    for mode in ("strict", "frozen"):
        with cachetune.configure(mode=mode):
            assert launched() == 1
    simulated.timed.clear()
    assert launched() == BEST
    assert {config.kwargs["BLOCK"] for config in simulated.timed} == {1, 2, 3, BEST}
    assert not stored()[0].provisional and not failures()


def test_a_strategy_that_proposes_nothing_more_does_not_keep_the_missing_config_out(broken, restart):
    class Once:
        def propose(self, state):
            return [] if state.times else range(len(state.points))

    broken[BEST] = FailureKind.MACHINE
    assert launched(search=Once()) == 1
    broken.clear()
    restart()
    assert launched(search=Once()) == BEST


@pytest.mark.parametrize("kind", ACCIDENTS + SHORTAGES + [FailureKind.COMPILE])
def test_only_a_failure_that_can_be_the_configs_settles(broken, restart, counted, kind):
    broken[BEST] = kind
    for _ in range(STRIKES + 2):
        restart()
        assert [launched(), launched()] == [1, 1]
    expected = {FailureKind.COMPILE: 1, **dict.fromkeys(ACCIDENTS, STRIKES)}
    assert counted.searches == expected.get(kind, STRIKES + 2)
    assert stored()[0].provisional == (kind in SHORTAGES)


def test_a_settled_timeout_is_tried_again_under_a_higher_limit(broken, restart):
    broken[BEST] = FailureKind.COMPILER_TIMEOUT
    for _ in range(STRIKES):
        restart()
        launched()
    broken.clear()
    assert launched() == 1
    cachetune.configure(compile_timeout=1000)
    assert launched() == BEST


def store_as_the_first_release_did(failure):
    [tuning] = stored()
    trials = tuple(dataclasses.replace(t, failure=failure) if t.failure else t for t in tuning.trials)
    open_store().put_tuning(Tuning(tuning.key, tuning.winner, trials, tuning.decisions, tuning.created))


@pytest.mark.parametrize(
    ("kind", "reason", "winner"),
    [
        ("compiler_timeout", "the compile took over 300 s (compile_timeout)", BEST),
        ("compiler_crash", "the compiler's process died", BEST),
        ("compile", "it could not be sent to a worker: OSError(24, 'Too many open files')", BEST),
        ("compile", "OSError: [Errno 28] No space left on device", BEST),
        ("compile", "PTXASError: PTXAS error: `ptxas` failed with error code -9", BEST),
        ("compile", "MemoryError: std::bad_alloc", BEST),
        ("compile", "cancelled", BEST),
        ("launch", "it failed on another rank", BEST),
        ("compile", "PTXASError: PTXAS error: Internal Triton PTX codegen error", 1),
        ("front_end", "CompilationError: at 2:4:\n    # no OSError here\nCompileTimeAssertionFailure", 1),
    ],
)
def test_the_first_releases_settled_accidents_are_tried_again(broken, restart, kind, reason, winner):
    broken[BEST] = FailureKind.COMPILE
    launched()
    store_as_the_first_release_did(Failure(FailureKind(kind), reason))
    broken.clear()
    restart()
    assert launched() == winner


def test_an_accident_in_a_mount_settles_too(broken, restart, counted, fresh_store):
    broken[BEST] = FailureKind.COMPILER_CRASH
    launched()
    store_as_the_first_release_did(Failure(FailureKind.COMPILER_CRASH, "the compiler's process died"))
    cachetune.configure(mounts=[fresh_store.rename(fresh_store.with_name("mounted"))])
    counted.reset()
    for _ in range(STRIKES + 2):
        restart()
        launched()
    assert counted.searches == STRIKES


def test_the_new_fields_of_a_tuning_are_optional(broken):
    broken[BEST] = FailureKind.MACHINE
    launched()
    [tuning] = stored()
    fields = json.loads(entries.encode(tuning).split(b"\n")[3])
    older = {name: fields[name] for name in fields.keys() - {"times_hold", "strikes", "limits", "extents"}}
    assert not tuning.noisy and entries._build(Tuning, older, key=tuning.key).noisy


def raiser(error):
    def fail(*args, **kwargs):
        raise error

    return fail


_unused_blocks = itertools.count(7000, 2)
NO_FILES = OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (Worker, "run", NO_FILES),
        (Worker, "run", MemoryError()),
        (compiles.Compile, "_store", MemoryError()),
        (triton.compiler.ASTSource, "make_ir", NO_FILES),
    ],
)
def test_when_every_compile_fails_for_the_machine_a_later_call_tries_again(
    simulated, monkeypatch, owner, name, error
):
    first = next(_unused_blocks)
    simulated.compiles, simulated.cost = True, prefers(first + 1)
    with monkeypatch.context() as patch, pytest.raises(cachetune.NoViableConfigError, match="machine: "):
        patch.setattr(owner, name, raiser(error))
        launched((first, first + 1))
    assert not stored()
    assert launched((first, first + 1)) == first + 1 and not stored()[0].provisional


def test_a_process_that_can_start_no_thread_blames_no_config(simulated, monkeypatch):
    simulated.compiles, idle = True, Pool()
    for module in (builds, compiles):
        monkeypatch.setattr(module, "pool", lambda: idle)
    monkeypatch.setattr(threading.Thread, "start", raiser(RuntimeError("can't start new thread")))
    with pytest.raises(cachetune.NoViableConfigError, match="machine: no thread"):
        launched((1, 2))
    idle.close()
    assert cachetune.wait_for_compiles(0)


def test_a_timeout_is_waited_for_once_for_all_keys(simulated, monkeypatch):
    waits, run = [], pool()._run

    def run_or_time_out(task, worker):
        if task.job.options["num_warps"] != 8:
            return run(task, worker)
        waits.append(task.timeout)
        return Failure(FailureKind.COMPILER_TIMEOUT, "it took too long"), 0.0

    def call(n):
        configs = [triton.Config({"BLOCK": 1}, num_warps=warps) for warps in (4, 8)]
        cachetune.autotune(configs, ["n"])(kernels.mark)[(1,)](torch.zeros(1), n)

    monkeypatch.setattr(pool(), "_run", run_or_time_out)
    simulated.compiles = True
    for n in (5, 6, 7):
        call(n)
    assert waits == [300] and [tuning.provisional for tuning in stored()] == [True] * 3
    cachetune.configure(compile_timeout=400)
    call(5)
    assert waits == [300, 400]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (OSError(errno.ENOSPC, "full"), "machine"),
        (RuntimeError("Cannot find ptxas"), "machine"),
        (PermissionError(errno.EACCES, "ptxas"), "compiler_crash"),
        (MemoryError(), "compiler_crash"),
        (RuntimeError("PassManager::run failed"), "compile"),
    ],
)
def test_errors_in_a_worker_are_told_apart(monkeypatch, error, kind):
    monkeypatch.setattr(stages, "_compile", raiser(error))
    assert stages.run(None)[0].kind == kind


START = """
    import signal, sys, torch, triton, cachetune
    from tests import kernels
    from tests.doubles.simulated import SimulatedGpu
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    SimulatedGpu(lambda settings: settings["BLOCK"], compiles=True).plug_in()
    options = {0: "--no-such-option", 1: "--warn-on-spills", 2: None}
    configs = [triton.Config({"BLOCK": block, "ptx_options": text}) for block, text in options.items()]
    cachetune.autotune(configs, ["n"])(kernels.mark)[(1,)](out := torch.zeros(1), 5)
    print(int(out), cachetune.stats().compiles)
"""


def test_a_process_finds_the_config_whose_ptxas_was_killed_in_the_one_before(script, tmp_path):
    wrapper, ill = tmp_path / "ptxas", tmp_path / "ill"
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *--warn-on-spills*) test -e "{ill}" && kill -KILL $$;; esac\n'
        f'exec "{triton.knobs.nvidia.ptxas.path}" "$@"\n'
    )
    wrapper.chmod(0o755)
    ill.touch()
    assert script(START, TRITON_PTXAS_PATH=str(wrapper)).stdout.split() == ["2", "1"]
    assert {block: failure.kind for block, failure in failures().items()} == {
        0: "compile",
        1: "compiler_crash",
    }
    ill.unlink()
    assert script(START, TRITON_PTXAS_PATH=str(wrapper)).stdout.split() == ["1", "1"]
    assert list(failures()) == [0] and not stored()[0].provisional


def test_however_few_files_are_left_no_compile_is_blamed(script):
    text = """
        import contextlib, os, resource, cachetune
        from cachetune._triton import stages
        from cachetune.compiler.pool import Pool
        from tests import kernels

        jobs = []
        Pool._hire = lambda *args: None
        Pool._run = lambda pool, task, worker: jobs.append(task.job) or stages.run(task.job)
        meta = {"signature": {0: "*i32", 1: "i32"}}
        cachetune.cached_autotune(kernels.blocks(1), meta)(kernels.mark).precompile(90)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(10):
            outcome, _ = stages.run(jobs[0])
            print("compiled" if isinstance(outcome, stages.Output) else outcome.kind)
            os.close(held.pop())
    """
    assert set(script(text).stdout.split()) == {"machine", "compiled"}


def test_a_mounts_compile_timeout_is_waited_for_again_only_under_a_higher_limit(
    broken, restart, counted, fresh_store, tmp_path
):
    broken[BEST] = FailureKind.COMPILER_TIMEOUT
    launched()
    broken.clear()
    restart()
    cachetune.configure(dir=tmp_path / "container", mounts=[fresh_store])
    assert launched() == 1 and counted.searches == 1
    cachetune.configure(compile_timeout=1000)
    assert launched() == BEST
