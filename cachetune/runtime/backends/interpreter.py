"""Runs kernels on CPU tensors, in Triton's interpreter. Its times say nothing about a GPU.

Conversions round as on sm_90: to nearest even, and saturating for fp8. `fp8e4b8` and `fp8e5b16` run only
under `TRITON_INTERPRET=1`, as the front end refuses them for sm_90. There is then no IR to read, so every
tensor counts as written and loaded pointers are guessed from the source. `tl.map_elementwise` and a
descriptor's atomics are errors for every type. A GPU's results can differ in these ways:

- Sums, scans and `tl.dot` of narrow floats are computed here in fp64, and rounded once.
- A loop's index is a Python integer, so a bfloat16 tensor times the index stays bfloat16. On a GPU it is
  fp32.
- Triton 3.6 compiles a bfloat16 constant to six decimal places, so 1e-7 becomes 0. Here it keeps its value.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cachetune._triton import access, frontend
from cachetune._triton.interpreter import interpret
from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import Build
from cachetune.compiler.schedule import Priority
from cachetune.core import Key, Settings, devices, log
from cachetune.core.records import Access, Binary, ConfigFailure, FailureKind
from cachetune.runtime.arguments import tensors_in
from cachetune.runtime.backends.base import Backend, Clock, Program, Sample
from cachetune.runtime.call import Grid, Stream


class InterpretedProgram(Program):
    def __init__(self, build: Build) -> None:
        super().__init__(build.binary())
        self.variant = build.variant

    def launch(self, grid: Grid, stream: Stream, values: Mapping[str, Any]) -> None:
        if all(grid):
            on_host = all(tensor.is_cpu for tensor in tensors_in(tuple(values.values())))
            interpret(self.variant, grid, values, on_host)


def _access(variant: Variant) -> Access:
    if not variant.kernel.compilable:
        return access.from_source(variant.signature, variant.kernel.fingerprint.sources)
    lowered = frontend.lower(variant)
    # Triton converts fp8e4b15 in assembly. Any other that such a kernel has is refused when it is reached.
    converts = "fp8e4b15" in repr(variant.signature) or "float8e4b15" in variant.kernel.jit.src
    assembly = "elementwise_inline_asm" in lowered.text and not converts
    if assembly or "tt.extern_elementwise" in lowered.text:
        reason = "Triton's interpreter cannot run libdevice or inline assembly"
        raise ConfigFailure(FailureKind.COMPILE, reason)
    return lowered.access


class Interpreter(Backend):
    name = "interpreter"
    target = devices.DEFAULT_FACTS.target
    device = torch.device("cpu")
    steady = False

    def require(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device.type == "meta":
            raise ValueError(f"argument {name!r} is a meta tensor, which has no data")

    def submit(self, variant: Variant, config: str, settings: Settings, priority: Priority) -> Build:
        """Only the front end runs: it refuses what a GPU's would, and finds the written arguments."""
        if variant.options.ir_override:
            name = variant.kernel.name
            log.once((name, "override"), f"{name}: the interpreter ignores ir_override")
        try:
            found = _access(variant)
        except ConfigFailure as error:
            return Build(variant, settings, error.failure)
        key = Key({**variant.key_parts, "target": self.name})
        return Build(variant, settings, Binary(key, config, {}, b"", found, 0.0))

    def load(self, build: Build, *, trial: bool = False) -> Program:
        if build.variant.kernel.gluon:
            reason = "Triton's interpreter cannot run Gluon kernels; they need a GPU"
            raise ConfigFailure(FailureKind.COMPILE, reason)
        return InterpretedProgram(build)

    def clock(self, *, take_turn: bool) -> contextlib.AbstractContextManager[Clock]:
        return contextlib.nullcontext(self)

    def measure(self, samples: Sequence[Sample], *, may_repeat: bool = True) -> list[float]:
        times = []
        for sample in samples:
            sample.before()
            started = time.perf_counter()
            sample.launch()
            times.append((time.perf_counter() - started) * 1000)
            sample.after()
        return times
