"""All use of torch's private interfaces."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_TENSOR_FIELDS = ("data_ptr", "dtype", "device_type", "device_index")


def hide_from_dynamo(function: FunctionT) -> FunctionT:
    """After a graph break, keep `torch.compile` from tracing this function and whatever it calls.

    `torch.compiler.disable` would do, but it imports Dynamo and adds a frame to every call.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def raw_stream(index: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(index))


def profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


def address_in(library: ctypes.CDLL | None, name: str) -> int:
    """A C function's address, or 0 if it is missing."""
    function = getattr(library, name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", name), os.RTLD_NOLOAD)
    except OSError:
        return None


def stream_access() -> int:
    """The address of torch's C function for the current stream."""
    return address_in(_library("libtorch_cuda.so"), "aoti_torch_get_current_cuda_stream")


def tensor_access() -> tuple[tuple[int, ...], int]:
    """torch's C functions for a tensor's fields, and where in the Python object their handle is.

    The place differs between releases, so it is found on a sample and then proved on it.
    """
    library = _library("libtorch_cpu.so")
    functions = tuple(address_in(library, f"aoti_torch_get_{field}") for field in _TENSOR_FIELDS)
    sample = torch.empty(4, dtype=torch.int32, device="cpu")
    if all(functions) and type(sample) is torch.Tensor:
        read_address = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(functions[0])
        for offset in (object.__basicsize__, object.__basicsize__ + 8):
            handle, address = id(sample) + offset, ctypes.c_void_p()
            if ctypes.c_void_p.from_address(handle).value != sample._cdata:
                continue
            status = read_address(handle, ctypes.byref(address))
            if status == 0 and address.value == sample.data_ptr():
                return functions, offset
    return (0, 0, 0, 0), 0
