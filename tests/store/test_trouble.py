"""Trouble with the store is a miss, so `strict` and `sealed` raise, and name it."""

import errno
import shutil

import pytest
import torch

import cachetune
from cachetune import CacheMissError
from cachetune.runtime.plain import Plain
from tests import kernels
from tests.runner.kernels import blocks, grid, tuned
from tests.store import servers
from tests.store.samples import as_newer, binary, binary_key, fill, path_of, tuning, winner_key
from tests.tuning.test_disks import refuse_reads, spoil


def call_tuned():
    tuned(configs=blocks(32, 64))[grid](torch.zeros(100), 100)


def call_plain(n=100):
    Plain(kernels.bump).launcher.dispatcher.bind((1,))(torch.zeros(112), n)


def refusal(call, mode, **settings):
    with cachetune.configure(mode=mode, **settings), pytest.raises(CacheMissError) as caught:
        call()
    return str(caught.value)


@pytest.mark.parametrize(
    ("call", "mode", "kind"),
    [
        (call_tuned, "strict", "tunings"),
        (call_tuned, "strict", "binaries"),
        (call_plain, "sealed", "binaries"),
    ],
)
def test_a_damaged_or_unreadable_entry_is_named(driver, fresh_store, monkeypatch, call, mode, kind):
    call()
    with monkeypatch.context() as patch:
        refuse_reads(patch, errno.EACCES, fresh_store / "v1" / kind)
        assert "(Permission denied)" in refusal(call, mode)
    spoil(fresh_store / "v1" / kind, "cut short")
    message = refusal(call, mode)
    assert f"entry in {fresh_store}: {kind}/" in message and "checksum" in message
    shutil.rmtree(fresh_store / "v1" / kind)
    assert "entry in" not in refusal(call, mode)


def test_a_damaged_binary_that_would_have_served_instead_is_named(driver, fresh_store):
    call_plain(100)
    with cachetune.configure(mode="sealed"):
        call_plain(112)
    spoil(fresh_store / "v1" / "binaries", "cut short")
    assert "checksum" in refusal(lambda: call_plain(112), "sealed")


@pytest.mark.parametrize(("call", "mode"), [(call_tuned, "strict"), (call_plain, "sealed")])
def test_a_bad_mount_and_a_dead_remote_are_named(driver, tmp_path, call, mode):
    pytest.importorskip("redis")
    (junk := tmp_path / "junk.zip").write_text("junk")
    address = f"127.0.0.1:{servers.free_ports(1)[0]}"
    settings = {"mounts": [tmp_path / "absent", junk], "remote": f"redis://:{servers.SECRET}@{address}"}
    for _ in range(2):  # the warnings are given only once
        message = refusal(call, mode, **settings)
        assert "absent does not exist" in message and "junk.zip cannot be read" in message
        assert f"failed on the remote redis://{address}" in message and servers.SECRET not in message


def test_trouble_with_another_entry_is_not_blamed(store):
    fill(store)
    path_of(store, tuning()).write_bytes(as_newer(tuning()))
    path_of(store, binary()).write_bytes(b"junk")
    assert store.get_tuning(winner_key()) is store.get_binary(binary_key()) is None
    assert "of a newer cachetune" in store.with_trouble(winner_key(), "absent")
    for other in (winner_key(5), binary_key(kernel="other")):
        assert store.with_trouble(other, "absent") == "absent"
