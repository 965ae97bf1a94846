"""Turns variants into binaries: from the store if it has them, else through the pool and into the store."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

from cachetune._triton import frontend, hooks, public, stages
from cachetune._triton.kernel import Variant
from cachetune._triton.loaded import CompiledKernel, StoredKernel
from cachetune.compiler import feed, misses, reports
from cachetune.compiler.compiles import Compile, Recipe, compiles, counter_for
from cachetune.compiler.pool import pool
from cachetune.compiler.reports import Reporter
from cachetune.compiler.schedule import Priority
from cachetune.core import Settings, counters, events, faults
from cachetune.core.records import Binary, ConfigFailure, Failure, unpack_stages
from cachetune.store import open_store


class Build:
    """One caller's handle on a binary that is ready or on its way."""

    def __init__(
        self,
        variant: Variant,
        settings: Settings,
        source: Binary | Failure | Compile,
        compiled: CompiledKernel | None = None,
        reporter: Reporter | None = None,
        holder: Hashable = None,
    ) -> None:
        self.variant, self._settings, self._source = variant, settings, source
        self._compiled, self._reporter = compiled, reporter
        self._by_triton = compiled is not None
        self._holder = holder

    @property
    def outcome(self) -> Binary | Failure | None:
        """`None` while the compile is under way."""
        if not isinstance(self._source, Compile):
            return self._source
        return self._source.outcome if self._source.done.is_set() else None

    def wait(self) -> Binary | Failure:
        """The outcome, once there is one. Every compile has a time limit."""
        if isinstance(self._source, Compile):
            self._source.done.wait()
        outcome = self.outcome
        assert outcome is not None
        return outcome

    def report(self) -> None:
        """Wait for the outcome, and tell Triton's hooks of it unless they have heard."""
        outcome = self.wait()
        if self._reporter is None:
            return
        if isinstance(outcome, Binary):
            self._reporter.finished(None if self._by_triton else functools.partial(self.as_kernel, outcome))
        else:
            self._reporter.failed()

    def binary(self) -> Binary:
        """Wait for the outcome. Raises `ConfigFailure`."""
        outcome = self.wait()
        if not self.variant.kernel.plain:  # a plain kernel's launcher reports once it has loaded the binary
            self.report()
        if isinstance(outcome, Failure):
            raise ConfigFailure.of(outcome)
        if outcome.failure is not None:
            raise ConfigFailure.of(outcome.failure)
        return outcome

    def _stage_reader(self, binary: Binary) -> Callable[[], Mapping[str, str] | None]:
        if isinstance(self._source, Compile):  # the store may not have taken them
            return functools.partial(unpack_stages, self._source.packed_stages)
        return functools.partial(open_store(self._settings).get_stages, binary.key.digest)

    def as_kernel(self, binary: Binary) -> CompiledKernel:
        if self._compiled is not None:
            return self._compiled
        if not binary.code:  # it is too big, and its compile stopped before the stage that names it
            binary = dataclasses.replace(binary, metadata={"name": binary.key.kernel, **binary.metadata})
        kernel = StoredKernel(self.variant.target, binary, self.variant.source(), self._stage_reader(binary))
        if self.variant.kernel.plain:  # it is loaded once, and hooks must see the one that is
            self._compiled = kernel
        return kernel

    def compiled_kernel(self) -> CompiledKernel:
        """The binary in the form that Triton's launches return. Raises `ConfigFailure`."""
        return self.as_kernel(self.binary())

    @property
    def seconds(self) -> float:
        """How long its compile took, or has taken so far."""
        outcome = self.outcome
        if isinstance(outcome, Binary):
            return outcome.compile_ms / 1000
        task = self._source.task if isinstance(self._source, Compile) else None
        return 0.0 if task is None else task.seconds

    def reschedule(self, priority: Priority) -> None:
        if isinstance(self._source, Compile):
            compiles().claim(self._source, self._holder, priority)

    def detach(self, holder: Hashable = None, priority: Priority = Priority.AHEAD, rank: int = 0) -> None:
        """Pass the claim on, so that the compile goes on without this handle and what that keeps alive."""
        if isinstance(self._source, Compile):
            compiles().claim(self._source, holder, priority, rank)
            self.cancel()

    def cancel(self) -> None:
        """The compile stops unless somebody else has a claim on it."""
        if isinstance(self._source, Compile):
            compiles().release(self._source, self._holder)


def _compile_with_triton(variant: Variant, config: str, settings: Settings, reporter: Reporter) -> Build:
    misses.refuse_own_compiler(variant, settings)
    try:
        binary, compiled = public.compile_variant(variant, config)
    except ConfigFailure as error:
        reporter.failed()
        return Build(variant, settings, error.failure)
    counters.add(counter_for(variant))
    return Build(variant, settings, binary, compiled, reporter)


def _find_or_start(
    variant: Variant,
    config: str,
    settings: Settings,
    priority: Priority,
    reporter: Reporter,
    holder: Hashable,
) -> tuple[Variant, Binary | Compile]:
    key, lowered = frontend.binary_key(variant)
    joined = compiles().join(key, settings, holder, priority)
    if joined is not None:
        return variant, joined
    binary = open_store(settings).get_binary(key)
    found = misses.stored_instead(variant, key, config, settings) if binary is None else (variant, binary)
    if found is not None:
        if not variant.kernel.plain:
            counters.add("binary_hits")
        reporter.time_front_end()
        return found
    reporter.ask()
    # Starting the pool takes longer than most compiles, and a plain kernel's caller has only this one.
    here = variant.kernel.plain and priority is Priority.URGENT and not pool().has_workers()
    if not here:
        pool().start(variant.target)
    if variant.kernel.plain:  # as under Triton, before its front end
        reporter.announce()
    recipe = Recipe.of(variant, key, config, lowered)
    reporter.time_front_end()
    with compiles().lock:
        joined = compiles().join(key, settings, holder, priority)  # another thread may have been quicker
        if joined is not None:
            return variant, joined
        compile_ = Compile(recipe, settings, reporter.announce(), reporter.report)
        compiles().add(compile_, holder, priority, queue=not here)
    if here:
        compile_.run_here()
    return variant, compile_


def _build(
    variant: Variant, config: str, settings: Settings, priority: Priority, reporter: Reporter
) -> Build:
    holder = object()
    try:
        variant, source = _find_or_start(variant, config, settings, priority, reporter, holder)
    except ConfigFailure as error:
        reporter.failed()
        failure = Failure(faults.kind_of(error, error.failure.kind), error.failure.reason)
        events.emit(events.CompileFinished(reporter.announce(), 0.0, failure))
        return Build(variant, settings, failure)
    return Build(variant, settings, source, reporter=reporter, holder=holder)


def submit(variant: Variant, config: str, settings: Settings, priority: Priority = Priority.NORMAL) -> Build:
    """Start making the binary of `variant`, which belongs to the config of this identity.

    Only the front end runs before this returns, unless a plain kernel is `URGENT` and the pool is not up.
    Raises `CompileVetoed` and `CacheMissError`.
    """
    reporter = Reporter(variant, settings)
    reporter.begin()
    if hooks.needs_own_compiler() or (variant.kernel.plain and stages.is_patched(variant.target)):
        build = _compile_with_triton(variant, config, settings, reporter)
    else:
        build = _build(variant, config, settings, priority, reporter)
    report = reporter.report
    if report is not None:
        report.built, report.tell = build.variant, build.report
    return build


def cancel(builds: Iterable[Build | Failure]) -> None:
    with compiles().lock:  # or a worker that one cancel frees would start on the next build
        for build in builds:
            if isinstance(build, Build):
                build.cancel()


def abandon(builds: Iterable[Build | Failure]) -> None:
    """Cancel these builds, and end the pool's processes if that leaves them idle."""
    with compiles().lock:
        cancel(builds)
        if pool().idle():
            pool().close()


def wait_for_any(builds: Collection[Build], timeout: float | None = None) -> None:
    """Return once one of them has an outcome, or after `timeout` seconds."""
    with compiles().lock:
        compiles().lock.wait_for(lambda: any(build.outcome is not None for build in builds), timeout)


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Wait until no compile is under way. Gives `False` if `timeout` seconds pass first.

    In `background` mode, each key's next call then runs its race.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    if not feed.wait(timeout):
        return False
    while True:
        with compiles().lock:
            oldest = next(iter(compiles().pending.values()), None)
        if oldest is None:
            reports.tell()
            return True
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not oldest.done.wait(left):
            return False
