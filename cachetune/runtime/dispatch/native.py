"""The optional C extension, and how it is connected to the driver and to torch."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch

from cachetune import _torch
from cachetune.core import Guard, counters, devices, guards, process
from cachetune.runtime.dispatch import values

try:
    from cachetune.runtime.dispatch import _dispatch as extension
except ImportError:
    extension = None  # type: ignore[assignment]
else:
    counters.launch_counters.append(extension.launches)

__all__ = ["checker", "connect", "current_device", "dispatches", "extension", "known"]

_DRIVER_FUNCTIONS = (  # in the order of dispatch.h's Driver
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuPointerGetAttribute",
    "cuCtxGetCurrent",
    "cuGetErrorString",
    "cuDriverGetVersion",
)

_connected = process.Part(lambda: extension, at_fork=lambda module: module.disconnect())

current_device: Callable[[], int] = int
"""Stays at 0 until a GPU is in use, because asking torch would start one."""


def dispatches() -> bool:
    """Whether dispatchers are the extension's. It knows only NVIDIA's driver."""
    return extension is not None and not torch.version.hip


def checker(watched: tuple[Guard, ...]) -> Callable[[], bool]:
    """A function that says whether these guards hold."""
    return guards.checker(watched) if extension is None else extension.Guards(watched).hold


known = values.Tables(checker)


def connect(driver: ctypes.CDLL, stream_of: Callable[[int], Any]) -> None:
    """Let dispatchers launch through `driver`. `stream_of(device)` serves if torch has no C call for it."""
    if extension is not None:
        addresses = [_torch.address_in(driver, name) for name in _DRIVER_FUNCTIONS]
        _connected().connect(
            struct.pack(f"{len(addresses)}P", *addresses),
            _torch.stream_access(),
            *_torch.tensor_access(),
            (torch.Tensor, torch.nn.Parameter),
            values.lacks_data,
            stream_of,
            (known.types, known.learn_type),
            (known.objects, known.learn_object),
            devices.GRID_LIMITS,
        )
