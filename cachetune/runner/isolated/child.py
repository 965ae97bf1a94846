"""The child process: it loads binaries, launches them and times them, one request after another.

It is a fresh interpreter that has no jitted function.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from cachetune._triton import loaded
from cachetune.core.errors import first_line, is_out_of_memory
from cachetune.runner.isolated.snapshot import Memory, Snapshot
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Program, Sample
from cachetune.runtime.backends.gpu import allocate_scratch_with_torch
from cachetune.runtime.call import Grid


@dataclasses.dataclass
class _Sample(Sample):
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


class _Server:
    """Its methods are the requests. The parent keeps the time limits."""

    def __init__(self, image: int) -> None:
        self._image = image
        self._samples: dict[str, _Sample] = {}
        self._held = contextlib.ExitStack()

    def open(self, device: torch.device) -> str:
        """Gives the model of the GPU."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.zeros(1, device=device)  # makes the context, or says that there is no room for one
        self._backend = selection.current_gpu()
        self._clock = self._held.enter_context(self._backend.clock(take_turn=False))
        allocate_scratch_with_torch()
        return self._backend.name

    def show(self, snapshot: Snapshot) -> None:
        self._samples.clear()
        vars(self).pop("_memory", None)  # frees the last snapshot before the next is allocated
        self._launches = snapshot.launches
        self._memory = Memory(snapshot, self._backend, self._image)

    def load(self, name: str) -> None:
        launch = self._launches[name]
        compiled = loaded.without_source(self._backend.target, launch.binary, launch.spec.signature)
        program = self._backend.load_binary(launch.binary, launch.spec, compiled, trial=False)
        values = {parameter: self._memory.place(value) for parameter, value in launch.values.items()}
        if program.function is None:
            loaded.build_launcher(compiled)
        self._samples[name] = _Sample(program, launch.grid, values, self._memory)

    def run(self, name: str) -> str | None:
        """Gives the error if the launch was refused, and raises if the kernel crashed."""
        sample, refusal = self._samples[name], None
        sample.before()
        try:
            sample.launch()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            refusal = f"{type(error).__name__}: {error}"[:2000]
        self._backend.settle(math.inf)
        self._memory.survey()
        return refusal

    def measure(self, names: Sequence[str]) -> list[float]:
        return self._clock.measure([self._samples[name] for name in names])


def main(channel: int, image: int) -> None:
    """Answer each `(method, argument)` with `(status, result)`. The first error ends the process."""
    connection, server = Connection(channel), _Server(image)
    try:
        while True:
            method, argument = connection.recv()
            connection.send(("done", getattr(server, method)(argument)))
    except Exception as error:
        status = "full" if is_out_of_memory(error) else "failed"
        connection.send((status, first_line(error) or type(error).__name__))
    finally:
        os._exit(0)  # an orderly exit would wait for the device
