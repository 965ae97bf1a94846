"""What a child process needs to repeat launches: binaries, grids, and the arguments with their memory."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch

from cachetune._triton.kernel import Kind
from cachetune.core import Binary, CannotTime
from cachetune.runner import storages
from cachetune.runner.footprint import Footprint
from cachetune.runner.samples import ProtectedSample
from cachetune.runner.storages import Span, View
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import Grid
from cachetune.runtime.launch_spec import LaunchSpec

_CHUNK = 2**26


class CannotIsolate(CannotTime):
    """These trials cannot run in another process."""


@dataclasses.dataclass(frozen=True)
class PortableLaunch:
    binary: Binary
    spec: LaunchSpec
    grid: Grid
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    launches: Mapping[str, PortableLaunch]
    """With a `View` in place of each tensor."""
    positions: Mapping[Span, int]
    """Where each span's bytes are in the image file."""
    restored: list[Span]
    """Launches read what they write here, so each needs the first contents again."""


def _plain_value(name: str, kind: Kind, value: Any) -> Any:
    """The value without any class of the user's, which the child would have to import."""
    if isinstance(kind, tuple):
        return tuple(_plain_value(name, *pair) for pair in zip(kind, value, strict=True))
    if kind == "constexpr" or value is None:
        return None
    if kind.startswith("tensordesc"):
        if type(value).__module__.startswith("triton.") and isinstance(value.base, torch.Tensor):
            return arguments.map_tensors(value, lambda tensor: tensor)  # the next hook may change it
    elif kind.startswith("*"):
        for tensor in arguments.tensors_in(value):
            return tensor
    elif isinstance(value, (int, float)):
        return float(value) if isinstance(value, float) else int(value)
    raise CannotIsolate(f"argument {name!r} ({type(value).__name__}) cannot be copied to another process")


def describe(sample: ProtectedSample) -> PortableLaunch:
    """The launch that the sample is about to make. Its values still hold the parent's tensors."""
    program = sample.candidate.loaded
    spec = LaunchSpec.of(program.binary, program.variant)
    values = {name: _plain_value(name, spec.signature[name], value) for name, value in sample.values.items()}
    return PortableLaunch(program.binary, spec, sample.grid, values)


def _write(data: torch.Tensor, image: int, position: int) -> None:
    try:
        with open(image, "wb", closefd=False) as file:
            file.seek(position)
            for chunk in data.split(_CHUNK):
                file.write(chunk.cpu().numpy())
    except OSError as error:
        raise MemoryError(f"the temporary folder cannot hold the arguments: {error.strerror}") from None


def capture(launches: Mapping[str, PortableLaunch], device: torch.device, image: int) -> Snapshot:
    """Write the memory that the launches can reach to the file `image`."""
    passed = [pair for launch in launches.values() for pair in launch.values.items()]
    found = [(name, t) for name, value in passed for t in arguments.tensors_in(value) if t.data_ptr()]
    for name, tensor in found:
        if tensor.device != device or tensor.data_ptr() % tensor.element_size():
            raise CannotIsolate(f"argument {name!r} is misaligned, or not in the memory of {device}")
    reads = {name for launch in launches.values() for name in launch.binary.access.reads}
    writes = {name for launch in launches.values() for name in launch.binary.access.writes}
    positions, restored, position = {}, [], 0
    for span, members in storages.spans_of(tensor for _, tensor in found).items():
        for storage in members:
            _write(storage, image, position + storage.data_ptr() - span.start)
        positions[span] = position
        position += span.size
        names = {name for name, tensor in found if span.holds(device, tensor.data_ptr())}
        if names & reads and names & writes:
            restored.append(span)
    portable = {
        name: dataclasses.replace(launch, values=arguments.map_named(launch.values, View.of))
        for name, launch in launches.items()
    }
    return Snapshot(portable, positions, restored)


class Memory:
    """A snapshot's memory, in the child."""

    def __init__(self, snapshot: Snapshot, backend: Backend, image: int) -> None:
        self._copies = {span: span.make_room(backend.allocate) for span in snapshot.positions}
        for span, copy in self._copies.items():
            for number, chunk in enumerate(copy.split(_CHUNK)):
                host = torch.empty(len(chunk), dtype=torch.uint8)
                os.preadv(image, [host.numpy()], snapshot.positions[span] + number * _CHUNK)
                chunk.copy_(host)
        restored = [self._copies[span] for span in snapshot.restored]
        allocate = backend.allocate
        self._footprints = [
            Footprint(copy, allocate(len(copy)).copy_(copy), backend, thorough=True) for copy in restored
        ]

    def place(self, value: Any) -> Any:
        """The argument with tensors in place of its views."""
        if isinstance(value, View):
            return storages.place(self._copies, value)
        if isinstance(value, tuple):
            return tuple(map(self.place, value))
        if arguments.is_descriptor(value):
            vars(value)["base"] = self.place(value.base)
        return value

    def survey(self) -> None:
        for footprint in self._footprints:
            footprint.survey()

    def reset(self) -> None:
        for footprint in self._footprints:
            footprint.undo()
