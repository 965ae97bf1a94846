"""Takes generated kernels through the front end, as far as recipes that any process can compile."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cachetune._triton import frontend
from cachetune.compiler.compiles import Portable, portable
from cachetune.core import CachetuneError, ConfigFailure, Failure, Key, Settings, Target
from cachetune.decorators.cached_autotune import CachingAutotuner
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.batches import Batch
from cachetune.runtime.configs import Config, by_identity
from cachetune.store import open_store
from cachetune.tools.generated import files
from cachetune.tools.generated.files import Fault
from cachetune.tuning import lookup

Job = CachingAutotuner | Path | Fault


@dataclasses.dataclass(frozen=True)
class Step:
    """One config. It has a `failure`, or else a `key`, and a `portable` too if the store lacks that."""

    config: str
    place: str
    failure: Failure | None = None
    key: Key | None = None
    portable: Portable | None = None


@dataclasses.dataclass(frozen=True)
class Lowered:
    """One kernel, with its configs for each target."""

    place: str
    steps: Mapping[Target, Sequence[Step]]
    has_one_config: bool


def place_of(job: Job, error: BaseException | None = None) -> str:
    """Where to report it: for a kernel the line of the front end's error, or else of its definition."""
    if isinstance(job, Path):
        return str(job)
    if isinstance(job, Fault):
        return job.place
    kernel = job._attached.kernel
    return f"{kernel.function.__code__.co_filename}, line {frontend.line_of(kernel, error)}: {kernel.name}"


def fault_of(job: Job, error: Exception) -> Fault:
    return Fault(place_of(job), f"{type(error).__name__}: {error}")


@dataclasses.dataclass(frozen=True)
class Lowering:
    targets: Sequence[Target]
    settings: Settings
    backend: Backend | None = None
    """With it, a kernel that has a winner for this GPU needs only that."""

    def _step(self, tuner: CachingAutotuner, batch: Batch, name: str, config: Config, place: str) -> Step:
        try:
            key, missing = portable(batch.variant(config), name, open_store(self.settings))
        except ConfigFailure as error:
            return Step(name, place_of(tuner, error.__cause__), failure=error.failure)
        return Step(name, place, key=key, portable=missing)

    def _kernel(self, tuner: CachingAutotuner) -> Lowered:
        call, place, configs = tuner._example_call(), place_of(tuner), by_identity(tuner.configs)
        if not tuner._attached.kernel.compilable:
            raise CachetuneError("it cannot be compiled while TRITON_INTERPRET is set")
        has_one_config = len(configs) == 1
        if self.backend is not None:
            choice = lookup.look_up(tuner._tuner.problem(call, self.backend)).choice
            configs = configs if choice is None else {choice.name: choice.config}
        steps = {}
        for target in self.targets:
            batch = Batch(tuner._binder, call, target, self.settings)
            steps[target] = [self._step(tuner, batch, name, each, place) for name, each in configs.items()]
        return Lowered(place, steps, has_one_config)

    def __call__(self, job: Job) -> Iterator[Lowered | Fault]:
        for found in files.load(job) if isinstance(job, Path) else [job]:
            try:
                yield found if isinstance(found, Fault) else self._kernel(found)
            except Exception as error:  # its heuristics and hooks can raise anything
                yield fault_of(found, error)
