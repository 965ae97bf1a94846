"""Searches whose binaries come at different times: races in parts, and the staged search."""

import threading
import time

import pytest
import torch
import triton

import cachetune
from cachetune import autotune, configure
from cachetune.compiler.compiles import compiles
from cachetune.compiler.pool import pool
from cachetune.compiler.schedule import Priority
from cachetune.runner.runner import Runner
from tests import kernels
from tests.decorators.test_autotune import marked
from tests.kernels import blocks
from tests.watching import stored

STAGED = [config for stages in (2, 3, 4) for config in blocks(1, 2, 4, 8, num_stages=stages)]


def by_block_and_stages(settings):
    return 1 / settings["BLOCK"] + 0.01 * settings["num_stages"]


def timed(gpu):
    return {(config.kwargs["BLOCK"], config.num_stages) for config in gpu.timed}


@pytest.fixture
def held(simulated, monkeypatch):
    """A compile of BLOCK=64 does not begin its work until `held.set()`."""
    simulated.compiles, gate, run = True, threading.Event(), pool()._run

    def run_later(task, worker):
        task.started = time.monotonic()
        while "arith.constant 64 " in task.job.text and not (task.cancelled or gate.wait(0.02)):
            pass
        return run(task, worker)

    monkeypatch.setattr(pool(), "_run", run_later)
    configure(jobs=3)
    yield gate
    gate.set()
    assert cachetune.wait_for_compiles(200)


def launch(tuned):
    out = torch.zeros(1)
    tuned[(1,)](out, 5)
    return out.item()


@pytest.mark.parametrize("winner", [2, 64])
def test_what_is_ready_races_while_the_rest_compiles(simulated, held, winner):
    """The clock is ten times slower in the last race, and the earlier times follow it."""

    def cost(settings):
        return (1 if settings["BLOCK"] == winner else 1 + settings["BLOCK"]) * (10 if last.is_set() else 1)

    def on_launch(program, values):
        if values["BLOCK"] == 64:
            last.set()
        if {1, 2, 4} <= {each["BLOCK"] for each in simulated.launched}:
            held.set()

    last, simulated.cost, simulated.on_launch = threading.Event(), cost, on_launch
    assert launch(autotune(blocks(1, 2, 4, 64), [])(kernels.mark)) == winner
    [tuning] = stored()
    times = {trial.params["BLOCK"]: trial.ms for trial in tuning.trials}
    assert times == pytest.approx(
        {block: 10 if block == winner else 10 + 10 * block for block in (1, 2, 4, 64)}
    )


def test_an_output_check_sees_the_whole_batch_at_once(simulated, held, monkeypatch):
    batches, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, batch, *rest: batches.append(len(batch)) or run(self, batch, *rest)
    )
    threading.Timer(3, held.set).start()
    tuned = autotune(blocks(1, 2, 4, 64), [], verify=lambda **values: {})(kernels.mark)
    monkeypatch.setattr(Runner, "_output_check", lambda self, written: None)
    launch(tuned)
    assert batches == [4]


def test_a_staged_search_does_not_wait_for_a_straggler_whose_neighbour_has_lost(simulated, held, counted):
    simulated.cost = lambda settings: settings["BLOCK"]
    assert launch(autotune(blocks(1, 2, 64), [], search="staged")(kernels.mark)) == 1
    assert not compiles().pending and counted.compiles == 2
    assert (
        launch(autotune(blocks(1, 2, 64), [], search="staged")(kernels.mark)) == 1 and counted.searches == 1
    )


def test_the_setting_steers_tuners_that_name_no_search(simulated):
    simulated.cost = by_block_and_stages
    configure(search="staged", jobs=2)
    cachetune.install()
    try:
        tuned = triton.autotune(STAGED, [])(kernels.mark)
        assert launch(tuned) == 8 and tuned.best_config.num_stages == 2
    finally:
        cachetune.uninstall()
    assert timed(simulated) == {(1, 3), (2, 3)} | {
        (block, stages) for block in (4, 8) for stages in (2, 3, 4)
    }
    marked(autotune(STAGED, ["n"], search="exhaustive")(kernels.mark))
    assert len(timed(simulated)) == 12


def test_a_staged_winner_serves_where_nothing_may_search_and_an_exhaustive_one_serves_all(simulated, counted):
    simulated.cost, tuned = by_block_and_stages, autotune(STAGED, [])(kernels.mark)
    with configure(search="staged", jobs=2):
        launch(tuned)
    with configure(mode="strict"):
        assert launch(autotune(STAGED, [])(kernels.mark)) == 8
    assert (counted.searches, len(timed(simulated))) == (1, 8)
    launch(tuned)
    assert (counted.searches, len(timed(simulated))) == (2, 12)
    with configure(search="model_guided"):
        launch(autotune(STAGED, [])(kernels.mark))
    assert counted.searches == 2


@pytest.mark.parametrize("other", ["dtype", "gpu", "source"])
def test_it_starts_from_what_won_elsewhere(simulated, other):
    simulated.cost = by_block_and_stages
    configure(search="staged", jobs=2)
    launch(autotune(STAGED, [])(kernels.mark))
    simulated.timed.clear()
    simulated.name += "x" * (other == "gpu")

    @triton.jit
    def mark(out, n, BLOCK: triton.language.constexpr):
        triton.language.store(out, BLOCK + 1)

    tuned = autotune(STAGED, [])(mark if other == "source" else kernels.mark)
    tuned[(1,)](torch.zeros(1, dtype=torch.float16 if other == "dtype" else torch.float32), 5)
    assert {(1, 2), (2, 2)} <= timed(simulated) and (1, 3) not in timed(simulated)


def test_background_compiles_the_tiles_then_the_leaders_and_no_call_waits_for_a_stage(
    simulated, counted, monkeypatch
):
    simulated.compiles, simulated.cost = True, by_block_and_stages
    configure(mode="background", search="staged", jobs=2)
    gate, run = threading.Semaphore(0), pool()._run
    monkeypatch.setattr(
        pool(),
        "_run",
        lambda task, worker: (
            (task.priority is Priority.URGENT or gate.acquire(timeout=100)) and run(task, worker)
        ),
    )
    configs = sorted(STAGED, key=lambda config: config.num_stages != 3)
    tuned, seen = autotune(configs, [])(kernels.mark), []
    for _ in range(3):
        seen.append((launch(tuned), len(compiles().pending), counted.searches))
        for _ in range(seen[-1][1]):
            gate.release()
        assert cachetune.wait_for_compiles(200)
    assert seen == [(1, 3, 0), (8, 4, 0), (8, 0, 1)] and counted.compiles == 8


def test_a_prepared_search_withdraws_the_compiles_that_it_did_not_need(simulated, held):
    simulated.cost = lambda settings: settings["BLOCK"]
    tuned = autotune([*blocks(1, 2, 4), *blocks(1, 64, num_stages=2)], [], search="staged")(kernels.mark)
    assert cachetune.prepare(launch, tuned).calls == 1 and compiles().pending
    assert launch(tuned) == 1 and not compiles().pending


def test_an_unknown_search_is_refused_by_name():
    with pytest.raises(ValueError, match="search must be one of exhaustive, staged"):
        configure(search="quick")
