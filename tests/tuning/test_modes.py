import threading

import pytest
import torch

import cachetune
from cachetune import CacheMissError, autotune, configure
from cachetune.compiler.pool import pool
from cachetune.compiler.schedule import Priority
from tests import kernels
from tests.decorators.test_autotune import marked
from tests.kernels import blocks


def tuner(**options):
    return autotune(blocks(1, 2, 3), ["n"], **options)(kernels.mark)


def tune_for(gpu, winners):
    for n, block in winners.items():
        gpu.cost = lambda settings, block=block: 1 + abs(settings["BLOCK"] - block)
        assert marked(tuner(), n) == block


def test_frozen_takes_the_nearest_winner_else_the_first_that_runs(simulated, counted):
    with configure(mode="frozen"):
        kernel = autotune(blocks(24, 32, 16), [])(kernels.bump)
        kernel[(1,)](torch.zeros(16), 16)
    assert kernel.best_config.kwargs == {"BLOCK": 32} and counted.searches == 0
    tune_for(simulated, {100: 2, 10000: 3})
    with configure(mode="frozen"):
        kernel = tuner()
        assert [marked(kernel, n) for n in (100, 1, 900, 1100, 10**6)] == [2, 2, 2, 3, 3]
    assert counted.searches == 2
    assert marked(kernel, 1) == 3 and counted.searches == 3


def test_strict_says_why_it_missed_and_runs_what_is_stored(simulated, monkeypatch):
    simulated.compiles = True
    tune_for(simulated, {100: 2})
    configure(mode="strict")
    assert marked(tuner(), 100) == 2
    with pytest.raises(CacheMissError, match=r"no stored winner.*key\.n"):
        marked(tuner(), 101)
    with pytest.raises(CacheMissError, match="list of configs has changed"):
        marked(autotune(blocks(1, 2, 4), ["n"])(kernels.mark), 100)
    with pytest.raises(CacheMissError, match=r"no stored binary.*attributes"):
        tuner()[(1,)](torch.zeros(2, dtype=torch.int32)[1:], 100)
    simulated.name = "another model"
    with pytest.raises(CacheMissError, match="gpu"):
        marked(tuner(), 100)


def test_background_waits_for_one_compile_and_races_in_a_later_call(simulated, counted, monkeypatch):
    simulated.compiles, simulated.cost = True, lambda settings: 1 / settings["BLOCK"]
    gate, run = threading.Event(), pool()._run
    monkeypatch.setattr(
        pool(),
        "_run",
        lambda task, worker: (task.priority is Priority.URGENT or gate.wait(60)) and run(task, worker),
    )
    configure(mode="background", jobs=1)
    first, second, x = tuner(), autotune(blocks(16, 32), [])(kernels.bump), torch.zeros(16)
    try:
        for _ in range(2):
            assert marked(first) == 1
            second[(1,)](x, 16)
        assert (counted.compiles, counted.searches, cachetune.wait_for_compiles(timeout=0.01)) == (
            2,
            0,
            False,
        )
    finally:
        gate.set()
    assert cachetune.wait_for_compiles() and (counted.compiles, counted.searches) == (5, 0)
    second[(1,)](x, 16)
    assert (marked(first), counted.searches, x[0]) == (3, 2, 3)
    assert marked(first, 101) == 3 and counted.searches == 2


def test_a_miss_during_capture_neither_waits_nor_times_nor_stores(simulated, counted):
    simulated.is_capturing, simulated.cost, kernel = True, lambda settings: 1 / settings["BLOCK"], tuner()
    assert [marked(kernel), marked(kernel)] == [1, 1] and (simulated.drains, simulated.timed) == (0, [])
    with configure(mode="strict"), pytest.raises(CacheMissError):
        marked(tuner())
    simulated.is_capturing = False
    assert marked(kernel) == 3 and counted.searches == 1


def test_times_taken_under_a_profiler_are_not_stored(simulated, counted):
    kernel = tuner()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        marked(kernel), marked(kernel)
    assert counted.searches == 1
    marked(kernel), marked(tuner())
    assert (counted.searches, counted.store_hits) == (2, 1)


def test_a_child_forked_during_background_compiles_tunes_for_itself(script):
    text = """
        import os, torch, cachetune
        from cachetune.compiler.pool import pool
        from cachetune.compiler.schedule import Priority
        from tests import kernels
        from tests.doubles.simulated import SimulatedGpu
        SimulatedGpu(compiles=True).plug_in()
        cachetune.configure(mode="background")
        pool()._next = lambda: next((each for each in pool()._queue if each.priority > Priority.NORMAL), None)
        launch = cachetune.autotune(kernels.blocks(1, 2), [])(kernels.mark)[(1,)]
        launch(torch.zeros(1), 5)
        if os.fork() == 0:
            launch(torch.zeros(1), 5)
            print(cachetune.stats().searches, flush=True)
            os._exit(0)
        os.wait()
    """
    assert script(text, CUDA_VISIBLE_DEVICES="").stdout == "1\n"


def test_a_winner_for_an_older_list_does_not_hide_a_mounted_one(simulated, tmp_path, counted):
    marked(autotune(blocks(1, 2), ["n"])(kernels.mark), 100)
    with configure(dir=tmp_path / "shipped"):
        tune_for(simulated, {100: 3})
    counted.reset()
    with configure(mounts=[tmp_path / "shipped"], mode="strict"):
        assert marked(tuner(), 100) == 3 and counted.searches == 0
