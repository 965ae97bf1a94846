"""Spreads compiles and searches over a Ray cluster. Ray repeats the task of a worker that dies."""

import contextlib
import dataclasses
import functools
import glob
import logging
import socket
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from cachetune._triton.kernel import Variant
from cachetune.core import CachetuneError, Failure, FailureKind, Settings, log
from cachetune.store import manage, open_store, transfer
from cachetune.tools.manifest import tasks
from cachetune.tools.manifest.precompile import Finished, Order
from cachetune.tools.manifest.work import ATTEMPTS, Outcome, Work

try:
    import ray
except ImportError:
    raise CachetuneError("--ray needs Ray: pip install 'cachetune[ray]'") from None

_CONNECT_SECONDS = 10
_NODE_SECONDS = 30 * 60
"""How long tasks wait while the cluster has no node for them: a machine has to start and fetch its image."""

_POLL_SECONDS = 1.0
_RETRIES = 3
_CONFIGS_PER_TASK = 4
"""Neighbouring configs usually share one run of the front end."""

_TASKS_PER_SLOT = 3
_FIRST_SLOTS = 4
"""An autoscaler adds nodes for the tasks that are queued, so an empty cluster gets those of this many."""


def _slots(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


def _room(resource: str) -> int:
    return _TASKS_PER_SLOT * (_slots(resource) or _FIRST_SLOTS)


def resource_for(now: Settings) -> str:
    """What a search needs."""
    return "CPU" if now.backend == "interpreter" else "GPU"


def _may_grow() -> bool:
    """A cluster that this program's own `ray.init()` started has no autoscaler."""
    node = ray._private.worker._global_node
    return node is None or not node.head


def is_driver_of(resource: str) -> bool:
    """Whether work that needs `resource` should go to the cluster.

    Not from one of its tasks, which would wait for its own GPU. A program with a GPU waits for no node.
    """
    if ray.get_runtime_context().get_task_id() is not None:
        return False
    if _slots(resource):
        return True
    return _may_grow() and not (resource == "GPU" and torch.cuda.is_available())


def _knock(address: str) -> None:
    """Ray itself keeps trying an address where nothing listens."""
    parts = urllib.parse.urlsplit(address if "//" in address else f"//{address}")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@contextlib.contextmanager
def connect(address: str, resource: str) -> Iterator[None]:
    """A cluster that has no `resource` yet may get some once tasks are queued, unless it is a new one."""
    with contextlib.redirect_stdout(sys.stderr):  # Ray passes on what its workers print
        try:
            _knock(address)
            ray.init(address, logging_level=logging.WARNING)
        except Exception as error:  # Ray raises several kinds, from several libraries
            raise CachetuneError(f"cannot reach Ray at {address}: {error}") from None
        try:
            if not (_slots(resource) or _may_grow()):
                raise CachetuneError(f"the Ray cluster at {address} has no {resource}")
            yield
        finally:
            ray.shutdown()


def _reason(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return f"its Ray task failed: {type(cause).__name__}: {str(cause).partition(chr(10))[0]}"


def _next_finished(running: dict[Any, Any], resource: str) -> Any:
    deadline = None
    while not (ready := ray.wait(list(running), timeout=_POLL_SECONDS)[0]):
        lack, minutes = f"the Ray cluster has no {resource}", f"{_NODE_SECONDS / 60:g} minutes"
        if _slots(resource):
            deadline = None
        elif deadline is None:
            deadline = time.monotonic() + _NODE_SECONDS
            way_out = "; the backend setting 'interpreter' would use its CPUs" if resource == "GPU" else ""
            log.say(logging.WARNING, f"{lack}: waiting up to {minutes} for it to add a node{way_out}")
        elif time.monotonic() > deadline:
            raise CachetuneError(
                f"{lack}, and added none in {minutes}: see `ray status`. What was finished is stored"
            )
    return ready[0]


def _cancel(running: dict[Any, Any]) -> None:
    """Tasks that stay queued would make an autoscaler start nodes for nobody."""
    for task in running:
        ray.cancel(task)


class RayBuilder:
    def __init__(self, folders: Sequence[str], now: Settings) -> None:
        self._arguments = (folders, tasks.shared_settings(now))
        self._store = open_store(now)
        self._build = ray.remote(num_cpus=1, max_retries=_RETRIES)(tasks.build)
        self._room = _room("CPU")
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
            self._room = _room("CPU")

    def close(self) -> None:
        _cancel(self._running)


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
        while waiting and len(running) <= _room(resource):
            job, attempt = waiting.pop()
            kernels = work.kernels(job)
            incidents = [each for kernel in kernels for each in manage.incidents_of(store, kernel)]
            task = search.remote(job, work, shared, known(kernels), incidents)
            running[task] = job, attempt
        try:
            task = _next_finished(running, resource)
        except BaseException:
            _cancel(running)
            raise
        job, attempt = running.pop(task)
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
