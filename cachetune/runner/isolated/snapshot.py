"""What a child process needs to repeat launches: binaries, grids, and the arguments with their memory."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cachetune.core.records import Binary, Target
from cachetune.runner import protection as arguments
from cachetune.runtime.backends.base import Backend, Grid, Program

_CHUNK = 2**26


class CannotIsolate(Exception):
    """These trials cannot run in another process."""


@dataclasses.dataclass(frozen=True)
class View:
    """Stands for a tensor, by its address in the parent."""

    address: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclasses.dataclass
class Span:
    """Storages that overlap. The child's copy has the same alignment."""

    start: int
    end: int
    position: int
    """Where its bytes are in the image file."""
    restored: bool = False
    """Launches read what they write here, so each needs the first contents again."""

    def holds(self, address: int) -> bool:
        return self.start <= address < self.end


@dataclasses.dataclass(frozen=True)
class Launch:
    binary: Binary
    target: Target
    signature: Mapping[str, Any]
    constexprs: frozenset[str]
    grid: Grid
    values: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Scene:
    spans: Sequence[Span]
    launches: Mapping[str, Launch]


def _plain_kind(kind: Any) -> Any:
    return tuple(map(_plain_kind, kind)) if isinstance(kind, tuple) else kind


def _plain_value(name: str, kind: Any, value: Any) -> Any:
    """The value without any class of the user's, which the child would have to import."""
    if isinstance(kind, tuple):
        return tuple(_plain_value(name, *pair) for pair in zip(kind, value, strict=True))
    if kind == "constexpr" or value is None:
        return None
    if kind.startswith("tensordesc"):
        if type(value).__module__.startswith("triton.") and isinstance(value.base, torch.Tensor):
            return arguments.map_tensors(value, lambda tensor: tensor)  # the next hook may change it
    elif kind.startswith("*"):
        if (tensor := next(arguments.tensors_in(value), None)) is not None:
            return tensor
    elif isinstance(value, (int, float)):
        return float(value) if isinstance(value, float) else int(value)
    raise CannotIsolate(f"argument {name!r} ({type(value).__name__}) cannot be copied to another process")


def describe(program: Program, grid: Grid, values: Mapping[str, Any]) -> Launch:
    """A launch whose values still hold the parent's tensors."""
    variant = program.variant
    signature = {name: _plain_kind(kind) for name, kind in variant.signature.items()}
    constexprs = frozenset(p.name for p in variant.kernel.parameters.values() if p.constexpr)
    plain = {name: _plain_value(name, signature[name], value) for name, value in values.items()}
    return Launch(program.binary, variant.target, signature, constexprs, grid, plain)


def _write(storage: Any, image: int, position: int) -> None:
    data = arguments.bytes_of(storage)
    with open(image, "wb", closefd=False) as file:
        file.seek(position)
        for chunk in data.split(_CHUNK):
            file.write(chunk.cpu().numpy())


def _save(tensors: Sequence[Any], image: int) -> list[Span]:
    storages = {(s.data_ptr(), s.nbytes()): s for tensor in tensors for s in [tensor.untyped_storage()]}
    spans: list[Span] = []
    for start, size in sorted(storages):
        if not spans or start >= spans[-1].end:
            spans.append(Span(start, start, sum(span.end - span.start for span in spans)))
        spans[-1].end = max(spans[-1].end, start + size)
        try:
            _write(storages[start, size], image, spans[-1].position + start - spans[-1].start)
        except OSError as error:
            raise MemoryError(f"the temporary folder cannot hold the arguments: {error.strerror}") from None
    return spans


def _view(tensor: Any) -> View:
    return View(tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tuple(tensor.stride()))


def capture(launches: Mapping[str, Launch], device: Any, image: int) -> Scene:
    """Write the memory that the launches can reach to the file `image`."""
    found = [
        (name, tensor)
        for launch in launches.values()
        for name, value in launch.values.items()
        for tensor in arguments.tensors_in(value)
        if tensor.data_ptr()
    ]
    for name, tensor in found:
        if tensor.device != device or tensor.data_ptr() % tensor.element_size():
            raise CannotIsolate(f"argument {name!r} is misaligned, or not in the memory of {device}")
    spans = _save([tensor for _, tensor in found], image)
    reads = {name for launch in launches.values() for name in launch.binary.access.reads}
    writes = {name for launch in launches.values() for name in launch.binary.access.writes}
    for span in spans:
        names = {name for name, tensor in found if span.holds(tensor.data_ptr())}
        span.restored = bool(names & reads and names & writes)

    def portable(launch: Launch) -> Launch:
        values = {name: arguments.map_tensors(value, _view) for name, value in launch.values.items()}
        return dataclasses.replace(launch, values=values)

    return Scene(spans, {name: portable(launch) for name, launch in launches.items()})


class Memory:
    """A scene's memory, in the child."""

    def __init__(self, spans: Sequence[Span], backend: Backend, image: int) -> None:
        self._device = backend.device
        self._copies = [(span, self._read(span, backend, image)) for span in spans]
        self._backups = [
            (data, backend.allocate(len(data)).copy_(data)) for span, data in self._copies if span.restored
        ]

    @staticmethod
    def _read(span: Span, backend: Backend, image: int) -> Any:
        room = backend.allocate(span.end - span.start + arguments.ALIGNMENT)
        data = room[(span.start - room.data_ptr()) % arguments.ALIGNMENT :][: span.end - span.start]
        for number, chunk in enumerate(data.split(_CHUNK)):
            host = torch.empty(len(chunk), dtype=torch.uint8)
            os.preadv(image, [host.numpy()], span.position + number * _CHUNK)
            chunk.copy_(host)
        return data

    def _tensor(self, view: View) -> Any:
        tensor = torch.empty(0, dtype=view.dtype, device=self._device)
        for span, data in self._copies:
            if span.holds(view.address):
                offset = (data.storage_offset() + view.address - span.start) // tensor.element_size()
                return tensor.set_(data.untyped_storage(), offset, view.shape, view.strides)
        return tensor

    def place(self, value: Any) -> Any:
        """The argument with tensors in place of its views."""
        if isinstance(value, View):
            return self._tensor(value)
        if isinstance(value, tuple):
            return tuple(map(self.place, value))
        if arguments.is_descriptor(value):
            vars(value)["base"] = self.place(value.base)
        return value

    def reset(self) -> None:
        for data, backup in self._backups:
            data.copy_(backup)
