"""The child process: it loads binaries, launches them and times them, one request after another.

It is a fresh interpreter that has no jitted function. Both ends of its socket belong to one program.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch

from cachetune._triton.kernel import Parameter
from cachetune.compiler.builds import Build
from cachetune.core.settings import Settings
from cachetune.runner.isolated.snapshot import Launch, Memory, Scene
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend, Grid, Program
from cachetune.runtime.backends.gpu import allocate_scratch_with_torch


def _outline(launch: Launch) -> Any:
    """As much of a `Variant` as loading a binary and Triton's launcher read."""
    parameters = {name: Parameter(name, name in launch.constexprs, None) for name in launch.signature}
    source = SimpleNamespace(signature=dict(launch.signature), constants={})
    return SimpleNamespace(
        kernel=SimpleNamespace(name=launch.binary.key.kernel, parameters=parameters),
        target=launch.target,
        signature=launch.signature,
        source=lambda: source,
    )


@dataclasses.dataclass
class _Sample:
    program: Program
    grid: Grid
    values: dict[str, Any]
    memory: Memory

    def before(self) -> None:
        self.memory.reset()

    def launch(self) -> None:
        self.program.launch(self.grid, None, self.values)

    def after(self) -> None:
        """Hooks stay in the parent."""


class Stage:
    """Its methods are the requests. The parent keeps the time limits."""

    def __init__(self, image: int) -> None:
        self._image = image
        self._samples: dict[str, _Sample] = {}
        self._held = contextlib.ExitStack()

    def open(self, device: Any) -> str:
        """Gives the model of the GPU."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.zeros(1, device=device)  # makes the context, or says that there is no room for one
        kernel: Any = SimpleNamespace(name="the isolated process", compilable=True)
        self._backend: Backend = selection.select(kernel, "gpu")
        self._clock = self._held.enter_context(self._backend.clock(take_turn=False))
        allocate_scratch_with_torch()
        return self._backend.name

    def show(self, scene: Scene) -> None:
        self._samples.clear()
        vars(self).pop("_memory", None)  # before the next is allocated
        self._launches, self._memory = scene.launches, Memory(scene.spans, self._backend, self._image)

    def load(self, name: str) -> None:
        launch = self._launches[name]
        program = self._backend.load(_outline(launch), Build(launch.binary), Settings())
        values = {parameter: self._memory.place(value) for parameter, value in launch.values.items()}
        if program.function is None:
            program.compiled.run  # noqa: B018  Triton builds its launcher now, outside the trial's time.
        self._samples[name] = _Sample(program, launch.grid, values, self._memory)

    def run(self, name: str) -> str | None:
        """Gives the error if the launch was refused, and raises if the kernel crashed."""
        sample, refusal = self._samples[name], None
        sample.before()
        try:
            sample.launch()
        except Exception as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise
            refusal = f"{type(error).__name__}: {error}"[:2000]
        self._backend.settle(math.inf)
        return refusal

    def measure(self, names: Sequence[str]) -> list[float]:
        return self._clock.measure([self._samples[name] for name in names])


def main(channel: int, image: int) -> None:
    """Answer each `(method, argument)` with `(status, result)`. The first error ends the process."""
    connection, stage = Connection(channel), Stage(image)
    try:
        while True:
            method, argument = connection.recv()
            connection.send(("done", getattr(stage, method)(argument)))
    except Exception as error:
        full = isinstance(error, MemoryError) or "out of memory" in str(error)
        text = str(error).strip().partition("\n")[0] or type(error).__name__
        connection.send(("full" if full else "failed", text))
    finally:
        os._exit(0)  # an orderly exit would wait for the device
