"""Calls on stores that are damaged, full, read-only or on a network."""

import errno
import fcntl
import math
import os

import pytest
import torch

import cachetune
from cachetune.core import log
from cachetune.runtime.backends.driver import Driver
from cachetune.store import files
from tests.runner.kernels import blocks, check_increment, grid, tuned
from tests.watching import leftovers, stored, together

DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "doubled": lambda data: data * 2,
    "not UTF-8": lambda data: b"\xff\xfe\x80" + data,
    "another shape": lambda data: b'{"winner": [1, 2]}',
    "a flipped byte": lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
    "gone": lambda data: None,
}


def spoil(folder, damage):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert paths
    for path in paths:
        data = DAMAGE[damage](path.read_bytes().ljust(64))
        path.unlink() if data is None else path.write_bytes(data)


def refuse(monkeypatch, owner, name, code, folder=""):
    """Make a function fail for the paths in `folder`, and give the list of those that it refused."""
    real, refused = getattr(owner, name), []

    def refusing(path, *args, **kwargs):
        if not str(path).startswith(str(folder)):
            return real(path, *args, **kwargs)
        refused.append(path)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(owner, name, refusing)
    return refused


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_winner_is_searched_again_and_repaired(simulated, fresh_store, counted, warned, damage):
    check_increment(tuned())
    spoil(fresh_store / "v1" / "tunings", damage)
    check_increment(tuned())
    check_increment(tuned())
    assert (counted.searches, len(stored()), len(warned())) == (2, 1, damage != "gone")


@pytest.mark.parametrize("part", ["binaries", ""], ids=["binaries", "everything"])
def test_a_damaged_binary_never_reaches_the_driver(driver, fresh_store, counted, warned, monkeypatch, part):
    loaded, load = [], Driver.load
    monkeypatch.setattr(
        Driver, "load", lambda self, code, *rest: loaded.append(code) or load(self, code, *rest)
    )

    def start():
        driver._modules.clear()
        tuned(configs=blocks(32, 64))[grid](torch.zeros(100), 100)

    start()
    intact = set(loaded)
    for damage in DAMAGE:
        spoil(fresh_store / "v1" / part, damage)
        log._said.clear()
        counted.reset()
        said = len(warned())
        start()
        start()
        assert (counted.compiles, counted.searches) == ((1, 0) if part else (2, 1)), damage
        assert len(warned()) - said == 1 or (damage, part) == ("gone", ""), damage
    assert set(loaded) == intact


def refuse_reads(monkeypatch, code, folder, times=math.inf):
    """Fail the first `times` reads of each file that exists in `folder`, and list those refused."""
    real = os.open
    refused = []

    def refusing(path, flags, *args, **kwargs):
        reading = flags & os.O_ACCMODE == os.O_RDONLY
        stored_file = str(path).startswith(str(folder)) and os.path.isfile(path)
        if reading and stored_file and refused.count(path) < times:
            refused.append(path)
            raise OSError(code, os.strerror(code))
        return real(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", refusing)
    return refused


NETWORK_FAULTS = {
    "busy clean-up": lambda patch, store: refuse(patch, os, "unlink", errno.EBUSY, store),
    "busy rename": lambda patch, store: refuse(patch, os, "replace", errno.EBUSY, store),
    "missing on read-back": lambda patch, store: refuse_reads(patch, errno.ENOENT, store),
    "stale on read-back": lambda patch, store: refuse_reads(patch, errno.ESTALE, store),
    "no locks": lambda patch, store: refuse(patch, fcntl, "flock", errno.ENOLCK),
}


@pytest.mark.parametrize("fault", NETWORK_FAULTS)
def test_calls_finish_on_a_troubled_network_file_system(simulated, fresh_store, monkeypatch, counted, fault):
    with monkeypatch.context() as patch:
        refused = NETWORK_FAULTS[fault](patch, fresh_store)
        together(4, lambda number: check_increment(tuned(), 100 + number % 2))
    assert refused
    assert counted.stand_ins == 0
    assert len(stored()) == (0 if fault == "busy rename" else 2)
    assert fault == "busy clean-up" or not leftovers()
    check_increment(tuned(), 100)
    check_increment(tuned(), 101)
    assert len(stored()) == 2
    assert not any(trial.failure for tuning in stored() for trial in tuning.trials)


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE], ids=["missing", "stale"])
def test_binaries_that_cannot_be_read_back_are_compiled_once(
    simulated, fresh_store, monkeypatch, counted, warned, code
):
    simulated.compiles = True
    with monkeypatch.context() as patch:
        refused = refuse_reads(patch, code, fresh_store / "v1" / "binaries")
        check_increment(tuned(configs=blocks(32, 64)))
    assert len(set(refused)) == 2
    assert counted.compiles == 2
    assert len(warned()) == (1 if code == errno.ESTALE else 0)
    check_increment(tuned(configs=blocks(32, 64)))
    assert (counted.compiles, counted.searches) == (2, 1)
    assert len(stored("binaries")) == 2


def test_a_stale_handle_is_opened_again(simulated, fresh_store, monkeypatch, counted, warned):
    check_increment(tuned())
    refused = refuse_reads(monkeypatch, errno.ESTALE, fresh_store / "v1" / "tunings", times=1)
    cachetune.configure(mode="strict")
    check_increment(tuned())
    assert len(refused) == 1
    assert counted.store_hits == 1
    assert not warned()


def read_only(monkeypatch, folder):
    refuse(monkeypatch, os, "mkdir", errno.EROFS, folder)
    refuse(monkeypatch, files, "create", errno.EROFS, folder)


def full_disk(monkeypatch, folder):
    create = files.create

    def create_without_room(path, flags, mode):
        descriptor = create(path, flags, mode)
        if path.endswith(".tmp"):
            with open("/dev/full", "wb") as device:
                os.dup2(device.fileno(), descriptor)
        return descriptor

    monkeypatch.setattr(files, "create", create_without_room)


@pytest.mark.parametrize("fault", [read_only, full_disk])
def test_a_store_that_takes_no_writes_costs_one_warning(
    simulated, fresh_store, monkeypatch, counted, warned, fault
):
    fault(monkeypatch, fresh_store)
    simulated.compiles, tuner = True, tuned(configs=blocks(32, 64))
    for n in (100, 101, 100):
        check_increment(tuner, n)
    assert (counted.searches, counted.compiles) == (2, 2)
    assert ["cannot write" in message for message in warned()] == [True]
    assert not leftovers() and not stored()


def test_a_read_only_store_still_serves_its_winners(simulated, fresh_store, monkeypatch, counted, warned):
    check_increment(tuned())
    read_only(monkeypatch, fresh_store)
    refuse(monkeypatch, os, "utime", errno.EROFS, fresh_store)
    check_increment(tuned())
    assert counted.searches == 1 and not warned()
