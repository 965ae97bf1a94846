import gc
import weakref

import pytest
import torch

import cachetune
from cachetune.runner import ranks
from tests.runner.kernels import check_increment, grid, increment_through_table, tuned
from tests.watching import stored


def full(*args, **kwargs):
    raise MemoryError("nothing fits")


def test_backups_move_to_the_host_when_the_device_is_full(simulated, counted):
    simulated.allocate, seen = full, []
    simulated.on_launch = lambda program, values: seen.append(float(values["x"][0]))
    check_increment(tuned())
    assert counted.searches == 1 and len(seen) > 3 and set(seen) == {0.0}


def test_without_room_to_time_a_stand_in_runs_and_a_later_call_searches(simulated, counted, warned):
    simulated.clock, tuner = full, tuned()
    check_increment(tuner)
    assert counted.stand_ins == 1 and not stored()
    assert ["no memory" in message for message in warned()] == [True]
    del simulated.clock
    check_increment(tuner)
    assert counted.searches == 1 and len(stored()) == 1


def test_running_out_of_memory_in_a_trial_blames_no_config(simulated):
    def on_launch(program, values):
        if len(simulated.launched) == 2:
            raise RuntimeError("CUDA error: out of memory")

    simulated.allocate, simulated.on_launch = full, on_launch
    check_increment(tuned())
    assert not stored() and not stored("incidents")


@pytest.mark.parametrize("verify", [False, True])
def test_copies_are_freed_at_once(simulated, verify):
    allocate, made = simulated.allocate, []

    def watched(size):
        made.append(weakref.ref((memory := allocate(size)).untyped_storage()))
        return memory

    simulated.allocate, simulated.executes = watched, False
    simulated.on_launch = lambda program, values: simulated.launched.clear()
    gc.disable()
    try:
        (tuner := tuned(verify=verify))[grid](torch.zeros(100), 100)
        assert tuner.best_config and made and not any(storage() is not None for storage in made)
    finally:
        gc.enable()


def test_a_write_beyond_a_view_is_undone_too(simulated):
    storage = torch.zeros(100)
    tuned()[grid](storage[:10], 100)
    assert storage.eq(1).all()


def through_table(tuner):
    x = torch.zeros(100)
    tuner[grid](torch.tensor([x.data_ptr()]), x, 100)
    return x


def test_a_kernel_that_writes_through_loaded_pointers_is_not_timed(simulated, warned):
    tuner = tuned(increment_through_table)
    assert through_table(tuner).eq(1).all() and through_table(tuner).eq(1).all()
    assert not stored() and ["cachetune.declare" in message for message in warned()] == [True]


def test_it_is_timed_once_its_target_is_named(simulated, counted):
    assert through_table(tuned(increment_through_table, restore_value=["target"])).eq(1).all()
    assert counted.searches == 1


def test_naming_only_the_table_is_not_enough(simulated, counted):
    assert through_table(tuned(increment_through_table, restore_value=["table"])).eq(1).all()
    assert counted.searches == 0


def test_it_is_timed_once_declared_repeatable(simulated, counted, monkeypatch):
    monkeypatch.setattr(ranks, "_declared", weakref.WeakKeyDictionary())
    through_table(tuner := tuned(increment_through_table))
    cachetune.declare(tuner, repeatable=True)
    assert through_table(tuner).eq(1).all()
    assert counted.searches == 1
