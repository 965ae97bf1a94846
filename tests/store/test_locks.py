import errno
import fcntl
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachetune.store import device_turn, locks
from tests.store.samples import winner_key

HOLD = """
from cachetune.store import locks
locks.HEARTBEAT_SECONDS = 0.05
with make_store(sys.argv[1]).lock(winner_key(), wait=5) as held:
    print(held, flush=True)
    sys.stdin.readline()
"""


def attempt(make_lock):
    """Whether another thread gets the lock."""

    def run():
        with make_lock() as held:
            return held

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def is_free(store, wait=0):
    return attempt(lambda: store.lock(winner_key(), wait=wait))


@pytest.fixture
def holder(store, spawn):
    process = spawn(HOLD, store.local.label)
    assert process.stdout.readline() == "True\n"
    return process


def test_processes_and_threads_take_turns_and_leave_no_file(store, spawn, tmp_path):
    code = """
import threading
import concurrent.futures.thread  # as torch does: too late for filelock 3.30 once the main thread ends
store, counter = make_store(sys.argv[1]), Path(sys.argv[2])
def work():
    for _ in range(20):
        with store.lock(winner_key(), wait=60) as held:
            assert held
            count = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(count + 1))
for thread in [threading.Thread(target=work) for _ in range(3)]:
    thread.start()
"""
    (counter := tmp_path / "counter").write_text("0")
    assert [each.wait() for each in [spawn(code, store.local.label, counter) for _ in range(4)]] == [0] * 4
    assert counter.read_text() == "240" and os.listdir(store.local.path("locks")) == []


def test_a_lock_is_per_key_and_reentrant(store):
    with store.lock(winner_key(), wait=0):
        with store.lock(winner_key(), wait=0) as again:
            assert again
        assert not is_free(store)
        assert attempt(lambda: store.lock(winner_key(2), wait=0))
    assert is_free(store)


def test_a_living_holder_keeps_its_lock_and_a_killed_one_frees_it(store, holder, short_silence):
    assert not is_free(store, wait=1.5)
    holder.kill()
    holder.wait()
    assert is_free(store)


def test_a_stopped_holder_is_unseated_and_cannot_free_its_successor(store, holder, short_silence, said):
    holder.send_signal(signal.SIGSTOP)
    with store.lock(winner_key(), wait=30) as held:
        assert held and "no sign of life" in said[0]
        holder.send_signal(signal.SIGCONT)
        holder.communicate("\n")
        assert os.listdir(store.local.path("locks")) == [winner_key().digest]


def test_without_file_locks_threads_are_still_excluded(store, monkeypatch, said):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with store.lock(winner_key(), wait=0) as held:
        assert held and not is_free(store)
    assert is_free(store) and len(said) == 1


def test_a_forked_child_neither_frees_the_lock_nor_keeps_it_alive(store, spawn):
    code = """
with make_store(sys.argv[1]).lock(winner_key(), wait=5):
    if os.fork():
        sys.stdin.readline()
print("child left the block", flush=True)
sys.stdin.readline()
"""
    parent = spawn(code, store.local.label)
    assert parent.stdout.readline() == "child left the block\n"
    assert not is_free(store)
    parent.kill()
    parent.wait()
    assert is_free(store)


def test_ctrl_c_while_waiting_or_holding_leaves_nothing_behind(store, holder, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(time, "sleep", interrupt)
        store.lock(winner_key(), wait=5).__enter__()
    holder.communicate("\n")
    with pytest.raises(KeyboardInterrupt), store.lock(winner_key(), wait=0):
        raise KeyboardInterrupt
    assert is_free(store) and os.listdir(store.local.path("locks")) == []


def test_device_turns_are_per_gpu_and_across_processes(tmp_path, spawn, monkeypatch):
    code = """
from cachetune.store import locks
locks.DEVICE_FOLDER = sys.argv[1]
with locks.device_turn("GPU-0", wait=5) as held:
    print(held, flush=True)
    sys.stdin.readline()
"""
    monkeypatch.setattr(locks, "DEVICE_FOLDER", str(tmp_path))
    other = spawn(code, tmp_path)
    assert other.stdout.readline() == "True\n"
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o666]
    assert not attempt(lambda: device_turn("GPU-0", wait=0))
    assert attempt(lambda: device_turn("GPU-1", wait=0))
    other.communicate("\n")
    assert attempt(lambda: device_turn("GPU-0", wait=0))
