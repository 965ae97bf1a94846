"""Turns variants into binaries: from the store if it has them, else through the pool and into the store."""

from __future__ import annotations

import collections
import functools
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from cachetune._triton import access, frontend, hooks, public, stages
from cachetune._triton.kernel import Variant
from cachetune.compiler import capacity
from cachetune.compiler.pool import CANCELLED, Outcome, Task, pool
from cachetune.core import counters, devices, events
from cachetune.core.errors import CacheMissError
from cachetune.core.keys import Key
from cachetune.core.records import Binary, ConfigFailure, Failure, FailureKind
from cachetune.core.settings import Settings
from cachetune.store import Store, open_store

_UNSTORED_REMEMBERED = 1024


class Build:
    """A binary that is ready or on its way."""

    def __init__(self, outcome: Binary | Failure | None = None, compiled: Any = None) -> None:
        self.outcome = outcome
        self.compiled = compiled
        """Triton's own `CompiledKernel`, where its compiler had to make the binary."""
        self.task: Task | None = None
        self.waiters = 1
        self.timeout = math.inf
        self.ready = threading.Event()
        if outcome is not None:
            self.ready.set()

    def binary(self) -> Binary:
        """Wait for the compile, which has a time limit. Raises `ConfigFailure`."""
        self.ready.wait()
        assert self.outcome is not None
        failure = self.outcome if isinstance(self.outcome, Failure) else self.outcome.failure
        if failure is not None:
            raise ConfigFailure(failure.kind, failure.reason)
        assert isinstance(self.outcome, Binary)
        return self.outcome


class _Builds:
    """Builds under way, and finished ones that the store cannot give back: failures and failed writes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.pending: dict[tuple[Any, str], Build] = {}
        self.unstored: collections.OrderedDict[tuple[Any, str], Build] = collections.OrderedDict()

    def disown(self) -> None:
        """In a forked child, where no thread will finish the parent's builds."""
        for build in self.pending.values():
            build.outcome, build.ready = CANCELLED, threading.Event()
            build.ready.set()
        self.reset()

    def join(self, key: Key, settings: Settings) -> Build | None:
        with self.lock:
            build = self.pending.get(slot := (settings.dir, key.digest)) or self.unstored.get(slot)
            timed_out = build is not None and getattr(build.outcome, "kind", None) == "compiler_timeout"
            if build is not None and timed_out and settings.compile_timeout > build.timeout:
                self.unstored.pop(slot, None)
                return None
            if build is not None:
                build.waiters += 1
            return build


_builds = _Builds()
os.register_at_fork(after_in_child=_builds.disown)
_default_jobs = functools.cache(capacity.default_jobs)


def worker_count(settings: Settings) -> int:
    return settings.jobs or _default_jobs()


def expected_cost(settings: Mapping[str, Any]) -> float:
    """Ranks configs by compile time, which grows with the elements that each thread handles."""
    blocks = [
        value for name, value in settings.items() if type(value) is int and value > 8 and not name.islower()
    ]
    return math.prod(blocks) / (settings.get("num_warps") or 4)


def _announce(variant: Variant) -> events.CompileStarted:
    started = events.CompileStarted(
        variant.kernel.name, variant.signature, variant.named_constants, vars(variant.options)
    )
    events.emit(started)
    return started


def _compile_here(variant: Variant, config: str) -> Build:
    try:
        binary, compiled = public.compile_variant(variant, config)
    except ConfigFailure as error:
        return Build(error.failure)
    counters.add("compiles")
    return Build(binary, compiled)


class _Compile:
    """One variant's way from the front end to the store."""

    def __init__(
        self, variant: Variant, key: Key, config: str, lowered: frontend.FrontEnd, settings: Settings
    ):
        self._key, self._config, self._access = key, config, lowered.access
        if getattr(variant.options, "ir_override", None):  # the code that runs is not the source's
            self._access = access.everything(variant.signature, lowered.access.indirect)
        self._store: Store = open_store(settings)
        self._slot = (settings.dir, key.digest)
        self._stages_option = variant.options.num_stages
        self._started = _announce(variant)
        self.build = Build()
        self.build.timeout = settings.compile_timeout
        job = stages.Job(
            text=lowered.text,
            gluon=lowered.gluon,
            target=variant.target,
            options=dict(vars(variant.options)),
            digest=key.digest,
            shared_limit=devices.max_shared_memory(variant.target),
            environment=dict(os.environ),
            knobs=stages.changed_knobs(),
        )
        self.task = self.build.task = Task(job, settings.compile_timeout, self._finish)

    def _finish(self, outcome: Outcome, milliseconds: float) -> None:
        build, stored = self.build, False
        try:
            if isinstance(outcome, Failure):
                build.outcome = failure = outcome
            else:
                # The output may be a twin's, which differs in these two.
                metadata = {**outcome.metadata, "hash": self._key.digest, "num_stages": self._stages_option}
                build.outcome = Binary(
                    self._key,
                    self._config,
                    metadata,
                    outcome.code,
                    self._access,
                    milliseconds,
                    outcome.failure,
                )
                failure = outcome.failure  # type: ignore[assignment]
                counters.add("compiles")
                self._store.put_binary(build.outcome, outcome.stages)
                stored = self._store.has_binary(self._key)
            events.emit(events.CompileFinished(self._started, milliseconds, failure))
        except Exception as error:  # the pool's thread has other tasks to serve
            build.outcome = build.outcome or Failure(FailureKind.COMPILE, repr(error))
        finally:
            with _builds.lock:
                if _builds.pending.get(self._slot) is build:
                    del _builds.pending[self._slot]
                if not stored and outcome is not CANCELLED:
                    _builds.unstored[self._slot] = build
                    if len(_builds.unstored) > _UNSTORED_REMEMBERED:
                        _builds.unstored.popitem(last=False)
            build.task = None
            build.ready.set()


def _known(key: Key, settings: Settings, urgent: bool) -> Build | None:
    if build := _builds.join(key, settings):
        if urgent and (task := build.task):
            pool.hurry(task)
        return build
    if binary := open_store(settings).get_binary(key):
        counters.add("binary_hits")
        return Build(binary)
    return None


def is_built(variant: Variant, settings: Settings) -> bool:
    """Whether `request` would answer without compiling."""
    try:
        return open_store(settings).has_binary(frontend.binary_key(variant)[0])
    except ConfigFailure:
        return False


def request(variant: Variant, config: str, settings: Settings, *, urgent: bool = False) -> Build:
    """Start making the binary of `variant`, which belongs to the config of this identity.

    Only the front end runs before this returns. In `strict` mode a miss raises `CacheMissError`.
    """
    if hooks.needs_own_compiler():
        return _compile_here(variant, config)
    try:
        key, lowered = frontend.binary_key(variant)
        if build := _known(key, settings, urgent):
            return build
        if settings.mode == "strict":
            store = open_store(settings)
            store.note_miss(key, reason := store.explain_miss(key))
            raise CacheMissError(f"strict mode: {key.kernel} has no stored binary for {config}: {reason}")
        pool.start(variant.target)
        lowered = lowered or frontend.lower(variant)
    except ConfigFailure as error:
        events.emit(events.CompileFinished(_announce(variant), 0.0, error.failure))
        return Build(error.failure)
    with _builds.lock:
        if build := _builds.join(key, settings):
            return build
        compile_ = _Compile(variant, key, config, lowered, settings)
        compile_.task.urgent = urgent
        pool.submit(compile_.task, worker_count(settings))
        _builds.pending[settings.dir, key.digest] = compile_.build
    return compile_.build


def abandon(builds: Iterable[Build]) -> None:
    """Stop those of the builds that nobody else waits for, and the pool if that leaves it idle."""
    tasks = []
    with _builds.lock:
        for build in builds:
            build.waiters -= 1
            if build.waiters == 0 and (task := build.task):
                tasks.append(task)
        _builds.pending = {slot: build for slot, build in _builds.pending.items() if build.waiters}
        pool.cancel(tasks)
        if pool.idle():
            pool.close()


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Wait until no compile is under way. Gives `False` if `timeout` seconds pass first.

    In `background` mode, each key's next call then runs its race.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        with _builds.lock:
            build = next(iter(_builds.pending.values()), None)
        if build is None:
            return True
        if not build.ready.wait(None if deadline is None else max(0.0, deadline - time.monotonic())):
            return False
