"""Reads and drives Triton's `JITFunction` objects, for kernels that have no tuner."""

from triton import jit as triton_jit

__all__ = ["triton_jit"]
