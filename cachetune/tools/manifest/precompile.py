"""Compiles a manifest's configs into the store, for GPUs that need not be present."""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from cachetune._triton import frontend, hooks
from cachetune._triton.kernel import Variant
from cachetune.compiler import builds, capacity
from cachetune.core import Binary, CachetuneError, ConfigFailure, Failure, Key, Settings, Target
from cachetune.store import entries, open_store
from cachetune.tools.manifest.manifest import WARMUP, Line, Unusable
from cachetune.tools.manifest.replay import Replay
from cachetune.tools.manifest.report import Report

_QUEUED_PER_WORKER = 6
"""Enough to keep the workers busy while the front end runs or a module is imported."""

_POLL_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Order:
    """A binary that the store lacks."""

    line: Line
    target: Target
    config: str
    key: Key


Finished = Iterator[tuple[Order, Binary | Failure]]


def _place(line: Line, target: Target) -> str:
    return f"for {target.name}" + (f" and any {', '.join(line.general)}" if line.general else "")


class Builder(Protocol):
    """Makes binaries and puts them into the store."""

    def submit(self, order: Order, variant: Variant) -> None: ...

    def finished(self, *, everything: bool) -> Finished:
        """Wait until there is room for more orders, or for `everything`."""

    def close(self) -> None:
        """Abandon whatever is under way."""


class LocalBuilder:
    def __init__(self, settings: Settings) -> None:
        self._settings = dataclasses.replace(settings, mode="tune")
        self._room = _QUEUED_PER_WORKER * capacity.worker_count(settings)
        self._builds: list[tuple[Order, builds.Build]] = []

    def submit(self, order: Order, variant: Variant) -> None:
        self._builds.append((order, builds.submit(variant, order.config, self._settings)))

    def finished(self, *, everything: bool) -> Finished:
        while len(self._builds) > (0 if everything else self._room):
            self._builds[0][1].wait(_POLL_SECONDS)
            submitted, self._builds = self._builds, []
            for order, build in submitted:
                if build.outcome is not None:
                    yield order, build.outcome
                else:
                    self._builds.append((order, build))

    def close(self) -> None:
        if self._builds:
            builds.abandon(build for _, build in self._builds)


@dataclasses.dataclass(frozen=True)
class _Undecided:
    """A call of which it is not yet known whether any config can run."""

    label: str
    optional: bool
    digests: list[str]


class _Run:
    """Holds a bounded number of builds, and one digest for each binary that it has met."""

    def __init__(self, replay: Replay, builder: Builder, settings: Settings, report: Report) -> None:
        self._replay, self._builder, self._report = replay, builder, report
        self._store = open_store(settings)
        self._usable: dict[str, bool | None] = {}
        self._local: list[str] = []
        self._unsearched: set[Key] = set()
        """The binaries of warmups and of calls with one config, which no winner need ever name."""
        self._undecided: collections.deque[_Undecided] = collections.deque()

    def _advance(self, line: Line) -> None:
        """Progress is in recorded configs, and general binaries go along with those."""
        self._report.advance(0 if line.general else 1)

    def _failed(self, label: str, failure: Failure) -> None:
        self._report.counts["failed"] += 1
        say = self._report.problem if failure.kind.accidental else self._report.failure
        say(label, failure.summary)

    def _settle(self, order: Order, outcome: Binary | Failure, count: str) -> None:
        if isinstance(outcome, Binary) and count == "compiled" and not self._store.has_binary(order.key):
            raise CachetuneError(
                f"the store {self._store.local.label} is not writable, or max_size is too small"
            )
        self._usable[order.key.digest] = isinstance(outcome, Binary) and outcome.failure is None
        if isinstance(outcome, Failure):
            self._failed(f"{order.line.label} [{order.config}] {_place(order.line, order.target)}", outcome)
        else:
            if self._is_local(order.key.digest):
                self._local.append(order.key.digest)
            self._report.counts[count if outcome.failure is None else "too_large"] += 1
        self._advance(order.line)

    def collect(self, *, everything: bool) -> None:
        for order, outcome in self._builder.finished(everything=everything):
            self._settle(order, outcome, "compiled")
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

    def keep_unsearched(self) -> None:
        for key in self._unsearched:
            binary = self._store.get_binary(key)
            if binary is not None:
                self._store.keep(binary)

    def check_kept(self) -> None:
        """Under a small cap, later binaries evict earlier ones."""
        lost, remote = sum(not self._is_local(digest) for digest in self._local), self._store.remote
        if lost and not (remote and remote.writable):
            reason = f"max_size is too small: {lost} of the binaries were evicted"
            self._report.problem(self._store.local.label, reason)

    def _request(self, line: Line, target: Target, config: str, variant: Variant | Failure) -> str | None:
        """The digest of the binary's key, if the config gets as far as having one."""
        try:
            if isinstance(variant, Failure):
                raise ConfigFailure.of(variant)
            order = Order(line, target, config, frontend.binary_key(variant)[0])
        except ConfigFailure as error:
            self._failed(f"{line.label} [{config}] {_place(line, target)}", error.failure)
            self._advance(line)
            return None
        if len(line.fields["configs"]) == 1 or line.kind == WARMUP:
            self._unsearched.add(Key(order.key.parts))  # without what finds the former key
        if order.key.digest in self._usable:
            self._advance(line)
        elif binary := self._store.get_binary(order.key):
            self._settle(order, binary, "stored")
        else:
            self._usable[order.key.digest] = None
            self._builder.submit(order, variant)
        return order.key.digest

    def add(self, line: Line, target: Target) -> None:
        digests = []
        with contextlib.closing(self._replay.variants(line, target)) as variants:
            for config, variant in variants:
                digests.append(self._request(line, target, config, variant))
                self.collect(everything=False)
        label = f"{line.label} {_place(line, target)}"
        self._undecided.append(_Undecided(label, line.optional, list(filter(None, digests))))


def precompile(
    lines: Iterable[Line],
    targets: Sequence[Target],
    replay: Replay,
    builder: Builder,
    settings: Settings,
    report: Report,
) -> None:
    """Counts distinct binaries as `compiled`, `stored` (already), `too_large` or `failed`."""
    if hooks.needs_own_compiler():
        raise CachetuneError(
            "binaries cannot be stored with this Triton release, or while its dump, override or "
            "always-compile switches or a compiler hook are on"
        )
    run = _Run(replay, builder, settings, report)
    with contextlib.closing(builder):
        for line in lines:
            report.counts["calls"] += 1
            try:
                for target, form in itertools.product(targets, replay.forms(line)):
                    run.add(form, target)
            except Unusable as error:
                report.problem(line.label, str(error))
                report.advance(len(targets) * len(line.fields.get("configs", ())))
        run.collect(everything=True)
    run.keep_unsearched()
    run.check_kept()
