"""Two machines with one store on NFS, whose client remembers which names were missing."""

import errno
import fcntl
import os

import pytest

from tests.doubles.nfs import NfsClient
from tests.store.samples import binary, binary_key, fill, incidents, make_store, tuning, winner_key

EARLIER = {
    "nothing": None,
    "another kernel": {"kernel": "other"},
    "another GPU": {"gpu": "A100"},
    "another size": {"n": 1},
}
"""What the store holds already, which decides how far down the path the first missing name is."""


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    return NfsClient(tmp_path).plug_in(monkeypatch.setattr)


@pytest.mark.parametrize("earlier", EARLIER)
def test_the_look_under_the_lock_finds_another_machines_winner_and_binary(nfs, store, said, earlier):
    other = make_store(store.local.label)
    if EARLIER[earlier]:
        store.put_tuning(tuning(**EARLIER[earlier]))
        store.put_binary(binary(32), b"")
    assert store.get_tuning(winner_key()) is store.get_binary(binary_key()) is None
    with nfs.on_another_machine():
        fill(other)
    assert store.get_tuning(winner_key()) is None
    with store.lock(winner_key(), wait=0):
        assert store.get_tuning(winner_key()) == tuning()
    store.expect_binary(binary_key().digest)
    assert store.get_binary(binary_key()) == binary() and said == []


def test_the_next_holder_learns_of_the_crash_that_ended_the_last(nfs, store):
    store.put_incidents(incidents())
    store.drop_incidents(winner_key())
    assert store.get_incidents(winner_key()) is None
    other = make_store(store.local.label)
    with nfs.on_another_machine():
        other.put_incidents(incidents())
    with store.lock(winner_key(), wait=0):
        assert store.get_incidents(winner_key()) == incidents()


def test_hits_and_first_looks_open_no_folder(nfs, store):
    fill(store).expect_binary(binary_key().digest)
    nfs.folders_opened = 0
    assert store.get_tuning(winner_key()) and store.get_binary(binary_key())
    assert store.get_tuning(winner_key(5)) is store.get_binary(binary_key(32)) is None
    assert nfs.folders_opened == 0


def test_a_lock_file_that_its_holder_has_just_removed_is_opened_again(store, monkeypatch, said):
    flock, faults = fcntl.flock, [OSError(errno.ESTALE, os.strerror(errno.ESTALE))]
    locked = []

    def stale_once(*arguments):
        if faults:
            raise faults.pop()
        locked.append(flock(*arguments))

    monkeypatch.setattr(fcntl, "flock", stale_once)
    with store.lock(winner_key(), wait=30) as held:
        assert held and locked and said == []
