"""The compiles under way in this process, from the front end's result to the store, and who wants each."""

import dataclasses
import os
import threading
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

from cachetune._triton import access, frontend, stages, toolchain
from cachetune._triton.describer import PLAIN
from cachetune._triton.fingerprint import describe
from cachetune._triton.frontend import FrontEnd
from cachetune._triton.kernel import Variant
from cachetune.compiler import capacity
from cachetune.compiler.pool import CANCELLED, pool
from cachetune.compiler.reports import Report
from cachetune.compiler.schedule import Priority, Task
from cachetune.core import Key, Settings, costs, counters, devices, events, process
from cachetune.core.records import Access, Binary, Failure, FailureKind
from cachetune.store import Store, open_store

_UNSTORED_REMEMBERED = 1024

_latest_environment: list[Mapping[str, str]] = [{}]


def counter_for(variant: Variant) -> str:
    return "jit_compiles" if variant.kernel.plain else "compiles"


def _environment() -> Mapping[str, str]:
    """A copy of `os.environ`, which queued jobs share while it stays the same."""
    now, latest = dict(os.environ), _latest_environment[0]
    if now == latest:
        return latest
    _latest_environment[0] = now
    return now


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that it takes to compile and store one variant. It holds nothing of the kernel's Python."""

    key: Key
    config: str
    job: stages.Job
    access: Access
    counter: str
    expected_seconds: float

    @classmethod
    def of(cls, variant: Variant, key: Key, config: str, lowered: FrontEnd | None) -> "Recipe":
        """`key` and `lowered` are what `frontend.binary_key` gave. Raises `ConfigFailure`."""
        lowered = lowered or frontend.lower(variant)
        found = lowered.access
        if getattr(variant.options, "ir_override", None):  # the code that runs is not the source's
            found = access.everything(variant.signature, found.indirect)
        job = stages.Job(
            text=lowered.text,
            gluon=variant.kernel.gluon,
            target=variant.target,
            options=dict(vars(variant.options)),
            digest=key.digest,
            shared_limit=devices.max_shared_memory(variant.target),
            environment=_environment(),
            knobs=stages.changed_knobs(),
        )
        seconds = costs.compile_seconds(lowered.size, variant.options.num_warps)
        return cls(Key(key.parts), config, job, found, counter_for(variant), seconds)


class Portable(NamedTuple):
    """A compile that one process has taken through the front end for another."""

    recipe: Recipe
    started: events.CompileStarted


def portable(variant: Variant, config: str, store: Store) -> tuple[Key, Portable | None]:
    """The variant's key, and its compile unless the store has the binary. Raises `ConfigFailure`."""
    key, lowered = frontend.binary_key(variant)
    if store.has_binary(key):
        return Key(key.parts), None
    recipe = Recipe.of(variant, key, config, lowered)
    constants = {  # another process could not make sense of a function or a dtype
        name: each if type(each) in PLAIN else describe(each)
        for name, each in variant.named_constants.items()
    }
    signature = {name: str(kind) for name, kind in variant.signature.items()}
    started = events.CompileStarted(variant.kernel.name, signature, constants, dict(vars(variant.options)))
    return recipe.key, Portable(recipe, started)


class ForSearch(NamedTuple):
    """A claim that lasts until the key with this digest has a winner."""

    digest: str
    config: str


class Compile:
    """One variant's way to the store. It goes on for as long as anybody has a claim on it."""

    def __init__(
        self, recipe: Recipe, settings: Settings, started: events.CompileStarted, report: Report | None
    ) -> None:
        self._recipe, self._settings, self._started, self._report = recipe, settings, started, report
        self.slot = (settings.dir, recipe.key.digest)
        self.claims: dict[Hashable, Priority] = {}
        self.outcome: Binary | Failure | None = None
        self.packed_stages = b""
        self.done = threading.Event()
        self.task: Task | None
        self.task = Task(recipe.job, settings.compile_timeout, self._finish, recipe.expected_seconds)

    def _timed_out(self) -> bool:
        return isinstance(self.outcome, Failure) and self.outcome.kind is FailureKind.COMPILER_TIMEOUT

    def timed_out_before(self, timeout: float) -> bool:
        return self._timed_out() and self._settings.compile_timeout < timeout

    def _worth_remembering(self) -> bool:
        """An accident is forgotten, except for a timeout, which each new key would wait for again."""
        accident = isinstance(self.outcome, Failure) and self.outcome.kind.accidental
        return self._timed_out() or not accident

    def _store(self, output: stages.Output, milliseconds: float) -> bool:
        recipe, key = self._recipe, self._recipe.key
        # The output may be a twin's, which differs in these two.
        metadata = {**output.metadata, "hash": key.digest, "num_stages": recipe.job.options["num_stages"]}
        self.outcome = Binary(
            key, recipe.config, metadata, output.code, recipe.access, milliseconds, output.failure
        )
        self.packed_stages = output.stages
        counters.add(recipe.counter)
        compiles().note_pace(recipe.expected_seconds, milliseconds / 1000)
        store, started = open_store(self._settings), time.perf_counter()
        store.put_binary(self.outcome, output.stages)
        if self._report is not None:
            self._report.times.stages = output.seconds
            self._report.times.storing = time.perf_counter() - started
        return store.has_binary(key)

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
            with compiles().lock:
                compiles().retire(self, remember=not stored and self._worth_remembering())
                self.task = None
                del self._recipe  # builds outlive it, and its text is large
                self.done.set()
                compiles().lock.notify_all()

    def queue(self, priority: Priority, rank: int) -> None:
        """Raises `ConfigFailure` if the pool cannot take it."""
        assert self.task is not None
        self.task.rank = rank
        pool().submit(self.task, priority, capacity.worker_count(self._settings))

    def run_here(self) -> None:
        """Compile in this thread. The result is dropped if a variable in its key has changed meanwhile."""
        outcome: stages.Outcome | None = None
        milliseconds = 0.0
        try:
            made, milliseconds = stages.run(self._recipe.job)
            if toolchain.environment() == self._recipe.key.parts["environment"]:
                outcome = made
        finally:  # after an interrupt too, as other threads may wait for it
            self._finish(outcome or CANCELLED, milliseconds)


class Backlog(NamedTuple):
    """The compiles that are not speculative, and an estimate of the time until they end."""

    left: int
    seconds: float


class Compiles:
    """Those under way, and finished ones that the store cannot give back: failures and failed writes."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        """It is notified when a compile ends."""
        self.pending: dict[tuple[Path, str], Compile] = {}
        self._unstored: dict[tuple[Path, str], Compile] = {}
        self._expected_seconds = self._taken_seconds = 1.0

    def join(self, key: Key, settings: Settings, holder: Hashable, priority: Priority) -> Compile | None:
        """Claim the compile of this key, if there is one."""
        slot = (settings.dir, key.digest)
        with self.lock:
            found = self.pending.get(slot) or self._unstored.get(slot)
            if found is None or found.timed_out_before(settings.compile_timeout):
                self._unstored.pop(slot, None)
                return None
            self.claim(found, holder, priority)
            return found

    def add(
        self, compile_: Compile, holder: Hashable, priority: Priority, rank: int = 0, *, queue: bool = True
    ) -> None:
        """Call it with the lock that was held when `join` found none. Raises `ConfigFailure`."""
        if queue:
            compile_.queue(priority, rank)
        compile_.claims[holder] = priority
        self.pending[compile_.slot] = compile_

    def want(
        self, wanted: Portable, settings: Settings, holder: Hashable, priority: Priority, rank: int = 0
    ) -> Compile:
        """Join this compile, or else add it. Raises `ConfigFailure`."""
        recipe, started = wanted
        with self.lock:
            compile_ = self.join(recipe.key, settings, holder, priority)
            if compile_ is None:
                events.emit(started)
                compile_ = Compile(recipe, settings, started, None)
                self.add(compile_, holder, priority, rank)
            return compile_

    def claim(self, compile_: Compile, holder: Hashable, priority: Priority, rank: int | None = None) -> None:
        """Make or change `holder`'s claim. The highest counts, and a search's is only ever raised."""
        with self.lock:
            is_repeat = isinstance(holder, ForSearch) and compile_.claims.get(holder, -1) >= priority
            if compile_.task is not None and not is_repeat:
                compile_.claims[holder] = priority
                pool().reschedule(compile_.task, max(compile_.claims.values()), rank)

    def release(self, compile_: Compile, holder: Hashable) -> None:
        with self.lock:
            if compile_.claims.pop(holder, None) is None or compile_.task is None:
                return
            if compile_.claims:
                pool().reschedule(compile_.task, max(compile_.claims.values()))
            else:
                self.retire(compile_, remember=False)
                pool().cancel([compile_.task])

    def withdraw(self, digest: str, winner: str) -> None:
        """Release the claims for this key's search. Other calls with the key will need the winner."""
        with self.lock:
            for compile_ in list(self.pending.values()):
                for holder in list(compile_.claims):
                    if holder == ForSearch(digest, winner):
                        self.claim(compile_, holder, Priority.AHEAD)
                    elif isinstance(holder, ForSearch) and holder.digest == digest:
                        self.release(compile_, holder)

    def retire(self, compile_: Compile, *, remember: bool) -> None:
        with self.lock:
            if self.pending.get(compile_.slot) is compile_:
                del self.pending[compile_.slot]
            if remember:
                self._unstored[compile_.slot] = compile_
            if len(self._unstored) > _UNSTORED_REMEMBERED:
                del self._unstored[next(iter(self._unstored))]

    def note_pace(self, expected_seconds: float, taken_seconds: float) -> None:
        with self.lock:
            self._expected_seconds += expected_seconds
            self._taken_seconds += taken_seconds

    def backlog(self, workers: int) -> Backlog:
        with self.lock:
            tasks = [each.task for each in self.pending.values() if each.task is not None]
            pace = self._taken_seconds / self._expected_seconds
        needed = [task for task in tasks if task.priority is not Priority.SPECULATIVE]
        left = [max(0.0, pace * task.expected_seconds - task.seconds) for task in needed]
        return Backlog(len(needed), max([sum(left) / workers, *left]))

    def disown(self) -> None:
        """In a forked child, where no thread will finish the parent's compiles."""
        for compile_ in self.pending.values():
            compile_.outcome, compile_.task = CANCELLED, None
            compile_.done = threading.Event()
            compile_.done.set()


compiles = process.Part(Compiles, at_fork=Compiles.disown)
