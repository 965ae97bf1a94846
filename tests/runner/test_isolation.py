"""The isolated mode's process handling, on the stand-in driver."""

import json
import os
import pickle
import signal
import threading

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from cachetune._triton.kernel import Kernel
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.isolated import sandbox, snapshot
from cachetune.runner.isolated.runner import IsolatedRunner
from cachetune.runner.rules import Rules
from cachetune.runtime.launcher import Launcher
from tests.runner import kernels
from tests.runner.kernels import blocks, grid, tuned
from tests.watching import children, failures, has_ended, leftovers, stored, wait_until

CHILD = "tests.runner.faulty_child"


@pytest.fixture
def isolate(driver, monkeypatch, tmp_path):
    """`isolate(faults)` turns the mode on, and gives a function that lists the children's launches."""
    log = tmp_path / "launches"

    def turn_on(faults):
        monkeypatch.setattr(sandbox, "CHILD_MODULE", CHILD)
        monkeypatch.setenv("FAULTS", json.dumps(faults))
        monkeypatch.setenv("LAUNCHES", str(log))
        cachetune.configure(isolate=True, trial_timeout=2 if "hang" in faults.values() else None)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    return turn_on


def test_configs_that_crash_or_hang_cost_only_themselves(isolate, driver):
    launches = isolate({8: "crash", 4: "hang"})
    tuner, before, x = tuned(configs=blocks(16, 32, 64, 128)), driver.last.count, torch.zeros(128)
    tuner[grid](x, 128)
    assert tuner.best_config.kwargs == {"BLOCK": 64}
    assert driver.last.count == before + 1, "the caller launches nothing but the winner"
    found = failures()
    assert {block: failure.kind for block, failure in found.items()} == {16: "crash", 32: "hang"}
    assert all("isolated" in failure.reason for failure in found.values())
    assert "illegal memory access" in found[16].reason
    assert all(launch["tensors"]["x"]["data"] == [0] * 128 for launch in launches()), "each starts afresh"
    assert not x.any()
    pids = {launch["pid"] for launch in launches()}
    assert len(pids) == 3 and not pids & children()


def test_a_config_that_crashes_only_during_the_race_is_found(isolate):
    isolate({4: "crash later"})
    tuner = tuned(configs=blocks(32, 64))
    tuner[grid](torch.zeros(128), 128)
    assert tuner.best_config.kwargs == {"BLOCK": 64}
    assert failures()[32].kind == "crash"


def test_a_child_killed_from_outside_condemns_no_config_and_copies_keep_their_layout(isolate):
    launches = isolate({4: "killed once"})
    storage = torch.arange(400.0)
    x, out = storage[1:257:2], storage[3:131]
    tuner = tuned(kernels.double, [triton.Config({"BLOCK": size, "ERROR": 0}) for size in (32, 64)])
    tuner[grid](x, out, 128)
    assert tuner.best_config.kwargs["BLOCK"] == 32 and not failures()
    for launch in launches():
        ours, theirs = launch["tensors"]["x"], launch["tensors"]["out"]
        assert ours["address"] % 512 == x.data_ptr() % 512 and theirs["address"] - ours["address"] == 8
        assert (ours["strides"], ours["data"], theirs["data"]) == ([2], x.tolist(), out.tolist())


def test_with_hooks_the_child_screens_what_they_prepare_and_the_caller_times_the_rest(isolate, driver):
    launches = isolate({2: "crash"})
    driver.cost = kernels.prefers(128)
    tuner = tuned(configs=blocks(32, 128, 64, pre_hook=lambda values: values["x"].fill_(values["BLOCK"])))
    tuner[grid](torch.zeros(128), 128)
    assert [launch["tensors"]["x"]["data"][0] for launch in launches()] == [32, 128, 64]
    assert tuner.best_config.kwargs == {"BLOCK": 128} and list(failures()) == [64]


def test_ctrl_c_ends_a_hung_child_and_blames_no_config(isolate):
    launches, main = isolate({4: "hang"}), threading.get_ident()
    cachetune.configure(trial_timeout=300)
    threading.Thread(target=lambda: wait_until(launches) or signal.pthread_kill(main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        tuned(configs=blocks(32, 64))[grid](torch.zeros(128), 128)
    assert has_ended(launches()[0]["pid"]) and not leftovers() and not stored("incidents")


def test_a_kernel_that_follows_loaded_addresses_is_timed_here_with_a_warning(isolate, warned, counted):
    launches, x = isolate({}), torch.zeros(128)
    tuner = tuned(kernels.increment_through_table, blocks(32, 64), restore_value=["target"])
    tuner[grid](torch.tensor([x.data_ptr()]), x, 128)
    assert counted.searches == 1 and not launches()
    assert ["without isolation" in message for message in warned()] == [True]


def test_a_child_that_cannot_start_leaves_the_trials_here_with_a_warning(
    isolate, monkeypatch, warned, counted
):
    isolate({})
    monkeypatch.setattr(sandbox, "CHILD_MODULE", "tests.runner.absent")
    tuned(configs=blocks(32, 64))[grid](torch.zeros(128), 128)
    assert counted.searches == 1 and not failures()
    assert ["No module named" in message for message in warned()] == [True]


def test_descriptors_and_tuples_arrive_with_their_data(driver, tmp_path):
    base = torch.arange(64.0).reshape(8, 8)
    values = {"tile": TensorDescriptor.from_tensor(base, [4, 4]), "pair": (base[2], 7, torch.empty(0))}
    binary = cachetune.core.records.Binary(None, "", {}, b"", cachetune.core.records.Access(), 0.0)
    launch = snapshot.PortableLaunch(binary, None, (1, 1, 1), values)
    with open(tmp_path / "image", "w+b") as image:
        sent = pickle.loads(pickle.dumps(snapshot.capture({"only": launch}, driver.device, image.fileno())))
        memory = snapshot.Memory(sent, driver, image.fileno())
    tile, (row, seven, empty) = map(memory.place, sent.launches["only"].values.values())
    assert (
        torch.equal(tile.base, base)
        and tile.block_shape == [4, 4]
        and tile.base.data_ptr() != base.data_ptr()
    )
    assert (row.data_ptr(), seven, empty.numel()) == (tile.base[2].data_ptr(), 7, 0)


def test_the_child_dies_with_its_parent_and_never_runs_the_main_module(isolate, script, tmp_path):
    launches = isolate({4: "hang"})
    parent = script.start(
        f"""
        open("started", "a").write("once ")
        import torch
        from cachetune.runner.isolated import sandbox
        from tests.doubles.driver import DriverGpu
        from tests.runner.kernels import blocks, grid, tuned

        DriverGpu().plug_in()
        sandbox.CHILD_MODULE = {CHILD!r}
        tuned(configs=blocks(32, 64))[grid](torch.zeros(128), 128)
        """,
        CACHETUNE_ISOLATE="1",
    )
    wait_until(launches)
    os.kill(parent.pid, signal.SIGKILL)
    script.finish(parent, check=False)
    wait_until(lambda: has_ended(launches()[0]["pid"]))
    assert (tmp_path / "started").read_text() == "once "


def test_candidates_that_a_runner_loaded_itself_can_be_isolated(isolate, driver):
    launches = isolate({8: "crash"})
    launcher = Launcher(Kernel(kernels.increment), on_miss=pytest.fail)
    runner = IsolatedRunner(
        launcher, launcher.binder.bind((torch.zeros(128), 128), {}, grid), driver, Rules()
    )
    candidates = [runner.load(str(config.kwargs["BLOCK"]), config) for config in blocks(16, 64)]
    assert runner.run(candidates, CrashLog(None, None)).winner.name == "64"
    assert candidates[0].failure.kind == "crash" and launches()
