"""Picks the backend for a call."""

import ctypes
import logging

import torch

from cachetune._torch import device_reader, raw_stream
from cachetune._triton.kernel import Kernel
from cachetune.core import CachetuneError, log, process
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.backends.driver import Driver
from cachetune.runtime.backends.gpu import Gpu, NvidiaGpu
from cachetune.runtime.dispatch import native


@process.Part
def _interpreter() -> Backend:
    from cachetune.runtime.backends.interpreter import Interpreter

    return Interpreter()


@process.Part
def _driver() -> Driver:
    library = ctypes.CDLL("libcuda.so.1")
    native.connect(library, raw_stream)
    return Driver(library)


@process.Part
def _gpu(index: int, context: int | None) -> Gpu:
    native.current_device = device_reader()
    return Gpu(index) if context is None else NvidiaGpu(index, _driver())


_has_gpu = process.Part(lambda: torch.cuda.is_initialized() or torch.cuda.is_available())


def current_gpu() -> Gpu:
    index = torch.cuda.current_device()
    context = None if torch.version.hip else _driver().enter(index)
    return _gpu(index, context)


def select(kernel: Kernel | None, wanted: str) -> Backend:
    """The current GPU or the interpreter, by the `backend` setting. Without a kernel, for any."""
    compilable = kernel is None or kernel.compilable
    if wanted != "interpreter" and compilable and _has_gpu():
        return current_gpu()
    if wanted == "gpu":
        cause = "torch finds no GPU" if compilable else "TRITON_INTERPRET is set"
        name = "a kernel" if kernel is None else kernel.name
        raise CachetuneError(f"{name} cannot run: the backend setting is 'gpu', but {cause}")
    if wanted == "auto" and compilable:
        message = "no GPU found: kernels run in Triton's interpreter, whose timings say nothing about a GPU"
        log.once("interpreter", message, logging.INFO)
    return _interpreter()
