"""Runs kernels on CPU tensors, in Triton's interpreter. Its times say nothing about a GPU."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cachetune._triton import access, frontend
from cachetune._triton.interpreter import interpret
from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import Build
from cachetune.core import devices, log
from cachetune.core.keys import Key
from cachetune.core.records import Binary, ConfigFailure, Failure, FailureKind
from cachetune.core.settings import Settings
from cachetune.runtime.backends.base import Backend, Clock, Grid, Program, Sample


class InterpretedProgram(Program):
    def launch(self, grid: Grid, stream: Any, values: Mapping[str, Any]) -> None:
        if all(grid):
            interpret(self.variant, grid, values)


class Interpreter(Backend):
    name = "interpreter"
    target = devices.DEFAULT_FACTS.target
    device = torch.device("cpu")
    steady = False

    def admits(self, name: str, tensor: Any) -> bool:
        if tensor.device.type == "meta":
            raise ValueError(f"argument {name!r} is a meta tensor, which has no data")
        return True

    def request(self, variant: Variant, config: str, settings: Settings, *, urgent: bool = False) -> Build:
        """Only the front end runs: it refuses what a GPU's would, and finds the written arguments."""
        kernel = variant.kernel
        if variant.options.ir_override:
            log.once((kernel.name, "override"), f"{kernel.name}: the interpreter ignores ir_override")
        try:
            lowered = frontend.lower(variant) if kernel.compilable else None
        except ConfigFailure as error:
            return Build(error.failure)
        if lowered and ("tt.extern_elementwise" in lowered.text or "elementwise_inline_asm" in lowered.text):
            return Build(
                Failure(FailureKind.LAUNCH, "Triton's interpreter cannot run libdevice or inline assembly")
            )
        found = (
            lowered.access if lowered else access.from_source(variant.signature, kernel.fingerprint.sources)
        )
        return Build(Binary(Key({**variant.key_parts, "target": self.name}), config, {}, b"", found, 0.0))

    def load(self, variant: Variant, build: Build, settings: Settings, *, trial: bool = False) -> Program:
        if variant.kernel.jit.is_gluon():
            raise ConfigFailure(
                FailureKind.LAUNCH, "Triton's interpreter cannot run Gluon kernels; they need a GPU"
            )
        return InterpretedProgram(variant, build.binary())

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

    def bench(self, sample: Sample) -> float:
        return statistics.median(self.measure([sample] * 3))
