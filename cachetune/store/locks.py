"""Locks between threads, processes and machines, whose holders show that they are alive.

They save repeated work and keep timings apart. No entry's integrity depends on them.
"""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from cachetune.core import digest_of, log, process
from cachetune.store import files

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0
"""A holder that gives no sign of life for this long loses its lock."""
DEVICE_FOLDER = "/tmp"
"""Not TMPDIR, which schedulers set for each job."""
_FILE_POLL_SECONDS = 0.05
_LEASE_POLL_SECONDS = 1.0
_MOST_SIGNS = 1024


def _disown(claims: dict[str, "Lock"]) -> None:
    """Close a forked child's copies of lock files, which would keep them locked after the parent's death."""
    for lock in claims.values():
        lock._close()


_claims = process.Part(dict, at_fork=_disown)
"""By path, the lock of the one thread that holds or is waiting for that file."""
_last_signs: dict[str, tuple[tuple[int, int], float]] = {}
"""By path, another holder's latest heartbeat and when we first saw it. Only our own clock is trusted."""


class Lease(Protocol):
    """Excludes other machines. No method raises."""

    def take(self) -> bool: ...
    def renew(self) -> None: ...
    def release(self) -> None: ...


class Lock:
    """A context manager, for one use, that gives True once it holds the lock or False after `wait` seconds.

    Where files cannot be locked it still excludes threads, and gives True. A thread that already holds
    the lock gets True at once.
    """

    def __init__(
        self,
        path: str,
        wait: float,
        mode: int | None,
        on_unwritable: Callable[[OSError], None],
        lease: Lease | None = None,
        beats: bool = True,
    ) -> None:
        self._path, self._wait, self._mode = path, wait, mode
        self._on_unwritable, self._lease, self._beats = on_unwritable, lease, beats
        self._thread = threading.current_thread()
        self._descriptor: int | None = None
        self._owns_file = self._owns_lease = self._hopeless = False
        self._done = threading.Event()
        self._busy = threading.Lock()

    def __enter__(self) -> bool:
        holder = _claims().get(self._path)
        if holder is not None and holder._thread is self._thread:
            return True
        try:
            if self._acquire(time.monotonic() + self._wait):
                return True
        except BaseException:
            self._release()
            raise
        self._release()
        return False

    def __exit__(self, *exception: object) -> None:
        self._release()

    def _acquire(self, deadline: float) -> bool:
        if not self._poll(self._take_claim, deadline, _FILE_POLL_SECONDS):
            return False
        if not self._poll(self._take_file, deadline, _FILE_POLL_SECONDS):
            return False
        _last_signs.pop(self._path, None)
        if self._beats:
            with contextlib.suppress(RuntimeError):  # No thread starts at exit, or beyond the process limit.
                threading.Thread(target=self._beat, name="cachetune-heartbeat", daemon=True).start()
        if self._lease is None:
            return True
        self._owns_lease = self._poll(self._lease.take, deadline, _LEASE_POLL_SECONDS)
        return self._owns_lease

    def _poll(self, attempt: Callable[[], bool], deadline: float, longest_pause: float) -> bool:
        pause = longest_pause / 32
        while not attempt():
            if self._hopeless or (left := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(pause, left))
            pause = min(2 * pause, longest_pause)
        return True

    def _take_claim(self) -> bool:
        return _claims().setdefault(self._path, self) is self

    def _open(self) -> int:
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        while True:
            with contextlib.suppress(FileExistsError):
                return files.create(self._path, flags, self._mode)
            with contextlib.suppress(FileNotFoundError):  # Its holder has just removed it.
                return os.open(self._path, flags)

    def _take_file(self) -> bool:
        # Not FileLock: from Python 3.12 it adds an audit hook, which slows the whole program for good.
        from filelock import lock_descriptor

        try:
            self._descriptor = descriptor = self._open()
        except OSError as error:
            self._on_unwritable(error)
            return True
        try:
            locked = lock_descriptor(descriptor, blocking=False)
        except OSError as error:
            if error.errno == errno.ESTALE:  # Its holder, on another NFS client, has just removed it.
                self._close()
                return False
            folder = os.path.dirname(self._path)
            message = f"cannot lock files in {folder} ({files.reason(error)}); processes may repeat work"
            log.once(("unlockable", folder), log.printable(message))
            self._owns_file = True
            return True
        self._owns_file = locked and self._is_current(descriptor)
        if self._owns_file:
            return True
        unseated = not locked and self._unseat_if_silent(descriptor)
        self._close()
        return (locked or unseated) and self._take_file()

    def _is_current(self, descriptor: int) -> bool:
        """Whether the path still leads to this file, which each holder removes as it leaves."""
        try:
            return os.path.samestat(os.fstat(descriptor), os.lstat(self._path))
        except OSError:
            return False

    def _unseat_if_silent(self, descriptor: int) -> bool:
        try:
            status = os.fstat(descriptor)
        except OSError:
            return False
        sign, now = (status.st_ino, status.st_mtime_ns), time.monotonic()
        last = _last_signs.get(self._path)
        if last is None or last[0] != sign:
            if len(_last_signs) >= _MOST_SIGNS:
                _last_signs.clear()
            _last_signs[self._path] = (sign, now)
            return False
        if now - last[1] < SILENCE_SECONDS or not self._is_current(descriptor):
            return False
        message = f"the holder of {self._path} gave no sign of life for {SILENCE_SECONDS:g} s; going on"
        log.once(("silent", os.path.dirname(self._path)), log.printable(message))
        removed = files.remove(self._path)
        self._hopeless = not removed and self._is_current(descriptor)  # Another user's, in a sticky folder.
        return removed

    def _beat(self) -> None:
        while True:
            with self._busy, contextlib.suppress(OSError):
                if self._descriptor is not None:
                    os.utime(self._descriptor)
            if self._done.wait(HEARTBEAT_SECONDS):
                return
            if self._lease is not None and self._owns_lease:
                self._lease.renew()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _release(self) -> None:
        if _claims().get(self._path) is not self:  # Never taken, nested, or inherited by a fork.
            return
        try:
            self._done.set()
            if self._lease is not None:
                self._lease.release()
        finally:
            self._release_file()

    def _release_file(self) -> None:
        try:
            with self._busy:
                if self._descriptor is not None and self._owns_file and self._is_current(self._descriptor):
                    files.remove(self._path)
                self._close()
        finally:
            del _claims()[self._path]


def _warn_no_turns(error: OSError) -> None:
    message = f"cannot lock in {DEVICE_FOLDER} ({files.reason(error)}); processes may time on one GPU at once"
    log.once("device-turn", message)


def device_turn(gpu_uuid: str, wait: float) -> Lock:
    """The turn to time on one physical GPU, among all threads, processes and users of this machine."""
    return Lock(f"{DEVICE_FOLDER}/cachetune-gpu-{digest_of(gpu_uuid)[:32]}.lock", wait, 0o666, _warn_no_turns)
