"""A driver for Triton that compiles for real and runs nothing. Its kernels fill Proton's buffer by script."""

import ctypes
import itertools
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import _allocation

_handles = itertools.count(1 << 20)
_nanoseconds = itertools.count(0, 5000)


def scope_cycles(warp):
    """What passes between two records."""
    return 100 + 10 * warp


def _program_records(program, metadata, ttgir):
    """One program's part of the buffer: every warp passes each record of the kernel once, in order."""
    marks = re.findall(r'proton\.record (start|end) "(\w+)"', ttgir)
    scopes = list(dict.fromkeys(name for _, name in marks))
    times = () if triton.__version__.startswith("3.5") else (next(_nanoseconds),) * 3
    warps, size = metadata.num_warps, 8 * len(marks)
    data = struct.pack(f"<4I{len(times)}Q", 0xDEADBEEF, program, program, size * warps, *times)
    data += struct.pack(f"<{warps}I", *[size // 4] * warps)
    for warp in range(warps):
        for step, (side, name) in enumerate(marks, 1):
            data += struct.pack(
                "<2I", (side == "end") << 31 | scopes.index(name) << 23, step * scope_cycles(warp)
            )
    return data


class StubDriver:
    __module__ = "triton.backends.nvidia.driver"  # plain kernels are left to any other driver

    def __init__(self):
        self.utils, self.launched, self.on_launch = self, [], lambda arguments: None

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024}

    def load_binary(self, name, code, shared, device):
        return next(_handles), next(_handles), 32, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            if size := metadata.profile_scratch_size:
                allocate = _allocation._profile_allocator.get()
                buffer = allocate(x * y * z * size, metadata.profile_scratch_align, stream)
                ttgir = next(
                    Path(triton.knobs.cache.dir).glob(f"{_folder(metadata.hash)}/*.ttgir")
                ).read_text()
                for program in range(x * y * z):
                    data = _program_records(program, metadata, ttgir)
                    ctypes.memmove(buffer.data_ptr() + program * size, data, len(data))
            if enter is not None:
                enter(launch_metadata)
            self.launched.append(metadata)
            self.on_launch(arguments)
            if leave is not None:
                leave(launch_metadata)

        return launch


def _folder(digest):
    return triton.runtime.cache._base32(digest)


def plug_in_for_proton():
    """For a process of its own: Triton, Proton's real runtime and cachetune, all without a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("proton_libcuda.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", built, source], check=True
        )
        ctypes.CDLL(str(built))
    from triton.profiler.hooks.instrumentation import CudaAllocator

    from cachetune.runtime.backends import gpu
    from tests.doubles.driver import DriverGpu

    def allocate(self, size, alignment, stream):
        self.instrumentation_hook.buffer = torch.zeros(size, dtype=torch.uint8)
        return self.instrumentation_hook.buffer

    CudaAllocator.__call__, gpu.raw_stream = allocate, lambda index: 0
    triton.runtime.driver.set_active(stub := StubDriver())
    DriverGpu(cost=lambda settings: 1 / settings["num_warps"]).plug_in()
    return stub
