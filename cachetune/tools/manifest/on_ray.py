"""Spreads compiles and searches over a Ray cluster. Ray repeats the task of a worker that dies."""

import contextlib
import dataclasses
import functools
import glob
import logging
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cachetune._triton.kernel import Variant
from cachetune.core import CachetuneError, Failure, FailureKind, Settings
from cachetune.store import manage, open_store, transfer
from cachetune.tools.manifest import tasks
from cachetune.tools.manifest.precompile import Finished, Order
from cachetune.tools.manifest.work import ATTEMPTS, Outcome, Work

try:
    import ray
except ImportError:
    raise CachetuneError("--ray needs Ray: pip install 'cachetune[ray]'") from None

_CONNECT_SECONDS = 10
_RETRIES = 3
_CONFIGS_PER_TASK = 4
"""Neighbouring configs usually share one run of the front end."""

_TASKS_PER_SLOT = 3


def _slots(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


def resource_for(now: Settings) -> str:
    """What a search needs."""
    return "CPU" if now.backend == "interpreter" else "GPU"


def is_driver_of(resource: str) -> bool:
    """Whether the cluster has some, and this is not one of its tasks, which would wait for its own GPU."""
    return ray.get_runtime_context().get_task_id() is None and _slots(resource) > 0


def _knock(address: str) -> None:
    """Ray itself keeps trying an address where nothing listens."""
    parts = urllib.parse.urlsplit(address if "//" in address else f"//{address}")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@contextlib.contextmanager
def connect(address: str, resource: str) -> Iterator[None]:
    """Refuses a cluster that has no `resource`, where tasks would wait for ever."""
    with contextlib.redirect_stdout(sys.stderr):  # Ray passes on what its workers print
        try:
            _knock(address)
            ray.init(address, logging_level=logging.WARNING)
        except Exception as error:  # Ray raises several kinds, from several libraries
            raise CachetuneError(f"cannot reach Ray at {address}: {error}") from None
        try:
            if not _slots(resource):
                raise CachetuneError(f"the Ray cluster at {address} has no {resource}")
            yield
        finally:
            ray.shutdown()


def _reason(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return f"its Ray task failed: {type(cause).__name__}: {str(cause).partition(chr(10))[0]}"


def _next_finished(running: dict[Any, Any], resource: str) -> Any:
    while not (ready := ray.wait(list(running), timeout=60)[0]):
        if not _slots(resource):
            raise CachetuneError(f"the Ray cluster has no {resource} left; what was finished is stored")
    return ready[0]


class RayBuilder:
    def __init__(self, folders: Sequence[str], now: Settings) -> None:
        self._arguments = (folders, tasks.shared_settings(now))
        self._store = open_store(now)
        self._build = ray.remote(num_cpus=1, max_retries=_RETRIES)(tasks.build)
        self._room = _TASKS_PER_SLOT * _slots("CPU")
        self._batch: list[Order] = []
        self._running: dict[Any, list[Order]] = {}

    def _send(self) -> None:
        orders, self._batch = self._batch, []
        if orders:
            line, names = orders[0].line, {order.config for order in orders}
            configs = [config for config in line.fields["configs"] if config["name"] in names]
            part = dataclasses.replace(line, fields={**line.fields, "configs": configs})
            self._running[self._build.remote(part, orders[0].target, *self._arguments)] = orders

    def submit(self, order: Order, variant: Variant) -> None:
        alike = all(other.line is order.line and other.target == order.target for other in self._batch)
        if not alike or len(self._batch) == _CONFIGS_PER_TASK:
            self._send()
        self._batch.append(order)

    def _results(self, task: Any) -> Finished:
        orders = self._running.pop(task)
        try:
            gains, failures = ray.get(task)
        except ray.exceptions.RayError as error:
            yield from ((order, Failure(FailureKind.LOST, _reason(error))) for order in orders)
            return
        gains.add_to(self._store)
        built = {binary.key: binary for binary, _ in gains.binaries}
        for order in orders:
            parts = min((key.differences(order.key) for key in built), key=len, default=["key"])
            other = Failure(FailureKind.LOST, f"a node built it with another {' and '.join(parts)}")
            yield order, built.get(order.key) or failures.get(order.config, other)

    def finished(self, *, everything: bool) -> Finished:
        if everything:
            self._send()
        while len(self._running) > (0 if everything else self._room):
            yield from self._results(_next_finished(self._running, "CPU"))
            self._room = _TASKS_PER_SLOT * max(1, _slots("CPU"))

    def close(self) -> None:
        for task in self._running:
            ray.cancel(task)


def spread(jobs: Sequence[object], work: Work, now: Settings) -> Iterator[Outcome]:
    """Each key races on one whole GPU, in a new process, with the binaries that this store has for it."""
    store, resource = open_store(now), resource_for(now)
    search = ray.remote(num_gpus=int(resource == "GPU"), max_retries=_RETRIES, max_calls=1)(tasks.search)
    shared = {**tasks.shared_settings(now), "jobs": now.jobs}

    @functools.lru_cache(maxsize=8)
    def known(kernels: tuple[str, ...]) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "known.zip")
            transfer.export_bundle(store, path, kernels=list(map(glob.escape, kernels)))
            return ray.put(path.read_bytes() if path.exists() else b"")

    waiting = [(job, 1) for job in reversed(jobs)]
    running: dict[Any, tuple[object, int]] = {}
    while waiting or running:
        while waiting and len(running) <= _TASKS_PER_SLOT * _slots(resource):
            job, attempt = waiting.pop()
            kernels = work.kernels(job)
            incidents = [each for kernel in kernels for each in manage.incidents_of(store, kernel)]
            task = search.remote(job, work, shared, known(kernels), incidents)
            running[task] = job, attempt
        job, attempt = running.pop(task := _next_finished(running, resource))
        try:
            gains, outcomes = ray.get(task)
        except ray.exceptions.RayError as error:
            yield from (Outcome(label, "skipped", _reason(error)) for label in work.labels(job))
            continue
        gains.add_to(store)
        if not all(store.get_tuning(tuning.key) for tuning in gains.tunings):
            raise CachetuneError(f"the store {store.local.label} does not keep what is written to it")
        if gains.incidents and attempt < ATTEMPTS and any(outcome.spoils_worker for outcome in outcomes):
            waiting.append((job, attempt + 1))
        else:
            yield from outcomes
