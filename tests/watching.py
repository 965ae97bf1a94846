"""Looks at the store and at processes from outside."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cachetune.store import entries, open_store


def stored(kind=entries.TUNINGS):
    """Every record of one kind. A damaged one raises."""
    folder = open_store().local
    return [entries.decode(name, folder.read(name)) for name in folder.names(kind)]


def failures(by="BLOCK"):
    """The failed trials of the only stored search, by one of their parameters."""
    [tuning] = stored()
    return {trial.params[by]: trial.failure for trial in tuning.trials if trial.failure}


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def _status(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def has_ended(pid):
    return _status(pid)[0] == "Z"


def children(parent=None):
    """The living descendants of a process."""
    found = {int(name): _status(name) for name in os.listdir("/proc") if name.isdecimal()}
    family = {parent or os.getpid()}
    while more := {pid for pid, (state, above) in found.items() if above in family and state != "Z"} - family:
        family |= more
    return family - {parent or os.getpid()}


def leftovers():
    """Lock files and temporary files in the store."""
    root = Path(open_store().local.root)
    return [*root.glob("locks/*"), *root.rglob("*.tmp")]


def together(count, work):
    """`work(number)` in this many threads, released at once."""
    barrier = threading.Barrier(count)

    def released(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(released, range(count)))


def exit_code(process):
    process.join(200)
    return process.exitcode
