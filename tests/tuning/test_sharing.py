"""Threads and processes that share a key, a store or a device."""

import itertools
import os
import signal
import time
import types

import pytest
import torch

import cachetune
from cachetune.runtime.backends import gpu
from cachetune.store import locks
from cachetune.tuning import lookup
from tests.runner.kernels import blocks, check_increment, grid, prefers, tuned
from tests.watching import exit_code, failures, leftovers, stored, together, wait_until


@pytest.mark.parametrize("keys", [1, 4, 8])
def test_threads_get_their_own_results_from_one_search_per_key(simulated, counted, keys):
    tuner = tuned()
    together(8, lambda number: check_increment(tuner, 100 + number % keys, start=1000 * number))
    assert counted.searches == len(stored()) == keys
    assert counted.stand_ins == 0 and not leftovers()


@pytest.fixture
def holder(simulated, fork, tmp_path):
    """A process that is stuck in the middle of its race, and so holds the key's lock."""

    def hold():
        simulated.cost = lambda settings: (tmp_path / "racing").touch() or time.sleep(600)
        check_increment(tuned())

    process = fork(hold)
    wait_until((tmp_path / "racing").exists)
    return process


def test_a_waiter_goes_on_when_the_holder_is_killed(holder, counted, warned, monkeypatch):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 3600)
    together(2, lambda number: time.sleep(0.3) or holder.kill() if number else check_increment(tuned()))
    assert counted.searches == 1 and not warned() and not leftovers()
    assert not failures() and not stored()[0].provisional, "a kill during the race is no config's fault"


def test_a_waiter_goes_on_when_the_holder_is_stopped_for_good(holder, counted, warned, monkeypatch):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.3)
    os.kill(holder.pid, signal.SIGSTOP)
    check_increment(tuned())
    assert counted.searches == 1 and ["no sign of life" in message for message in warned()] == [True]


def test_a_waiter_that_gives_up_launches_a_stand_in_and_searches_later(holder, counted, warned):
    cachetune.configure(lock_timeout=0.2)
    check_increment(tuner := tuned())
    assert not stored() and ["has not finished" in message for message in warned()] == [True]
    holder.kill()
    holder.join()
    check_increment(tuner)
    assert counted.searches == 1


def noisy():
    times = itertools.cycle([1.0, 3.0, 1.0, 2.0, 5.0])
    return lambda settings: next(times)


def test_a_noisy_winner_serves_for_a_while_and_is_then_searched_again(simulated, counted, monkeypatch):
    simulated.cost = noisy()
    check_increment(tuned())
    check_increment(tuned())
    assert stored()[0].provisional and counted.searches == 1
    monkeypatch.setattr(lookup, "PROVISIONAL_SECONDS", 0)
    simulated.cost = prefers(128)
    check_increment(tuner := tuned())
    assert not stored()[0].provisional and tuner.best_config.kwargs == {"BLOCK": 128}


def test_a_noisy_race_is_repeated(simulated):
    rough, calm = noisy(), prefers(128)
    simulated.cost = lambda settings: (rough if len(simulated.timed) <= 18 else calm)(settings)
    check_increment(tuner := tuned())
    assert not stored()[0].provisional and tuner.best_config.kwargs == {"BLOCK": 128}


@pytest.fixture
def clocked(driver, monkeypatch, tmp_path):
    """The stand-in driver with the real backend's turns and clean-up around its clock."""
    monkeypatch.setattr(locks, "DEVICE_FOLDER", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: types.SimpleNamespace(uuid="one"))
    clock = types.SimpleNamespace(measure=driver.measure, close=lambda: None)
    monkeypatch.setattr(gpu, "EventClock", lambda buffer: clock)
    monkeypatch.delattr(type(driver), "_turn")
    monkeypatch.delattr(type(driver), "clock")
    return driver


def test_processes_take_turns_to_time_on_one_device(clocked, fork, tmp_path):
    def cost(settings):
        with open(tmp_path / "samples", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(0.05)
        return 100.0

    def search(n):
        clocked.plug_in().cost = cost
        tuned(configs=blocks(32, 64))[grid](torch.zeros(n), n)

    tuned(configs=blocks(32, 64))[grid](torch.zeros(100), 100)  # so that the others need not compile
    assert [exit_code(process) for process in [fork(search, n) for n in (101, 102, 103)]] == [0, 0, 0]
    assert len(list(itertools.groupby((tmp_path / "samples").read_text().split()))) == 3


def test_the_stack_that_trials_grew_is_given_back(clocked):
    stack = clocked.variable("stack_size")
    before, clocked.cost = stack.value, lambda settings: setattr(stack, "value", 65536) or 1.0
    tuned(configs=blocks(32, 64))[grid](torch.zeros(100), 100)
    assert stack.value == before < 65536
