"""What the engine needs from the thing that runs kernels."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch

from cachetune._triton import loaded
from cachetune._triton.kernel import Variant
from cachetune._triton.loaded import CompiledKernel
from cachetune.compiler import builds
from cachetune.compiler.builds import Build
from cachetune.compiler.schedule import Priority
from cachetune.core import Binary, Settings, Target, events
from cachetune.runtime.backends import comparison
from cachetune.runtime.call import Grid, Stream

if TYPE_CHECKING:
    from cachetune.runtime.dispatch._dispatch import Function

Repeater = Callable[[Grid, Stream, Mapping[str, Any]], None]


class Program(abc.ABC):
    """A binary that is loaded and ready to launch."""

    variant: Variant
    """Set by `Backend.load`. An isolated child has none."""
    function: "Function | None" = None
    """The C extension's handle, if it can launch this."""
    compiled: CompiledKernel | None = None
    """What a launch returns. The interpreter has none."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary

    @abc.abstractmethod
    def launch(self, grid: Grid, stream: Stream, values: Mapping[str, Any]) -> None:
        """`values` has every parameter, in order."""

    def repeater(self, values: Mapping[str, Any]) -> Repeater:
        """A quicker `launch`, for values like these and for as long as Triton's hooks stay as they are."""
        return self.launch

    def announce(self, values: Mapping[str, Any], *, trial: bool) -> None:
        """Tell the listeners of the launch that follows."""
        if events.launch_listeners:
            loaded.announced.kernel = self.compiled
            events.emit(Launched(self, values, trial))

    def close(self) -> None:  # noqa: B027
        """Unload a program that was loaded for trials."""


@dataclasses.dataclass(frozen=True)
class Launched(events.LaunchEvent):
    program: Program
    values: Mapping[str, Any]
    trial: bool


class Sample(Protocol):
    """One launch to be timed, with what has to happen around it."""

    def before(self) -> None: ...
    def launch(self) -> None: ...
    def after(self) -> None: ...

    def __call__(self) -> None:
        self.before()
        self.launch()
        self.after()


class Clock(Protocol):
    def measure(self, samples: Sequence[Sample], *, may_repeat: bool = True) -> list[float]:
        """Milliseconds for each sample's launch, taken in order."""


class Backend(abc.ABC):
    """One device."""

    name: str
    """The model. Winners are keyed by it."""
    sm_count: int | None = None
    """Set for a GPU."""
    target: Target
    device: torch.device
    steady: bool = True
    """Whether its times repeat well enough for a wide spread to mean interference."""
    stuck: bool = False
    """A kernel hung or crashed, so that waiting for the device would block or fail."""

    @abc.abstractmethod
    def require(self, name: str, tensor: torch.Tensor) -> None:
        """Raise `ValueError` if kernels cannot reach the tensor."""

    def submit(self, variant: Variant, config: str, settings: Settings, priority: Priority) -> Build:
        return builds.submit(variant, config, settings, priority)

    @abc.abstractmethod
    def load(self, build: Build, *, trial: bool = False) -> Program:
        """Wait for the build and load it. Raises `ConfigFailure`."""

    @abc.abstractmethod
    def clock(self, *, take_turn: bool) -> contextlib.AbstractContextManager[Clock]:
        """Holds whatever timing needs. With `take_turn`, other searches on the device wait meanwhile."""

    def allocate(self, size: int) -> torch.Tensor:
        """A tensor of this many bytes on the device. Raises `MemoryError`."""
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise MemoryError(f"{size} bytes do not fit on {self.device}") from None

    def differing(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """For each block of two tensors of bytes, whether they differ there."""
        return comparison.by_torch(left, right, self.allocate)

    def on_stream(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        """Make `stream` the current one, unless it is `None`."""
        return contextlib.nullcontext()

    def capturing(self, stream: Stream) -> bool:
        return False

    def beside_captures(self) -> contextlib.AbstractContextManager[object]:
        """Let this thread allocate, free and wait without breaking a graph capture that is under way."""
        return contextlib.nullcontext()

    def drain(self) -> None:  # noqa: B027
        """Wait for the work on the device."""

    def settle(self, timeout: float) -> bool:
        """Wait for the current stream, for at most `timeout` seconds. Raises if a kernel crashed."""
        return True
