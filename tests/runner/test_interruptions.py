"""Ctrl-C, kills, forks, and configs that take the device down."""

import os
import pty
import re
import select
import signal
import threading
import time

import pytest
import torch
import triton

import cachetune
from cachetune.core import events
from cachetune.tuning import lookup
from tests.runner.kernels import blocks, check_increment, double, grid, prefers, tuned
from tests.watching import children, exit_code, failures, has_ended, leftovers, stored, wait_until


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def check_interrupted(tuner):
    x = torch.zeros(100)
    with pytest.raises(KeyboardInterrupt):
        tuner[grid](x, 100)
    assert not x.any() and not leftovers() and not stored() and not stored("incidents")


def test_ctrl_c_while_compiling_leaves_no_worker_and_no_lock(simulated, fork):
    def interrupt_once_workers_run(event):
        if isinstance(event, events.SearchAdvanced) and len(children()) > 1:
            ctrl_c()

    def run():
        cachetune.configure(jobs=1)
        simulated.compiles, tuner = True, tuned(configs=blocks(32, 64, 128, 256, 512, 1024, 2048, 4096))
        stop = events.subscribe(interrupt_once_workers_run)
        check_interrupted(tuner)
        wait_until(lambda: not children(), seconds=10)  # idle workers would stay for longer
        stop()
        check_increment(tuner)
        assert not failures()

    assert exit_code(fork(run)) == 0


@pytest.mark.parametrize("launch", [2, 5], ids=["first launches", "race"])
@pytest.mark.parametrize("room", [True, False], ids=["on copies", "in place"])
def test_ctrl_c_during_trials_restores_the_tensors(simulated, launch, room):
    def allocate(size):
        raise MemoryError

    def on_launch(program, values):
        if len(simulated.launched) == launch:
            values["x"].add_(7)
            ctrl_c()

    simulated.on_launch = on_launch
    if not room:
        simulated.allocate = allocate
    check_interrupted(tuner := tuned())
    check_increment(tuner)
    assert not failures()


def test_ctrl_c_waits_for_the_running_kernel_before_it_restores(simulated):
    waits = []
    simulated.settle = lambda timeout: waits.append(timeout) or len(waits) > 1 or ctrl_c()
    check_interrupted(tuned())
    assert len(waits) == 2 and not simulated.stuck


@pytest.mark.parametrize("kind", ["crash", "hang"])
def test_a_config_that_takes_the_device_down_is_named_and_then_skipped(simulated, warned, kind):
    def settle(timeout):
        if simulated.launched[-1]["BLOCK"] == 64 and kind == "crash":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return simulated.launched[-1]["BLOCK"] != 64

    simulated.settle, simulated.cost = settle, prefers(64)
    with pytest.raises(cachetune.CachetuneError, match=r"BLOCK=64.*took the GPU down"):
        check_increment(tuned())
    assert not stored() and not leftovers()
    simulated.stuck, simulated.launched = False, []
    check_increment(tuned())
    assert 64 not in {values["BLOCK"] for values in simulated.launched}
    assert failures()[64].kind == kind and ["skipping" in message for message in warned()] == [True]


@pytest.fixture
def killed_in(simulated, fork):
    """Kills a search during the first launch of the config with this block."""

    def search(block):
        simulated.on_launch = lambda _, values: (
            values["BLOCK"] == block and os.kill(os.getpid(), signal.SIGKILL)
        )
        check_increment(tuned())

    return lambda block: exit_code(fork(search, block)) == -signal.SIGKILL


def test_a_plain_kill_does_not_condemn_a_config(simulated, killed_in, warned, monkeypatch):
    simulated.cost = prefers(64)
    assert killed_in(64)
    check_increment(tuned())
    assert failures()[64].kind == "suspect" and stored()[0].provisional and "skipping" in warned()[0]
    monkeypatch.setattr(lookup, "PROVISIONAL_SECONDS", 0)
    check_increment(tuner := tuned())
    assert tuner.best_config.kwargs == {"BLOCK": 64}
    assert not failures() and not stored()[0].provisional and not stored("incidents")


def test_a_config_that_ends_two_processes_stays_out(simulated, killed_in, monkeypatch):
    monkeypatch.setattr(lookup, "PROVISIONAL_SECONDS", 0)
    assert killed_in(64)
    check_increment(tuned())
    assert killed_in(64)
    check_increment(tuned())
    assert failures()[64].kind == "hang" and not stored()[0].provisional


@pytest.fixture
def terminal():
    """The path of a terminal, and the descriptor from which to read what it shows."""
    ours, theirs = pty.openpty()
    yield os.ttyname(theirs), ours
    os.close(ours)
    os.close(theirs)


def wait_for_text(descriptor, pattern):
    shown = bytearray()

    def has_appeared():
        readable, _, _ = select.select([descriptor], [], [], 0)
        if readable:
            shown.extend(os.read(descriptor, 2**16))
        return re.search(pattern, shown.decode(errors="replace"))

    wait_until(has_appeared)


@pytest.mark.parametrize(("output", "count", "done"), [("terminal", 40, 20), ("log", 5, 2)])
def test_a_killed_search_showed_progress_and_its_compiles_are_kept(
    simulated, script, counted, terminal, output, count, done
):
    path, screen = terminal
    killed = script.start(
        f"""
        import os, threading, torch, triton
        from cachetune.core import events
        from tests.doubles.simulated import SimulatedGpu
        from tests.runner.kernels import double, grid, tuned

        def stall(event):
            if isinstance(event, events.CompileFinished):
                compiled.append(event.started.constants["ERROR"])
                if len(compiled) == {done}:
                    print(*compiled, flush=True)
                    threading.Event().wait()

        if {output == "terminal"}:
            os.dup2(os.open({path!r}, os.O_WRONLY | os.O_NOCTTY), 2)
        compiled = []
        SimulatedGpu(compiles=True).plug_in()
        events.subscribe(stall)
        configs = [triton.Config(dict(BLOCK=128, ERROR=number)) for number in range({count})]
        tuned(double, configs)[grid](torch.zeros(100), torch.zeros(100), 100)
        """,
        CACHETUNE_JOBS="1",
        TERM="xterm",
        COLUMNS="120",
    )
    try:
        kept = [int(word) for word in killed.stdout.readline().split()]
        assert len(kept) == done
        if output == "terminal":
            # The compile in which it is stalled counts as left, and the display may be one behind.
            wait_for_text(
                screen,
                rf"({count - done + 1}|{count - done + 2}) compile\(s\) left.*compiling double \(n=100\)",
            )
        else:
            wait_for_text(killed.stderr.fileno(), rf"tuning double \(n=100\): {count} configs")
        workers = children(killed.pid)
    finally:
        killed.kill()
    script.finish(killed, check=False)
    wait_until(lambda: workers and all(map(has_ended, workers)))

    simulated.compiles = True
    simulated.executes = False
    simulated.cost = lambda settings: 1.0 if settings["ERROR"] == kept[-1] else 2.0
    configs = [triton.Config({"BLOCK": 128, "ERROR": number}) for number in range(count)]
    restarted = tuned(double, configs)
    heard = []
    stop = events.subscribe(heard.append)
    try:
        restarted[grid](torch.zeros(100), torch.zeros(100), 100)
    finally:
        stop()
    redone = [event.constants["ERROR"] for event in heard if isinstance(event, events.CompileStarted)]
    assert sorted(kept + redone) == list(range(count))
    assert (counted.compiles, counted.configs_timed, counted.searches) == (count - done, count, 1)
    assert restarted.best_config is configs[kept[-1]]


def test_a_fork_uses_and_extends_what_its_parent_tuned(simulated, fork, counted):
    simulated.compiles, tuner = True, tuned(configs=blocks(32, 64))
    check_increment(tuner, 100)

    def child():
        check_increment(tuner, 100)
        assert cachetune.stats().searches == 0
        check_increment(tuner, 160)  # another specialization, so it compiles
        assert (cachetune.stats().searches, cachetune.stats().compiles) == (1, 2)

    assert exit_code(fork(child)) == 0
    check_increment(tuner, 160)
    check_increment(tuner, 1)
    assert (counted.searches, counted.compiles) == (2, 4)


def test_a_fork_made_during_a_search_does_not_keep_its_lock(simulated, fork, fresh_store, counted):
    def fork_and_die(settings):
        if os.fork() == 0:
            wait_until(stored, seconds=30)
            os._exit(0)
        os._exit(0)

    def parent():
        simulated.cost = fork_and_die
        check_increment(tuned())

    process = fork(parent)
    wait_until(lambda: has_ended(process.pid))
    cachetune.configure(lock_timeout=5)
    check_increment(tuned())
    assert counted.searches == 1


def test_a_fork_made_while_another_thread_launches_can_launch(simulated, fork):
    def launch():
        while not done.is_set():
            check_increment(tuner)

    def forked():
        time.sleep(0.01)
        (process := fork(check_increment, tuner, 101)).join(20)
        return process.exitcode

    tuner, done = tuned(), threading.Event()
    check_increment(tuner)
    (thread := threading.Thread(target=launch)).start()
    try:
        assert all(forked() == 0 for _ in range(5))
    finally:
        done.set()
        thread.join()
