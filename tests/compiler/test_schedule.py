import random

import pytest
import torch

import cachetune
from cachetune.compiler import builds
from cachetune.compiler.compiles import ForSearch, compiles
from cachetune.compiler.pool import CANCELLED, Pool, pool
from cachetune.compiler.schedule import Priority, Schedule, Task
from cachetune.core import Failure, FailureKind, costs, settings
from tests import kernels
from tests._triton.test_compiles import F32, variant
from tests.compiler.test_builds import gate as gate, submit
from tests.watching import wait_until

CRASH = Failure(FailureKind.COMPILER_CRASH, "it died")


def task(priority, seconds=0.1, rank=0):
    return Task(None, 1.0, print, seconds, priority, rank)


def test_awaited_compiles_go_first_then_long_ones_then_the_programs_order_then_speculation():
    ordered = [
        task(Priority.URGENT),
        task(Priority.NORMAL),
        task(Priority.AHEAD, 9.0),
        task(Priority.AHEAD, 2.0),
        task(Priority.AHEAD, 0.1),
        task(Priority.SPECULATIVE, 0.1, rank=0),
        task(Priority.SPECULATIVE, 9.0, rank=1),
    ]
    for seed in range(20):
        schedule = Schedule()
        for each in random.Random(seed).sample(ordered, len(ordered)):
            schedule.add(each)
        schedule.add(later := task(Priority.AHEAD, 0.5))
        assert list(schedule) == [*ordered[:5], later, *ordered[5:]]
        assert [schedule.count_from(priority) for priority in Priority] == [8, 6, 2, 1]
        assert schedule.discard(later) and not schedule.discard(later) and list(schedule) == ordered


def test_the_estimate_grows_with_the_work_of_each_thread():
    small, large = (
        f"%0 = tt.dot %a, %b : tensor<{n}x{n}xf16> -> tensor<{n}x{n}xf32>\n" * 9 for n in (16, 256)
    )
    seconds = [
        costs.compile_seconds(costs.code_size(text), warps) for text in (small, large) for warps in (8, 1)
    ]
    assert seconds == sorted(set(seconds))


@pytest.fixture
def slow_ptxas(tmp_path, monkeypatch):
    """With the option `-O2` it notes its start, and waits for the file `go`."""
    import triton

    wrapper, real = tmp_path / "ptxas", triton.knobs.nvidia.ptxas.path
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *-O2*) echo >> "{tmp_path}/starts"\n'
        f'while [ ! -e "{tmp_path}/go" ]; do sleep 0.05; done;; esac\nexec "{real}" "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(wrapper))
    cachetune.configure(jobs=1)
    yield tmp_path
    (tmp_path / "go").touch()
    assert cachetune.wait_for_compiles(200)


def submit_slow(priority):
    slow = variant(kernels.mark, F32, 5, 7, ptx_options="-O2")
    return builds.submit(slow, "slow", settings.current(), priority)


def test_speculation_gives_up_its_worker_and_starts_again_afterwards(slow_ptxas):
    speculative = submit_slow(Priority.SPECULATIVE)
    wait_until((slow_ptxas / "starts").exists)
    needed = submit(1001, Priority.AHEAD)
    needed.wait()
    assert needed.outcome.code and speculative.outcome is None
    wait_until(lambda: (slow_ptxas / "starts").read_text() == "\n\n")
    (slow_ptxas / "go").touch()
    assert speculative.binary().code


def test_once_a_call_has_waited_for_it_it_keeps_its_worker(slow_ptxas):
    speculative = submit_slow(Priority.SPECULATIVE)
    wait_until((slow_ptxas / "starts").exists)
    submit_slow(Priority.NORMAL).cancel()
    needed = submit(1001)
    (slow_ptxas / "go").touch()
    assert needed.binary().code and speculative.outcome.code and (slow_ptxas / "starts").read_text() == "\n"


def test_a_winner_withdraws_its_rivals_and_no_other_keys(gate, counted):
    queued = {name: submit(1001 + place) for place, name in enumerate(["loser", "winner", "other"])}
    for name, build in queued.items():
        build.detach(ForSearch("b" if name == "other" else "a", name), Priority.SPECULATIVE)
    assert compiles().backlog(1).left == 1
    compiles().withdraw("a", "winner")
    assert queued["loser"].outcome == CANCELLED and compiles().backlog(1).left == 2
    gate.set()
    assert queued["winner"].binary().code and queued["other"].binary().code


def test_a_second_call_of_a_key_lowers_no_claim(gate):
    for priority in (Priority.AHEAD, Priority.SPECULATIVE):
        submit(1001, priority).detach(ForSearch("a", "config"), priority)
    assert compiles().backlog(1).left == 2


@pytest.fixture
def twins(monkeypatch):
    """Three running tasks with one TTGIR, in a pool without threads, and the list of those finished."""
    made, finished = Pool(), []
    monkeypatch.setattr(made, "_add_thread", lambda patience: False)
    tasks = [Task(None, 1.0, lambda outcome, ms, n=n: finished.append((n, outcome))) for n in range(3)]
    made._running = dict.fromkeys(tasks)
    assert [made._join_twin(each, "ttgir") for each in tasks] == [False, True, True]
    return made, tasks, finished


def test_a_twin_that_is_cancelled_as_it_joins_is_finished_once(twins):
    made, (first, cancelled, other), finished = twins
    made.cancel([cancelled])
    made._settle(cancelled, CRASH, 0.0)
    made._settle(other, None, 0.0)
    made._settle(first, "binary", 0.0)
    assert finished == [(1, CANCELLED), (0, "binary"), (2, "binary")]


def test_twins_outlive_a_first_that_crashes_and_is_withdrawn(twins):
    made, (first, early, late), finished = twins
    made._settle(early, None, 0.0)
    made._settle(first, CRASH, 0.0)
    made._settle(late, None, 0.0)
    made.cancel([first])
    assert finished == [(0, CANCELLED)] and list(made._queue) == [early, late]


@pytest.mark.parametrize(
    ("changes", "starts"),
    [({}, True), ({"mode": "sealed"}, False), ({"backend": "interpreter"}, False), ({"dir": "warm"}, False)],
)
def test_install_starts_the_pool_if_the_first_call_is_sure_to_compile(monkeypatch, tmp_path, changes, starts):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.chdir(tmp_path)
    with cachetune.configure(dir="warm"):
        submit(1001).wait()
    pool().close()
    cachetune.configure(**changes)
    cachetune.install()
    cachetune.uninstall()
    assert (pool()._template is not None) == starts
    assert not starts or submit(1002).binary().code
