"""Compiles a manifest's configs into the store, for GPUs that need not be present."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from cachetune._triton import frontend
from cachetune._triton.kernel import Variant
from cachetune.compiler import builds, capacity
from cachetune.core import Binary, ConfigFailure, Failure, Key, Settings, Target
from cachetune.store import open_store
from cachetune.tools.manifest.manifest import WARMUP, Line, Unusable
from cachetune.tools.manifest.replay import Replay
from cachetune.tools.manifest.report import Report
from cachetune.tools.manifest.tally import Tally

_QUEUED_PER_WORKER = 6
"""Enough to keep the workers busy while the front end runs or a module is imported."""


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


def _label(line: Line, config: str, target: Target) -> str:
    return f"{line.label} [{config}] {_place(line, target)}"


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
            builds.wait_for_any([build for _, build in self._builds])
            submitted, self._builds = self._builds, []
            for order, build in submitted:
                if build.outcome is not None:
                    yield order, build.outcome
                else:
                    self._builds.append((order, build))

    def close(self) -> None:
        if self._builds:
            builds.abandon(build for _, build in self._builds)


class _Run:
    """Holds a bounded number of builds."""

    def __init__(self, replay: Replay, builder: Builder, settings: Settings, report: Report) -> None:
        self._replay, self._builder, self._report = replay, builder, report
        self._store = open_store(settings)
        self.tally = Tally(settings, report)

    def _advance(self, line: Line) -> None:
        """Progress is in recorded configs, and general binaries go along with those."""
        self._report.advance(0 if line.general else 1)

    def _settle(self, order: Order, outcome: Binary | Failure, count: str) -> None:
        self.tally.settle(_label(order.line, order.config, order.target), order.key, outcome, count)
        self._advance(order.line)

    def collect(self, *, everything: bool) -> None:
        for order, outcome in self._builder.finished(everything=everything):
            self._settle(order, outcome, "compiled")
        self.tally.decide()

    def _request(self, line: Line, target: Target, config: str, variant: Variant | Failure) -> str | None:
        """The digest of the binary's key, if the config gets as far as having one."""
        try:
            if isinstance(variant, Failure):
                raise ConfigFailure.of(variant)
            order = Order(line, target, config, frontend.binary_key(variant)[0])
        except ConfigFailure as error:
            self.tally.failed(_label(line, config, target), error.failure)
            self._advance(line)
            return None
        if len(line.fields["configs"]) == 1 or line.kind == WARMUP:
            self.tally.needs_no_search(order.key)
        if not self.tally.is_new(order.key):
            self._advance(line)
        elif binary := self._store.get_binary(order.key):
            self._settle(order, binary, "stored")
        else:
            self._builder.submit(order, variant)
        return order.key.digest

    def add(self, line: Line, target: Target) -> None:
        digests = []
        with contextlib.closing(self._replay.variants(line, target)) as variants:
            for config, variant in variants:
                digests.append(self._request(line, target, config, variant))
                self.collect(everything=False)
        label = f"{line.label} {_place(line, target)}"
        self.tally.expect_one_of(label, list(filter(None, digests)), optional=line.optional)


def precompile(
    lines: Iterable[Line],
    targets: Sequence[Target],
    replay: Replay,
    builder: Builder,
    settings: Settings,
    report: Report,
) -> None:
    """Counts distinct binaries as `compiled`, `stored` (already), `too_large` or `failed`."""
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
    run.tally.check_kept()
