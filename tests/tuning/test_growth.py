"""What stays for each key is small, and a new key's work does not depend on how many came before."""

import collections
import dataclasses
import gc
import os
import threading

import pytest
import torch
import triton

import cachetune
from cachetune._triton import former
from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import Build
from cachetune.compiler.pool import pool
from cachetune.compiler.schedule import Priority
from cachetune.core import Binary, Key, Trial, Tuning, log
from cachetune.store import Store, files, listings, manage, open_store
from cachetune.store.folder import Folder
from cachetune.tuning import problem
from tests import kernels
from tests.kernels import blocks

SIZES = range(17, 10**6, 16)
"""They share one specialization."""


def launcher(key=("n",), **options):
    tuned, out = cachetune.autotune(blocks(1, 2, 3), list(key), **options)(kernels.mark), torch.zeros(1)

    def launch(n):
        tuned[(1,)](out, n)
        return tuned.best_config.kwargs["BLOCK"]

    return launch


def alive():
    gc.collect()
    heavy = (Build, Variant, Binary, Tuning, Trial, Key, problem.Problem)
    return collections.Counter(type(each).__name__ for each in gc.get_objects() if type(each) in heavy)


def store_copies(settings, winners):
    """Of the one stored tuning, as another process would."""
    store = Store(settings)
    tuning = next(manage.list_entries(store, binaries=False)).record
    for n, block in winners.items():
        name = f"BLOCK={block}, num_warps=4, num_stages=3"
        key, decisions = Key({**tuning.key.parts, "key.n": str(n)}), dict.fromkeys(tuning.decisions, name)
        store.put_tuning(dataclasses.replace(tuning, key=key, winner=name, decisions=decisions))


@pytest.fixture
def stored(simulated, monkeypatch):
    """`stored({n: block})` adds winners."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    simulated.executes = False
    launcher()(1)
    return lambda winners: store_copies(cachetune.core.settings.current(), winners)


def test_keys_that_wait_for_the_same_compiles_share_what_they_keep(simulated, counted, monkeypatch):
    simulated.compiles, simulated.executes = True, False
    gate, run = threading.Event(), pool()._run
    monkeypatch.setattr(
        pool(),
        "_run",
        lambda task, worker: (task.priority is Priority.URGENT or gate.wait(120)) and run(task, worker),
    )
    cachetune.configure(mode="background", jobs=1)
    launch = launcher()
    try:
        list(map(launch, SIZES[:40]))
        before = alive()
        list(map(launch, SIZES[40:140]))
        assert max((alive() - before).values(), default=0) <= 2
        launch(SIZES[100])
        assert counted.searches == 0
    finally:
        gate.set()
    assert cachetune.wait_for_compiles()
    launch(SIZES[100])
    assert (counted.compiles, counted.searches) == (3, 1)


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "strict"])
def test_a_key_keeps_no_tuning(stored, monkeypatch, mode):
    monkeypatch.setattr(problem, "MOST_TUNINGS", 4)
    stored(dict.fromkeys(SIZES[:60] if mode == "strict" else SIZES[:60:2], 2))
    cachetune.configure(mode=mode)
    launch = launcher()
    list(map(launch, SIZES[:10]))
    before = alive()
    list(map(launch, SIZES[10:60]))
    assert max((alive() - before).values(), default=0) <= 6


def test_winners_that_the_store_refused_are_kept_longer(simulated, monkeypatch, counted):
    def refuse(*args, **options):
        raise OSError("read-only")

    monkeypatch.setattr(problem, "MOST_TUNINGS", 4)
    monkeypatch.setattr(Folder, "write", refuse)
    launch = launcher(buckets={"n": "pow2"})
    for less in (0, 1):
        for power in range(5, 15):
            launch(2**power - less)
    assert counted.searches == 10


def test_frozen_finds_the_nearest_of_many_and_reads_only_that(stored, monkeypatch):
    winners = {1000 + 10 * place: 1 + place % 3 for place in range(700)}
    stored(winners)
    cachetune.configure(mode="frozen")
    launch = launcher()
    assert launch(1001) == 1
    stored({10**6: 3, 10**7: 2})
    assert [launch(10**6 + 1), launch(10**7 + 1)] == [3, 2]
    monkeypatch.setattr(listings.Stamp, "is_recent", False)
    launch(1002)
    found, read = [], files.read

    def counting(path, limit):
        data = read(path, limit)
        found.extend([path] if data and "/tunings/" in path else [])
        return data

    monkeypatch.setattr(files, "read", counting)
    assert {n: launch(n + 3) for n in winners} == winners
    assert len(found) <= 3 * len(winners)
    assert manage.latest_misses(open_store())[0].reason.startswith(
        "the nearest stored winner differs in key.n"
    )


def test_a_key_with_one_candidate_costs_no_flush_and_no_thread(simulated, monkeypatch):
    launch = launcher(prune_configs_by={"early_config_prune": lambda configs, *args, **kwargs: configs[:1]})
    launch(SIZES[0])
    monkeypatch.setattr(os, "fsync", lambda descriptor: pytest.fail("flushed"))
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("started a thread"))
    launch(SIZES[1])
    assert len(list(manage.list_entries(open_store(), binaries=False))) == 2


@triton.jit
def twice(x):
    return 2 * x


@triton.jit
def applying(out, n, F: triton.language.constexpr, BLOCK: triton.language.constexpr):
    triton.language.store(out, F(BLOCK))


def test_a_new_key_parses_nothing_for_its_former_key(simulated, monkeypatch):
    cachetune.configure(mode="frozen")
    launch = cachetune.autotune(blocks(1, 2), ["n", "F"])(applying)[(1,)]
    simulated.executes = False
    launch(torch.zeros(1), SIZES[0], twice)
    parsed, parse = [], former._Describer.function_parts
    monkeypatch.setattr(former._Describer, "function_parts", lambda *args: parsed.append(1) or parse(*args))
    launch(torch.zeros(1), SIZES[1], twice)
    assert parsed == []


def test_a_winner_that_does_not_fit_costs_one_more_pruning(simulated, counted):
    simulated.cost, pruned = lambda settings: settings["BLOCK"], []
    prune = {"early_config_prune": lambda configs, *args, **kwargs: pruned.append(1) or configs}
    tuned = cachetune.autotune(blocks(1, 2, 4), [], prune_configs_by=prune)(kernels.mark)
    tuned[(1,)](torch.zeros(1), 5)
    pruned.clear()
    tuned[lambda meta: (1, 10**6 if meta["BLOCK"] == 1 else 1)](torch.zeros(1), 16)
    assert tuned.best_config.kwargs["BLOCK"] == 2 and (len(pruned), counted.searches) == (1, 1)


def test_the_topics_of_warnings_are_bounded(warned):
    for topic in range(3000):
        log.once(topic, "something")
        log.once(topic, "something")
    assert len(warned()) == 3000 and len(log._said) <= 1024
