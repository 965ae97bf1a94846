"""The optional C extension, and how it is connected to the driver and to torch."""

import ctypes
import functools
from collections.abc import Callable

import torch

from cachetune import _torch
from cachetune.core import Guard, counters, devices, guards, process

try:
    from cachetune.runtime.dispatch import _dispatch as extension
except ImportError:
    extension = None  # type: ignore[assignment]
else:
    counters.direct_launch_counters.append(extension.direct_launches)

__all__ = ["checker", "connect", "extension", "reads"]

_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_DRIVER_FUNCTIONS = ("cuLaunchKernel", "cuCtxGetCurrent", "cuGetErrorString")

_connected = process.Part(lambda: extension, at_fork=lambda module: module.disconnect())


def connect(driver: ctypes.CDLL, stream_of: Callable[[int], int]) -> None:
    """Let dispatchers launch through `driver`. `stream_of(device)` serves if torch has no C call for it."""
    if extension is not None:
        _connected().connect(
            [_torch.address_in(driver, name) for name in _DRIVER_FUNCTIONS],
            _torch.stream_access(),
            *_torch.tensor_access(),
            _TENSOR_TYPES,
            _torch.missing_data,
            stream_of,
            devices.GRID_LIMITS,
        )


def checker(watched: tuple[Guard, ...]) -> Callable[[], bool]:
    """A function that says whether these guards hold."""
    return functools.partial(guards.hold, watched) if extension is None else extension.Guards(watched).hold


def reads(value: object) -> bool:
    """Whether the extension can read this argument by itself."""
    if type(value) is tuple:
        return all(map(reads, value))
    return value is None or type(value) in (*_TENSOR_TYPES, int, float, bool, str)
