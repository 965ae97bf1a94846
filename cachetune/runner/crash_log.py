"""Remembers configs that crash or hang the GPU, across the restart that they force."""

from collections.abc import Collection

from cachetune.core import Key, log
from cachetune.core.records import Failure, FailureKind, Incidents
from cachetune.store import Store

_WHILE_RUNNING = "ended while this config was running for the first time"
_SUSPECT = Failure(FailureKind.SUSPECT, f"an earlier process {_WHILE_RUNNING}")
_CONVICTED = Failure(FailureKind.HANG, f"two earlier processes {_WHILE_RUNNING}")


class CrashLog:
    """Notes each config before its first launch. Use it only while holding the key's lock.

    A process that dies with a note open may just have been killed. That config is left out of the
    next search, whose result is provisional, and gets one more chance in the search after that.
    """

    def __init__(self, store: Store | None, key: Key) -> None:
        """Without a store it remembers nothing."""
        self._store, self._key = store, key
        self._open = False
        found = None if store is None else store.get_incidents(key)
        self._failures = dict(found.failures) if found else {}
        self._fresh = found.running if found else None
        if self._fresh is not None:
            self._failures[self._fresh] = _CONVICTED if self._fresh in self._failures else _SUSPECT

    def barred(self, candidates: Collection[str], *, retrying: bool) -> dict[str, Failure]:
        """The candidates to leave out. `retrying` gives older suspects their second chance."""
        barred = {name: failure for name, failure in self._failures.items() if name in candidates}
        for name, failure in list(barred.items()):
            if retrying and failure.kind is FailureKind.SUSPECT and name != self._fresh:
                del barred[name]
        if len(barred) == len(candidates):  # then the arguments were at fault, not the configs
            self._failures.clear()
            return {}
        for name, failure in barred.items():
            log.once((self._key, name), f"{self._key.kernel}: skipping the config [{name}]: {failure.reason}")
        return barred

    def _write(self, running: str | None) -> None:
        self._open = running is not None
        if self._store is not None:
            self._store.put_incidents(Incidents(self._key, self._failures, running))

    def begin(self, name: str) -> None:
        self._write(name)

    def acquit(self, name: str) -> None:
        self._failures.pop(name, None)

    def end_first_launches(self) -> None:
        """A death from here on is no config's doing."""
        if self._open:
            self._write(None)

    def condemn(self, name: str, failure: Failure) -> None:
        self._failures[name] = failure
        self._write(None)

    def close(self) -> None:
        """The process outlived its trials."""
        if self._failures:
            self._write(None)
        elif self._store is not None:
            self._store.drop_incidents(self._key)
