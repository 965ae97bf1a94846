"""The kernel that `cachetune doctor` compiles and launches."""

from typing import Any

import triton
import triton.language as tl

from cachetune._triton.kernel import Kernel, Variant, mock_tensor
from cachetune.core import Target


def probe(total, step):  # type: ignore[no-untyped-def]
    tl.store(total, tl.load(total) + step)


def jitted() -> Any:
    return triton.jit(probe)


def variant(target: Target) -> Variant:
    kernel = Kernel(jitted())
    values = {"total": mock_tensor("*fp32"), "step": 1.0}
    return kernel.variant(target, kernel.specialize(target, values), values, {})
