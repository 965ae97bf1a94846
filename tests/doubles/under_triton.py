"""Puts the stand-in for the CUDA driver under Triton's real launcher too. For a process of its own."""

import os
import shutil
import sys

import triton
from triton.backends.nvidia.driver import CudaDriver

from cachetune.core import Target
from cachetune.runtime.backends import gpu
from tests.doubles import driver


def plug_in(folder, capability=90):
    library = driver.build(folder, "-Wl,-soname,libcuda.so.1")
    shutil.copy(folder / "libcuda.so.1", folder / "libcuda.so")  # the name that Triton 3.5 links with
    driver.library = lambda: library
    triton.knobs.nvidia.libcuda_path = str(folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton's modules name functions that the stand-in lacks
    theirs = CudaDriver()
    theirs.get_device_capability = lambda device: divmod(capability, 10)
    theirs.get_current_device = lambda: 0
    theirs.get_current_stream = gpu.raw_stream = lambda device: driver.CURRENT_STREAM
    triton.runtime.driver.set_active(theirs)
    ours = driver.DriverGpu().plug_in()
    ours.target = Target("cuda", capability)
    return ours
