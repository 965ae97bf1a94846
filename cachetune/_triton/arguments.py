"""Triton's own kinds of argument, and how its NVIDIA launcher passes a tensor descriptor."""

import sys
from typing import Any

import triton.language as tl
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

CONSTEXPR_TYPE = sys.intern("type")
"""The attribute of a `tl.constexpr` that only follows from its value."""

DESCRIPTORS_ROUND = hasattr(TensorDescriptor, "round_f32_to_tf32")
"""Whether a descriptor that is passed without a tensor map has a flag for that."""


def is_constexpr(value: object) -> bool:
    return type(value) is tl.constexpr


def is_wrapper(value: object) -> bool:
    """Whether it is what `triton.reinterpret` gives."""
    return type(value) is TensorWrapper


def is_host_descriptor(value: Any) -> bool:
    """Triton's, Gluon's or a subclass."""
    return all(hasattr(value, name) for name in ("base", "shape", "strides", "block_shape", "padding"))
