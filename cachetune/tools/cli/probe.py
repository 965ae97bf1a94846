"""The kernel that `cachetune doctor` compiles."""

import tempfile
from pathlib import Path

import triton
import triton.language as tl

from cachetune._triton.kernel import Kernel, mock_tensor
from cachetune.compiler import builds as compiler
from cachetune.core import settings
from cachetune.core.records import Target


def probe(out):  # type: ignore[no-untyped-def]
    tl.store(out, 1.0)


def compile_probe(target: Target) -> None:
    """Goes through a compile worker, into a store of its own. Raises `ConfigFailure`."""
    kernel, values = Kernel(triton.jit(probe)), {"out": mock_tensor("*fp32")}
    variant = kernel.variant(target, kernel.specialize(target, values), values, {})
    with tempfile.TemporaryDirectory() as folder:
        compiler.request(variant, "probe", settings.Settings(dir=Path(folder))).binary()
