"""The processes that search a key together, and what users declare about that. Most kernels have one."""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from cachetune._triton.kernel import Kernel
from cachetune.core import CachetuneError, CannotTime, ConfigFailure, Failure, FailureKind
from cachetune.runner.candidate import Candidate
from cachetune.runner.rules import Rules
from cachetune.runtime.backends.base import Backend, Clock, Sample
from cachetune.runtime.call import Grid

Gather = Callable[[list[float]], Sequence[Sequence[float]]]
T = TypeVar("T")

_KINDS = sorted(FailureKind, key=lambda kind: not kind.doubtful)
"""Of two ranks' failures the later one here is shared, so a sure one goes before a doubtful one."""
_PACKET = 4
"""How many numbers a gather carries beside the rank's status."""
_RUNNING, _NO_MEMORY, _CANNOT_TIME, _FAILED = range(4)


class Ranks:
    """One process by itself. `RanksInStep` overrides the steps that several have to take in another way."""

    alone = True

    def highest(self, numbers: Sequence[float]) -> list[float]:
        """The largest that any rank has in each place."""
        return list(numbers)

    def barrier(self) -> None:
        self.highest([0.0])

    def any(self, condition: bool) -> bool:
        return bool(self.highest([condition])[0])

    def all_equal(self, number: int) -> bool:
        highest, negated_lowest = self.highest([number, -number])
        return highest == -negated_lowest

    def share_failures(self, candidates: Sequence[Candidate]) -> None:
        own = [-1 if each.failure is None else _KINDS.index(each.failure.kind) for each in candidates]
        for candidate, position in zip(candidates, self.highest(own), strict=True):
            if position >= 0 and candidate.failure is None:
                candidate.failure = Failure(_KINDS[int(position)], "it failed on another rank")

    def together(self, work: Callable[[], T]) -> T:
        """Do work that gathers. If it raises on one rank, it raises on all."""
        return work()

    def local(self, knowledge: T) -> T | None:
        """What only this process knows, if that may steer the search."""
        return knowledge

    def batch_size(self, workers: int) -> int:
        return workers

    def check_grid(self, grid: Grid) -> None:
        if not all(grid):
            raise ConfigFailure(FailureKind.GRID, "its grid is empty, so it would win by doing nothing")

    def likeness(self, candidate: Candidate) -> Hashable:
        """Of candidates that are alike in this, only one is timed."""
        return candidate.likeness()

    def adapt(self, rules: Rules) -> Rules:
        return rules

    def clock(self, backend: Backend) -> contextlib.AbstractContextManager[Clock]:
        return backend.clock(take_turn=True)

    def meet(self, backend: Backend) -> None:
        """Wait until the other ranks' kernels have ended."""

    def measure(self, backend: Backend, clock: Clock, samples: Sequence[Sample]) -> list[float]:
        return clock.measure(samples)


def _status_of(error: Exception) -> int:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return _NO_MEMORY
    return _CANNOT_TIME if isinstance(error, CannotTime) else _FAILED


class RanksInStep(Ranks):
    """The ranks of a kernel that talks to its peers. All must make the same launches in the same order.

    Every exchange begins with a gather of one length, so a rank that has to give up can tell the others
    without knowing what they are about to ask.
    """

    alone = False

    def __init__(self, gather: Gather) -> None:
        self._gather = gather
        self._heard: int | None = _RUNNING
        """The worst status in the last exchange, or `None` if that did not end."""

    def _highest(self, numbers: Sequence[float]) -> list[float]:
        rows = self._gather([float(number) for number in numbers])
        return [max(column) for column in zip(*rows, strict=True)]

    def _exchange(self, status: int, numbers: Sequence[float] = ()) -> list[float]:
        fits = len(numbers) <= _PACKET
        packet = [*numbers, *[0.0] * _PACKET][:_PACKET]
        self._heard = None
        worst, *highest = self._highest([status, *packet])
        if worst == _RUNNING and not fits:
            highest = self._highest(numbers)
        self._heard = int(worst)
        return highest[: len(numbers)]

    def highest(self, numbers: Sequence[float]) -> list[float]:
        highest = self._exchange(_RUNNING, numbers)
        if self._heard == _NO_MEMORY:
            raise MemoryError("another rank has no room")
        if self._heard == _CANNOT_TIME:
            raise CannotTime("another rank cannot time it")
        if self._heard == _FAILED:
            raise CachetuneError("the search stopped, because it raised an error on another rank")
        return highest

    def together(self, work: Callable[[], T]) -> T:
        try:
            result = work()
            self.barrier()
            return result
        except Exception as error:
            if self._heard == _RUNNING:
                self._exchange(_status_of(error))
            if self._heard is not None:
                self._exchange(_RUNNING)  # no rank may launch for real while another is still restoring
            raise

    def local(self, knowledge: T) -> None:
        """The ranks' stores may differ."""

    def batch_size(self, workers: int) -> int:
        return 8

    def check_grid(self, grid: Grid) -> None:
        """A rank may have no work of its own."""

    def likeness(self, candidate: Candidate) -> Hashable:
        return candidate.name

    def adapt(self, rules: Rules) -> Rules:
        return dataclasses.replace(rules, timer=None, repeatable=True, in_place=True)

    def clock(self, backend: Backend) -> contextlib.AbstractContextManager[Clock]:
        return backend.clock(take_turn=False)

    def meet(self, backend: Backend) -> None:
        backend.drain()
        self.barrier()

    def measure(self, backend: Backend, clock: Clock, samples: Sequence[Sample]) -> list[float]:
        """A sample's time is its slowest rank's."""
        in_step = [_SampleInStep(sample, self, backend) for sample in samples]
        return self.highest(clock.measure(in_step, may_repeat=False))


@dataclasses.dataclass
class _SampleInStep(Sample):
    """Every rank starts it together, and all finish it before any resets its memory."""

    sample: Sample
    ranks: Ranks
    backend: Backend

    def before(self) -> None:
        self.sample.before()
        self.ranks.meet(self.backend)

    def launch(self) -> None:
        self.sample.launch()

    def after(self) -> None:
        self.ranks.meet(self.backend)
        self.sample.after()


ALONE = Ranks()


@dataclasses.dataclass(frozen=True)
class Declaration:
    repeatable: bool = False
    ranks: Ranks = ALONE


_declared: weakref.WeakKeyDictionary[Any, Declaration] = weakref.WeakKeyDictionary()
declarations = {"epoch": object()}
"""Replaced by each declaration, so that tuners think again about their stand-ins."""


def _python_function(kernel: Any) -> Any:
    function = kernel
    while not inspect.isfunction(function) and hasattr(function, "fn"):
        function = function.fn
    if function is kernel or not inspect.isfunction(function):
        raise TypeError(f"kernel must be a @triton.jit function or a tuner of one, not {kernel!r}")
    return function


def declare(kernel: T, *, repeatable: bool = False, gather: Gather | None = None) -> T:
    """Say how a kernel may be timed, and return it.

    `repeatable`: it writes through pointers that it loads from memory, and running it many times
    does no harm. `gather`: it talks to other ranks, which must all time it together. The function
    takes this rank's list of numbers and returns every rank's.
    """
    if gather is not None and not callable(gather):
        raise TypeError(f"gather must be a function, not {gather!r}")
    ranks = ALONE if gather is None else RanksInStep(gather)
    _declared[_python_function(kernel)] = Declaration(bool(repeatable), ranks)
    declarations["epoch"] = object()
    return kernel


def declared(kernel: Kernel) -> Declaration:
    return _declared.get(kernel.function, Declaration())
