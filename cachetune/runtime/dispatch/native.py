"""The optional C extension, and how it is connected to the driver and to torch."""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch

from cachetune import _torch
from cachetune.core import Guard, counters, devices, guards, process
from cachetune.runtime.dispatch import detours, values

__all__ = ["checker", "connect", "current_device", "extension", "known", "obstacle", "shortfalls"]

_REMEDY = "install cachetune again with pip's --no-cache-dir, where there are a C compiler and Python.h"
_absence = f"the C extension is not built for this Python ({_REMEDY})"

# On a free-threaded Python the import would turn the GIL on for the whole process or, under PYTHON_GIL=0,
# leave the extension unprotected. Triton is imported by now, and may have turned the GIL on for good.
if getattr(sys, "_is_gil_enabled", lambda: True)():
    try:
        import cachetune.runtime.dispatch._dispatch as extension
    except ImportError as error:
        extension = None  # type: ignore[assignment]
        if not isinstance(error, ModuleNotFoundError):
            _absence = f"the C extension is built but cannot be imported: {error} ({_REMEDY})"
    else:
        counters.launch_counters.append(extension.launches)
else:
    extension = None  # type: ignore[assignment]
    _absence = "Python runs without the GIL, which the C extension needs (PYTHON_GIL=1 turns it on)"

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


def obstacle() -> str | None:
    """Why dispatchers are not the extension's, or `None` if they are."""
    if torch.version.hip:
        return "this torch is for ROCm, and the C extension knows only NVIDIA's driver"
    return _absence if extension is None else None


def _shortfalls(stream_function: int, tensor_functions: tuple[int, ...]) -> list[str]:
    reasons = []
    if not all(tensor_functions):
        reasons.append("C has to ask Python about each tensor: torch's C interface or layout was not found")
    if torch.version.cuda and not stream_function:
        reasons.append("C has to ask Python for the stream: this torch has no C function for it")
    return reasons


def shortfalls() -> list[str]:
    """Why the extension would be slower with this torch than it can be."""
    tensor_functions, _ = _torch.tensor_access()
    return _shortfalls(_torch.stream_access(), tensor_functions)


def checker(watched: tuple[Guard, ...]) -> Callable[[], bool]:
    """A function that says whether these guards hold."""
    return guards.checker(watched) if extension is None else extension.Guards(watched).hold


known = values.Tables(checker)


def connect(driver: ctypes.CDLL, stream_of: Callable[[int], Any]) -> None:
    """Let dispatchers launch through `driver`. `stream_of(device)` serves if torch has no C call for it."""
    if extension is not None:
        addresses = [_torch.address_in(driver, name) for name in _DRIVER_FUNCTIONS]
        stream_function = _torch.stream_access()
        tensor_functions, tensor_layout = _torch.tensor_access()
        for reason in _shortfalls(stream_function, tensor_functions):
            detours.say("all kernels", reason)
        _connected().connect(
            struct.pack(f"{len(addresses)}P", *addresses),
            stream_function,
            tensor_functions,
            tensor_layout,
            (torch.Tensor, torch.nn.Parameter),
            values.lacks_data,
            stream_of,
            (known.types, known.learn_type),
            (known.objects, known.learn_object),
            devices.GRID_LIMITS,
        )
