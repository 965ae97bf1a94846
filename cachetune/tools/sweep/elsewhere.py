"""Sends a sweep's keys to this machine's other GPUs, or to the Ray cluster that the program has joined."""

import contextlib
import dataclasses
import glob
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cachetune.compiler import capacity
from cachetune.core import CachetuneError, Settings, Tuning, log, names, settings
from cachetune.runtime.backends.gpu import allocate_scratch_with_torch
from cachetune.store import manage, open_store
from cachetune.tools.manifest import on_gpus, references
from cachetune.tools.manifest.manifest import Unusable
from cachetune.tools.manifest.work import Outcome
from cachetune.tools.sweep import launches
from cachetune.tools.sweep.here import Sweeper
from cachetune.tools.sweep.plan import Plan
from cachetune.tools.sweep.search import Share

_state = {"is worker": False}
"""Importing the user's module may call `sweep` again."""


class _Pickler(pickle.Pickler):
    """For the program's own workers. Functions and classes go by reference, as a manifest's kernels do."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            raise Unusable("it holds a tensor")
        is_scripts = isinstance(value, type) and value.__module__ == names.SCRIPT
        if not (is_scripts or isinstance(value, types.FunctionType)):
            return None
        home = references.globals_of(value.__module__)
        found = references.locate(home, lambda other: other is value, value.__qualname__)
        if found is None:
            raise Unusable(f"{value.__qualname__} is no top-level name of a module or script file")
        return found


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: Any) -> Any:
        return references.Resolver(["."])(reference)


class _Job(NamedTuple):
    place: int
    start: float


class _Worker:
    def __init__(self, packed: bytes) -> None:
        _state["is worker"] = True
        allocate_scratch_with_torch()
        self._packed, self._stack = packed, contextlib.ExitStack()
        self._sweeper: Sweeper | None = None

    def __call__(self, job: _Job) -> list[Outcome]:
        try:
            plan, keys = _Unpickler(io.BytesIO(self._packed)).load()
            self._sweeper = self._sweeper or Sweeper(plan, self._stack.enter_context(launches.watching()))
            share = Share(capacity.worker_count(settings.current()), job.start)
            return [Outcome(str(job.place), "tuned", tuning=self._sweeper.sweep(keys[job.place], share))]
        except Exception as error:  # from the user's functions, or from the device
            is_stuck = self._sweeper is not None and self._sweeper.backend.stuck
            return [Outcome(str(job.place), "skipped", f"{type(error).__name__}: {error}", is_stuck)]


@dataclasses.dataclass(frozen=True)
class _Work:
    packed: bytes
    known: tuple[str, ...] = ()

    def start(self) -> Callable[[_Job], list[Outcome]]:
        return _Worker(self.packed)

    def labels(self, job: _Job) -> list[str]:
        return [str(job.place)]

    def kernels(self, job: _Job) -> tuple[str, ...]:
        return self.known


def _ray_is_ready(now: Settings) -> bool:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    from cachetune.tools.manifest import on_ray

    return on_ray.is_driver_of(on_ray.resource_for(now))


def like_gpus(now: Settings) -> list[int | None]:
    """Those of the current one's model. A rank of a distributed program keeps to its own."""
    if "LOCAL_RANK" in os.environ or (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    ):
        return []
    gpus = [gpu for gpu in on_gpus.visible(now) if gpu is not None]
    return [gpu for gpu in gpus if torch.cuda.get_device_name(gpu) == torch.cuda.get_device_name()]


def _known_kernels(plan: Plan, now: Settings) -> tuple[str, ...]:
    found = {names.bare(plan.name)}
    for tuning in manage.tunings(open_store(now), [glob.escape(names.bare(plan.name))]):
        found.update(map(names.bare, tuning.kernels))
    return tuple(sorted(found))


def _on_ray(plan: Plan, packed: bytes, count: int, now: Settings) -> Iterator[Outcome]:
    """Nodes share no store. So the first key goes alone, and the others get its binaries."""
    from cachetune.tools.manifest import on_ray

    jobs = [_Job(place, 0.0) for place in range(count)]
    for part in (jobs[:1], jobs[1:]):
        yield from on_ray.spread(part, _Work(packed, _known_kernels(plan, now)), now)


def sweep(plan: Plan, keys: Sequence[Mapping[str, Any]], now: Settings) -> dict[int, Tuning]:
    """The keys that other processes have decided, by their place. The caller sweeps the rest."""
    if _state["is worker"]:
        return {}
    on_ray, gpus = _ray_is_ready(now), like_gpus(now)[: len(keys)]
    if not on_ray and len(gpus) < 2:
        return {}
    packed = io.BytesIO()
    try:
        _Pickler(packed).dump((plan, keys))
    except (Unusable, pickle.PicklingError, TypeError, AttributeError) as error:
        log.once((plan.name, "here"), log.printable(f"{plan.name} is swept in this process alone: {error}"))
        return {}
    if on_ray:
        outcomes = list(_on_ray(plan, packed.getvalue(), len(keys), now))
    else:
        jobs = [_Job(place, place % len(gpus) / len(gpus)) for place in range(len(keys))]
        outcomes = list(on_gpus.spread(jobs, _Work(packed.getvalue()), now, gpus))
    for outcome in outcomes:
        if outcome.tuning is None:
            message = log.printable(f"{plan.name}: a worker could not sweep {keys[int(outcome.label)]}")
            if on_ray:
                raise CachetuneError(f"{message}, and the other keys are stored: {outcome.reason}")
            log.once(message, f"{message}, so this process does: {outcome.reason}")
    return {int(outcome.label): outcome.tuning for outcome in outcomes if outcome.tuning is not None}
