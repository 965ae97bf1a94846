"""What the engine needs from the thing that runs kernels."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import Build
from cachetune.core.records import Binary, Target
from cachetune.core.settings import Settings

Grid = tuple[int, int, int]


class Program(abc.ABC):
    """A variant that is ready to launch."""

    function: Any = None
    """The C extension's handle, if it can launch this."""
    compiled: Any = None
    """Triton's `CompiledKernel`, which a launch returns. The interpreter has none."""
    registers: int | None = None
    spills: int | None = None

    def __init__(self, variant: Variant, binary: Binary) -> None:
        self.variant = variant
        self.binary = binary

    @abc.abstractmethod
    def launch(self, grid: Grid, stream: Any, values: Mapping[str, Any]) -> None:
        """`values` has every parameter, in order. A stream of `None` is the current one."""

    def close(self) -> None:  # noqa: B027
        """Unload a program that was loaded for trials."""


class Sample(Protocol):
    """One launch to be timed, with what has to happen around it."""

    def before(self) -> None: ...
    def launch(self) -> None: ...
    def after(self) -> None: ...


class Clock(Protocol):
    def measure(self, samples: Sequence[Sample], *, may_repeat: bool = True) -> list[float]:
        """Milliseconds for each sample's launch, taken in order."""
        ...


class Backend(abc.ABC):
    """One device."""

    name: str
    """The model. Winners are keyed by it."""
    target: Target
    device: Any
    steady: bool = True
    """Whether its times repeat well enough for a wide spread to mean interference."""
    stuck: bool = False
    """A kernel hung or crashed, so that waiting for the device would block or fail."""

    @abc.abstractmethod
    def admits(self, name: str, tensor: Any) -> bool:
        """Raise `ValueError` if kernels cannot reach the tensor.

        `False` says that they can reach this one, but perhaps not the next from its device.
        """

    @abc.abstractmethod
    def request(
        self, variant: Variant, config: str, settings: Settings, *, urgent: bool = False
    ) -> Build: ...

    @abc.abstractmethod
    def load(self, variant: Variant, build: Build, settings: Settings, *, trial: bool = False) -> Program:
        """Wait for the build and load it. Raises `ConfigFailure`."""

    @abc.abstractmethod
    def clock(self, *, take_turn: bool) -> contextlib.AbstractContextManager[Clock]:
        """Holds whatever timing needs. With `take_turn`, other searches on the device wait meanwhile."""

    @abc.abstractmethod
    def bench(self, sample: Sample) -> float:
        """Milliseconds for one sample, measured at length."""

    def allocate(self, size: int) -> Any:
        """A tensor of this many bytes on the device. Raises `MemoryError`."""
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise MemoryError(f"{size} bytes do not fit on {self.device}") from None

    def on_stream(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        """Make `stream` the current one, unless it is `None`."""
        return contextlib.nullcontext()

    def capturing(self, stream: Any) -> bool:
        return False

    def drain(self) -> None:  # noqa: B027
        """Wait for all work on the device."""

    def settle(self, timeout: float) -> bool:
        """Wait for the current stream, for at most `timeout` seconds. Raises if a kernel crashed."""
        return True
