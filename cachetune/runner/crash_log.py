"""Remembers configs that crash or hang the GPU, across the restart that they force."""

import time

from cachetune.core import Key
from cachetune.core.errors import first_line
from cachetune.core.records import Failure, FailureKind, Incidents
from cachetune.runner import extents
from cachetune.runner.extents import Extents
from cachetune.runtime.backends.base import Backend
from cachetune.store import Store

_WHILE_RUNNING = "ended while this config was running for the first time"
_SUSPECT = Failure(FailureKind.SUSPECT, f"an earlier process {_WHILE_RUNNING}")
_CONVICTED = Failure(FailureKind.HANG, f"two earlier processes {_WHILE_RUNNING}")


def _settle(backend: Backend, deadline: float) -> bool:
    """Ctrl-C takes effect once the kernel is over, as nothing can be restored or freed before."""
    try:
        return backend.settle(deadline - time.monotonic())
    except KeyboardInterrupt:
        if _settle(backend, deadline):
            raise
        return False


def fate_of_launch(backend: Backend, timeout: float) -> Failure | None:
    """Wait for a config's first launch. A crash or a hang has cost the process its device."""
    try:
        if _settle(backend, time.monotonic() + timeout):
            return None
        failure = Failure(FailureKind.HANG, f"it had not finished after {timeout:g} s (trial_timeout)")
    except RuntimeError as error:
        failure = Failure(FailureKind.CRASH, first_line(error))
    backend.stuck = True
    return failure


class CrashLog:
    """Notes each config before its first launch. Use it only while holding the key's lock.

    A crash may have been the data's doing, and a process that dies with a note open may just have been
    killed. So the log only accuses a config, until that has ended a second process.
    """

    def __init__(self, store: Store | None, key: Key, now: Extents | None = None) -> None:
        """`now` describes this call's data. Without a store it remembers nothing."""
        self._store, self._key, self._now = store, key, now or {}
        self._open = False
        found = (None if store is None else store.get_incidents(key)) or Incidents(key, {})
        self.accused = dict(found.failures)
        self.convicted = set(found.convicted)
        self.fresh = found.running
        """The config that was running when the last process ended."""
        if self.fresh is not None:
            self._note_death(self.fresh, _CONVICTED if self.fresh in self.accused else _SUSPECT)
        self.data_mended = extents.mended(found.extents, self._now)
        if self.data_mended:
            self.convicted.clear()

    def _note_death(self, name: str, failure: Failure) -> None:
        if name in self.accused:
            self.convicted.add(name)
        self.accused[name] = failure

    def _write(self, running: str | None) -> None:
        self._open = running is not None
        if self._store is not None:
            convicted = tuple(sorted(self.convicted))
            self._store.put_incidents(Incidents(self._key, self.accused, running, convicted, self._now))

    def begin(self, name: str) -> None:
        self._write(name)

    def acquit(self, *names: str) -> None:
        for name in names:
            self.accused.pop(name, None)
            self.convicted.discard(name)

    def end_first_launches(self) -> None:
        """A death from here on is no config's doing."""
        if self._open:
            self._write(None)

    def condemn(self, name: str, failure: Failure) -> None:
        """The config's launch has cost this process its device."""
        self._note_death(name, failure)
        self._write(None)

    def accuse(self, name: str, failure: Failure) -> None:
        """The config's launch has ended an isolated process."""
        self.accused[name] = failure
        self._write(None)

    def close(self) -> None:
        """The process outlived its trials."""
        if self.accused:
            self._write(None)
        elif self._store is not None:
            self._store.drop_incidents(self._key)
