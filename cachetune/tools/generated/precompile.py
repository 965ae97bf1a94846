"""`precompile`: fills the store with the binaries of any number of generated kernels."""

import contextlib
import dataclasses
import logging
import types
from collections.abc import Iterable, Iterator, Sequence

from cachetune.compiler import capacity
from cachetune.compiler.compiles import Compile, compiles
from cachetune.compiler.pool import pool
from cachetune.compiler.schedule import Priority
from cachetune.core import (
    ConfigFailure,
    Failure,
    FailureKind,
    Key,
    Settings,
    Target,
    devices,
    log,
    settings,
)
from cachetune.decorators.cached_autotune import CachingAutotuner
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.gpu import Gpu
from cachetune.store import open_store
from cachetune.tools.generated import files
from cachetune.tools.generated.files import Fault
from cachetune.tools.generated.forks import Forks
from cachetune.tools.generated.lowering import Job, Lowered, Lowering, Step, fault_of
from cachetune.tools.manifest.report import Report, reporting
from cachetune.tools.manifest.tally import Tally

_JOBS_PER_FORK = 4
"""Fewer do not pay for a fork."""
_QUEUED_PER_WORKER = 16
"""Enough for the forks to go on while the pool starts."""
_EVICTED = Failure(FailureKind.MACHINE, "its binary was evicted at once: max_size is too small")


@dataclasses.dataclass(frozen=True)
class Precompiled:
    """What `precompile` did. `compiled` and `stored` (already) count binaries."""

    kernels: int
    compiled: int
    stored: int
    problems: tuple[str, ...]


class _Run:
    """Holds a bounded number of compiles."""

    def __init__(self, now: Settings, report: Report) -> None:
        self._settings, self._report, self._store = now, report, open_store(now)
        self._room = _QUEUED_PER_WORKER * capacity.worker_count(now)
        self._queued: list[tuple[str, Key, Compile]] = []
        self.tally = Tally(now, report)

    def _request(self, step: Step, target: Target) -> None:
        label = f"{step.place} [{step.config}] for {target.name}"
        if step.key is None:
            assert step.failure is not None
            self.tally.failed(label, step.failure)
            return
        if not self.tally.is_new(step.key):
            return
        if step.portable is None:
            self.tally.settle(label, step.key, self._store.get_binary(step.key) or _EVICTED, "stored")
            return
        try:
            compile_ = compiles().want(step.portable, self._settings, self, Priority.NORMAL)
        except ConfigFailure as error:
            self.tally.settle(label, step.key, error.failure, "compiled")
        else:
            self._queued.append((label, step.key, compile_))

    def add(self, kernel: Lowered) -> None:
        self._report.counts["kernels"] += 1
        faults = []
        for target, steps in kernel.steps.items():
            for step in steps:
                self._request(step, target)
            keys, first = [step.key for step in steps if step.key is not None], steps[0]
            if first.failure is not None and not keys:
                faults.append(Fault(first.place, first.failure.summary))
                continue
            self.tally.expect_one_of(f"{kernel.place} for {target.name}", [key.digest for key in keys])
            if kernel.has_one_config:
                self.tally.needs_no_search(keys[0])
        for fault in dict.fromkeys(faults):  # most are the same for every target
            self._report.problem(*fault)
        self.collect(self._room)

    def collect(self, room: int) -> None:
        """Wait until no more than this many compiles are left. Every compile has a time limit."""
        while True:
            queued, self._queued = self._queued, []
            for label, key, compile_ in queued:
                if compile_.done.is_set() and compile_.outcome is not None:
                    self.tally.settle(label, key, compile_.outcome, "compiled")
                else:
                    self._queued.append((label, key, compile_))
            self.tally.decide()
            if len(self._queued) <= room:
                return
            with compiles().lock:
                compiles().lock.wait_for(lambda: any(each.done.is_set() for *_, each in self._queued))

    def close(self) -> None:
        with compiles().lock:
            for *_, compile_ in self._queued:
                compiles().release(compile_, self)


def jobs_in(paths: Sequence[str], now: Settings) -> Sequence[Job]:
    """Many files are shared out as they are. Few are imported here, so that their kernels can be."""
    found = list(dict.fromkeys(file for path in paths for file in files.listed(path)))
    if len(found) >= _JOBS_PER_FORK * capacity.worker_count(now):
        return found
    return [each for file in found for each in files.load(file)]


def _in_this_process(jobs: Sequence[Job], lowering: Lowering, report: Report) -> Iterator[Lowered | Fault]:
    for job in jobs:
        yield from lowering(job)
        report.advance(1)


def compile_jobs(jobs: Sequence[Job], lowering: Lowering, report: Report) -> None:
    """Counts `kernels`, and distinct binaries as a manifest's `precompile` does."""
    now = lowering.settings
    report.counts["kernels"] = 0
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(contextlib.closing(_Run(now, report)))
        count = min(capacity.worker_count(now) // 2, len(jobs) // _JOBS_PER_FORK)
        forks = stack.enter_context(contextlib.closing(Forks(jobs, lowering)))
        if count:
            pool().start(lowering.targets[0])
        for _ in range(count):
            forks.add()
        for result in forks.results(report.advance) if count else _in_this_process(jobs, lowering, report):
            if isinstance(result, Fault):
                report.problem(*result)
            else:
                run.add(result)
        run.collect(0)
    run.tally.check_kept()


def _kernels_in(given: object) -> list[CachingAutotuner]:
    if isinstance(given, CachingAutotuner):
        return [given]
    if isinstance(given, types.ModuleType):
        return files.kernels_of(vars(given))
    if isinstance(given, Iterable) and not isinstance(given, (str, bytes)):
        return [kernel for each in given for kernel in _kernels_in(each)]
    raise TypeError(
        f"precompile takes kernels of cached_autotune or of a generator, or modules of them, not {given!r}. "
        "Other kernels have no signature before their first call: declare their calls in a Manifest"
    )


def _without_gpu(kernels: Sequence[CachingAutotuner], report: Report) -> None:
    """The interpreter has no binaries, so this only shows which kernels do not compile."""
    for kernel in kernels:
        report.counts["kernels"] += 1
        try:
            kernel.precompile()
        except Exception as error:  # its heuristics and hooks can raise anything
            report.problem(*fault_of(kernel, error))
        report.advance(1)


def _warn(problem: str) -> None:
    log.say(logging.WARNING, log.printable(problem))


def precompile(
    kernels: Iterable[CachingAutotuner | types.ModuleType] | CachingAutotuner | types.ModuleType,
    target: int | str | None = None,
) -> Precompiled:
    """Compile the configs of kernels that have a `meta`, or of all those in modules, side by side.

    Without a `target` it is for the current GPU, and a kernel that has a winner needs only that. A kernel
    that does not compile is a warning and one of the result's `problems`, and the others go on.
    """
    listed = list(dict.fromkeys(_kernels_in(kernels)))
    listed.sort(key=lambda kernel: -len(kernel.configs))  # so that no long list is left to the end
    now = dataclasses.replace(settings.current(), mode="tune")
    backend = selection.select(None, now.backend) if target is None else None
    with reporting("kernels", len(listed), _warn) as report:
        if target is not None:
            compile_jobs(listed, Lowering([devices.parse_target(target)], now), report)
        elif isinstance(backend, Gpu):
            compile_jobs(listed, Lowering([backend.target], now, backend), report)
        else:
            _without_gpu(listed, report)
    counts = report.counts
    return Precompiled(counts["kernels"], counts["compiled"], counts["stored"], tuple(report.problems))
