"""The kernel that `cachetune doctor` compiles."""

import triton
import triton.language as tl

from cachetune._triton.kernel import Kernel, Variant, mock_tensor
from cachetune.core import Target


def probe(out):  # type: ignore[no-untyped-def]
    tl.store(out, 1.0)


def variant(target: Target) -> Variant:
    kernel = Kernel(triton.jit(probe))
    values = {"out": mock_tensor("*fp32")}
    return kernel.variant(target, kernel.specialize(target, values), values, {})
