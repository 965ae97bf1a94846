"""Counts the binaries of a precompile, and finds the calls and kernels that are left with none."""

import collections
import os
from typing import NamedTuple

from cachetune._triton import hooks
from cachetune.core import Binary, CachetuneError, Failure, Key, Settings
from cachetune.store import entries, open_store
from cachetune.tools.manifest.report import Report


class _Undecided(NamedTuple):
    """It is not yet known whether any of its configs can run."""

    label: str
    optional: bool
    digests: list[str]


class Tally:
    """Holds one digest for each binary that it has met. Raises `CachetuneError` if none can be stored."""

    def __init__(self, settings: Settings, report: Report) -> None:
        if hooks.needs_own_compiler():
            raise CachetuneError(
                "binaries cannot be stored with this Triton release, or while its dump, override or "
                "always-compile switches or a compiler hook are on"
            )
        self._store, self._report = open_store(settings), report
        self._usable: dict[str, bool | None] = {}
        self._local: list[str] = []
        self._unsearched: set[str] = set()
        self._undecided: collections.deque[_Undecided] = collections.deque()

    def is_new(self, key: Key) -> bool:
        """Whether the key comes up for the first time. If so, the caller has to `settle` it."""
        new = key.digest not in self._usable
        self._usable.setdefault(key.digest, None)
        return new

    def needs_no_search(self, key: Key) -> None:
        """Keep the binary of a warmup or of an only config, although no winner names it."""
        if self._usable.get(key.digest) is None:
            self._unsearched.add(key.digest)
        else:
            self._store.keep_digest(key.digest)

    def failed(self, label: str, failure: Failure) -> None:
        self._report.counts["failed"] += 1
        say = self._report.problem if failure.kind.accidental else self._report.failure
        say(label, failure.summary)

    def settle(self, label: str, key: Key, outcome: Binary | Failure, count: str) -> None:
        if isinstance(outcome, Binary) and count == "compiled" and not self._store.has_binary(key):
            raise CachetuneError(
                f"the store {self._store.local.label} is not writable, or max_size is too small"
            )
        self._usable[key.digest] = isinstance(outcome, Binary) and outcome.failure is None
        if isinstance(outcome, Failure):
            self.failed(label, outcome)
            return
        if key.digest in self._unsearched:
            self._unsearched.remove(key.digest)
            self._store.keep_digest(outcome.key.digest)
        if self._is_local(key.digest):
            self._local.append(key.digest)
        self._report.counts[count if outcome.failure is None else "too_large"] += 1

    def expect_one_of(self, label: str, digests: list[str], *, optional: bool = False) -> None:
        self._undecided.append(_Undecided(label, optional, digests))

    def decide(self) -> None:
        """Report those that are now known to have no config that can run."""
        while self._undecided:
            states = [self._usable[digest] for digest in self._undecided[0].digests]
            if None in states:
                return
            call = self._undecided.popleft()
            if any(states):
                continue
            if call.optional:
                self._report.warn(f"{call.label}: no config can run, so only the recorded values are covered")
            else:
                self._report.problem(call.label, "no config can run")

    def _is_local(self, digest: str) -> bool:
        return os.path.exists(self._store.local.path(entries.digest_name(entries.BINARIES, digest)))

    def check_kept(self) -> None:
        """Under a small cap, later binaries evict earlier ones."""
        lost, remote = sum(not self._is_local(digest) for digest in self._local), self._store.remote
        if lost and not (remote and remote.writable):
            reason = f"max_size is too small: {lost} of the binaries were evicted"
            self._report.problem(self._store.local.label, reason)
