"""Turns variants into binaries: from the store if it has them, else through the pool and into the store."""

import dataclasses
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from cachetune._triton import access, frontend, hooks, public, stages, toolchain
from cachetune._triton.kernel import Variant
from cachetune._triton.loaded import CompiledKernel, StoredKernel
from cachetune.compiler import capacity, misses, reports
from cachetune.compiler.pool import CANCELLED, Priority, Task, pool
from cachetune.compiler.reports import Reporter
from cachetune.core import Key, Settings, counters, devices, events, faults, process
from cachetune.core.records import Binary, ConfigFailure, Failure, FailureKind, unpack_stages
from cachetune.store import open_store

_UNSTORED_REMEMBERED = 1024


def _counter(variant: Variant) -> str:
    return "jit_compiles" if variant.kernel.plain else "compiles"


class _Compile:
    """One variant's way from the front end to the store. Every build of that variant shares it."""

    def __init__(
        self,
        variant: Variant,
        key: Key,
        config: str,
        lowered: frontend.FrontEnd,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._key, self._config, self._settings = key, config, settings
        self._num_stages = variant.options.num_stages
        self._counter = _counter(variant)
        self._access = lowered.access
        if getattr(variant.options, "ir_override", None):  # the code that runs is not the source's
            self._access = access.everything(variant.signature, lowered.access.indirect)
        self._started = reporter.announce()
        self.slot = (settings.dir, key.digest)
        self.wanted_by = 1
        self.report = reporter.report
        self.outcome: Binary | Failure | None = None
        self.packed_stages = b""
        self.done = threading.Event()
        job = stages.Job(
            text=lowered.text,
            gluon=variant.kernel.gluon,
            target=variant.target,
            options=dict(vars(variant.options)),
            digest=key.digest,
            shared_limit=devices.max_shared_memory(variant.target),
            environment=dict(os.environ),
            knobs=stages.changed_knobs(),
        )
        self.task: Task | None = Task(job, settings.compile_timeout, self._finish)

    def _timed_out(self) -> bool:
        return isinstance(self.outcome, Failure) and self.outcome.kind is FailureKind.COMPILER_TIMEOUT

    def timed_out_before(self, timeout: float) -> bool:
        return self._timed_out() and self._settings.compile_timeout < timeout

    def _worth_remembering(self) -> bool:
        """Of accidents only a timeout is, as each new key would wait for it again."""
        accident = isinstance(self.outcome, Failure) and self.outcome.kind.accidental
        return self._timed_out() or not accident

    def _store(self, output: stages.Output, milliseconds: float) -> bool:
        # The output may be a twin's, which differs in these two.
        metadata = {**output.metadata, "hash": self._key.digest, "num_stages": self._num_stages}
        self.outcome = Binary(
            self._key, self._config, metadata, output.code, self._access, milliseconds, output.failure
        )
        self.packed_stages = output.stages
        counters.add(self._counter)
        store, started = open_store(self._settings), time.perf_counter()
        store.put_binary(self.outcome, output.stages)
        if self.report is not None:
            self.report.times.stages = output.seconds
            self.report.times.storing = time.perf_counter() - started
        return store.has_binary(self._key)

    def _finish(self, outcome: stages.Outcome, milliseconds: float) -> None:
        stored = False
        try:
            if isinstance(outcome, Failure):
                self.outcome = outcome
            else:
                stored = self._store(outcome, milliseconds)
            failure = outcome if isinstance(outcome, Failure) else outcome.failure
            events.emit(events.CompileFinished(self._started, milliseconds, failure))
        except Exception as error:  # the pool's thread has other tasks to serve
            self.outcome = self.outcome or Failure(FailureKind.MACHINE, repr(error))
        finally:
            with _compiles().lock:
                _compiles().retire(self, remember=not stored and self._worth_remembering())
                self.task = None
                self.done.set()

    def run_here(self, job: stages.Job) -> None:
        """It is cancelled if the variables that change code no longer are those of its key."""
        outcome: stages.Outcome | None = None
        milliseconds = 0.0
        try:
            made, milliseconds = stages.run(job)
            if toolchain.environment() == self._key.parts["environment"]:
                outcome = made
        finally:  # after an interrupt too, as other threads may wait for it
            self._finish(outcome or CANCELLED, milliseconds)


class _Compiles:
    """Those under way, and finished ones that the store cannot give back: failures and failed writes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pending: dict[tuple[Path, str], _Compile] = {}
        self._unstored: dict[tuple[Path, str], _Compile] = {}

    def join(self, key: Key, settings: Settings, priority: Priority) -> _Compile | None:
        slot = (settings.dir, key.digest)
        with self.lock:
            found = self.pending.get(slot) or self._unstored.get(slot)
            if found is None or found.timed_out_before(settings.compile_timeout):
                self._unstored.pop(slot, None)
                return None
            found.wanted_by += 1
            task = found.task
            if task is not None:
                pool().hurry(task, priority)
            return found

    def leave(self, compile_: _Compile) -> None:
        with self.lock:
            compile_.wanted_by -= 1
            task = compile_.task
            if compile_.wanted_by == 0 and task is not None:
                self.retire(compile_, remember=False)
                pool().cancel([task])

    def retire(self, compile_: _Compile, *, remember: bool) -> None:
        with self.lock:
            if self.pending.get(compile_.slot) is compile_:
                del self.pending[compile_.slot]
            if remember:
                self._unstored[compile_.slot] = compile_
            if len(self._unstored) > _UNSTORED_REMEMBERED:
                del self._unstored[next(iter(self._unstored))]

    def disown(self) -> None:
        """In a forked child, where no thread will finish the parent's compiles."""
        for compile_ in self.pending.values():
            compile_.outcome, compile_.task = CANCELLED, None
            compile_.done = threading.Event()
            compile_.done.set()


_compiles = process.Part(_Compiles, at_fork=_Compiles.disown)
_default_jobs = functools.cache(capacity.default_jobs)


class Build:
    """One caller's handle on a binary that is ready or on its way."""

    def __init__(
        self,
        variant: Variant,
        settings: Settings,
        source: Binary | Failure | _Compile,
        compiled: CompiledKernel | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        self.variant, self._settings, self._source = variant, settings, source
        self._compiled, self._reporter = compiled, reporter
        self._by_triton = compiled is not None
        self._cancelled = False

    @property
    def outcome(self) -> Binary | Failure | None:
        """`None` while the compile is under way."""
        if not isinstance(self._source, _Compile):
            return self._source
        return self._source.outcome if self._source.done.is_set() else None

    def wait(self, timeout: float | None = None) -> None:
        """Return once there is an outcome, or after `timeout` seconds. Every compile has a time limit."""
        if isinstance(self._source, _Compile):
            self._source.done.wait(timeout)

    def report(self) -> None:
        """Wait for the outcome, and tell Triton's hooks of it unless they have heard."""
        self.wait()
        outcome = self.outcome
        if self._reporter is None:
            return
        if isinstance(outcome, Binary):
            self._reporter.finished(None if self._by_triton else functools.partial(self.as_kernel, outcome))
        else:
            self._reporter.failed()

    def binary(self) -> Binary:
        """Wait for the outcome. Raises `ConfigFailure`."""
        self.wait()
        if not self.variant.kernel.plain:
            self.report()
        outcome = self.outcome
        assert outcome is not None
        if isinstance(outcome, Failure):
            raise ConfigFailure.of(outcome)
        if outcome.failure is not None:
            raise ConfigFailure.of(outcome.failure)
        return outcome

    def _stage_reader(self, binary: Binary) -> Callable[[], Mapping[str, str] | None]:
        if isinstance(self._source, _Compile):  # the store may not have taken them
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

    def cancel(self) -> None:
        """The compile stops unless another build wants it."""
        if isinstance(self._source, _Compile) and not self._cancelled:
            self._cancelled = True
            _compiles().leave(self._source)


def worker_count(settings: Settings) -> int:
    return settings.jobs or _default_jobs()


def expected_cost(values: Mapping[str, Any]) -> float:
    """Ranks configs by compile time, which grows with the elements that each thread handles."""
    sizes = [value for name, value in values.items() if type(value) is int and not name.islower()]
    return math.prod(size for size in sizes if size > 8) / (values.get("num_warps") or 4)


def _compile_with_triton(variant: Variant, config: str, settings: Settings, reporter: Reporter) -> Build:
    misses.refuse_own_compiler(variant, settings)
    try:
        binary, compiled = public.compile_variant(variant, config)
    except ConfigFailure as error:
        reporter.failed()
        return Build(variant, settings, error.failure)
    counters.add(_counter(variant))
    return Build(variant, settings, binary, compiled, reporter)


def _find_or_start(
    variant: Variant, config: str, settings: Settings, priority: Priority, reporter: Reporter
) -> tuple[Variant, Binary | _Compile]:
    key, lowered = frontend.binary_key(variant)
    compiles = _compiles()
    joined = compiles.join(key, settings, priority)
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
    lowered = lowered or frontend.lower(variant)
    reporter.time_front_end()
    with compiles.lock:
        joined = compiles.join(key, settings, priority)  # another thread may have been quicker
        if joined is not None:
            return variant, joined
        compile_ = _Compile(variant, key, config, lowered, settings, reporter)
        task = compile_.task
        assert task is not None
        if not here:
            pool().submit(task, priority, worker_count(settings))
        compiles.pending[compile_.slot] = compile_
    if here:
        compile_.run_here(task.job)
    return variant, compile_


def _build(
    variant: Variant, config: str, settings: Settings, priority: Priority, reporter: Reporter
) -> Build:
    try:
        variant, source = _find_or_start(variant, config, settings, priority, reporter)
    except ConfigFailure as error:
        reporter.failed()
        failure = Failure(faults.kind_of(error, error.failure.kind), error.failure.reason)
        events.emit(events.CompileFinished(reporter.announce(), 0.0, failure))
        return Build(variant, settings, failure)
    return Build(variant, settings, source, reporter=reporter)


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


def abandon(builds: Iterable[Build | Failure]) -> None:
    """Cancel these builds, and end the pool's processes if that leaves them idle."""
    with _compiles().lock:  # or a worker that one cancel frees would start on the next build
        for build in builds:
            if isinstance(build, Build):
                build.cancel()
        if pool().idle():
            pool().close()


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Wait until no compile is under way. Gives `False` if `timeout` seconds pass first.

    In `background` mode, each key's next call then runs its race.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        with _compiles().lock:
            oldest = next(iter(_compiles().pending.values()), None)
        if oldest is None:
            reports.tell()
            return True
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not oldest.done.wait(left):
            return False
