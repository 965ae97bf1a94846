"""The real NVIDIA backend and C dispatcher, on a stand-in driver and with CPU tensors."""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from cachetune import _torch
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.backends.driver import Driver
from cachetune.runtime.backends.gpu import NvidiaGpu
from cachetune.runtime.dispatch import native

CURRENT_STREAM = 0x5000


class LastLaunch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("count", "function", "stream")),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared", ctypes.c_uint32),
        ("parameter_count", ctypes.c_uint32),
        ("sizes", ctypes.c_uint32 * 512),
        ("parameters", ctypes.c_uint8 * 128 * 512),
        ("attributes", ctypes.c_uint32 * 3 * 32),
    )


def build(folder, *flags):
    built, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", *flags, "-o", built, source], check=True)
    return ctypes.CDLL(str(built))


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        return build(folder)


class DriverGpu(NvidiaGpu):
    allocate, on_stream, capturing = Backend.allocate, Backend.on_stream, Backend.capturing
    drain, settle = Backend.drain, Backend.settle

    def __init__(self, cost=lambda settings: 1.0):
        super().__init__(0, Driver(library()))
        self.cost, self.device = cost, torch.device("cpu")
        self.last = LastLaunch.in_dll(library(), "last")
        self.last.parameter_count = 0

    def variable(self, name, kind=ctypes.c_uint64):
        return kind.in_dll(library(), name)

    @contextlib.contextmanager
    def _turn(self):
        yield

    def clock(self, *, take_turn):
        return contextlib.nullcontext(self)

    def measure(self, samples, *, may_repeat=True):
        return [self.cost(sample.candidate.config.all_kwargs()) for sample in samples]

    def captured(self, launch, sizes):
        """The bytes of each parameter that `launch()` gives the driver."""
        self.last.sizes[: len(sizes)], self.last.parameter_count = sizes, len(sizes)
        try:
            launch()
        finally:
            self.last.parameter_count = 0
        return [bytes(value)[:size] for value, size in zip(self.last.parameters, sizes, strict=False)]

    def passed(self, launch):
        """What `captured` gives, sized as in the kernel's PTX."""
        ptx = launch().asm["ptx"]
        entry = ptx[ptx.index(".entry") :].partition(")")[0]
        declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?", entry)
        return self.captured(launch, [int(bits) // 8 * int(count or 1) for bits, count in declared])

    def plug_in(self, patch=setattr):
        """Undo it with `native.extension.disconnect()`."""
        patch(selection, "select", lambda kernel, wanted: self)
        patch(selection, "current_gpu", lambda: self)
        patch(_torch, "stream_access", lambda: 0)  # a CUDA build of torch would ask the real driver
        native.connect(library(), {0: CURRENT_STREAM}.get)
        return self
