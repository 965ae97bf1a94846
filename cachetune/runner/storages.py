"""Copies of tensors that keep their strides, alignment and aliasing.

A copy covers a tensor's whole storage, since a kernel can reach all of it from one pointer.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from cachetune.runtime import arguments

ALIGNMENT = 512
"""A copy's address equals the original's, modulo this."""

Allocate = Callable[[int], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class View:
    """Where a tensor lies, without its data."""

    device: torch.device
    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride())


@dataclasses.dataclass(frozen=True)
class Span:
    """The addresses of storages that overlap, as those of two tensors made from one buffer do."""

    device: torch.device
    start: int
    size: int

    def holds(self, device: torch.device, address: int) -> bool:
        return bool(device == self.device and 0 <= address - self.start < self.size)

    def make_room(self, allocate: Allocate) -> torch.Tensor:
        """Bytes for a copy."""
        room = allocate(self.size + ALIGNMENT)
        shift = (self.start - room.data_ptr()) % ALIGNMENT
        return room[shift : shift + self.size]

    def part(self, copy: torch.Tensor, storage: torch.Tensor) -> torch.Tensor:
        """The bytes of a copy that stand for one of the storages."""
        return copy[storage.data_ptr() - self.start :][: len(storage)]

    def copy(self, storages: Iterable[torch.Tensor], allocate: Allocate) -> torch.Tensor:
        copy = self.make_room(allocate)
        for storage in storages:
            self.part(copy, storage).copy_(storage)
        return copy


def spans_of(tensors: Iterable[torch.Tensor]) -> dict[Span, list[torch.Tensor]]:
    """Each with its storages, as tensors of bytes."""
    found = [tensor.untyped_storage() for tensor in tensors]
    distinct = {(str(each.device), each.data_ptr(), each.nbytes()): each for each in found if each.nbytes()}
    spans: dict[Span, list[torch.Tensor]] = {}
    span = None
    for (_, start, size), storage in sorted(distinct.items()):
        members = [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)]
        if span is not None and span.holds(storage.device, start):
            members = spans.pop(span) + members
            span = dataclasses.replace(span, size=max(span.size, start + size - span.start))
        else:
            span = Span(storage.device, start, size)
        spans[span] = members
    return spans


def place(copies: Mapping[Span, torch.Tensor], view: View) -> torch.Tensor:
    """The view's counterpart in one of the copies. That of a view without data is empty."""
    tensor = torch.empty(0, dtype=view.dtype, device=view.device)
    for span, copy in copies.items():
        if span.holds(view.device, view.address):
            offset = (copy.storage_offset() + view.address - span.start) // view.dtype.itemsize
            return tensor.set_(copy.untyped_storage(), offset, view.shape, view.strides)
    return tensor


def redirected(values: dict[str, Any], copies: Mapping[Span, torch.Tensor]) -> dict[str, Any]:
    """The arguments, with each tensor that the copies cover replaced by its counterpart."""

    def redirect(tensor: torch.Tensor) -> torch.Tensor:
        if not any(span.holds(tensor.device, tensor.data_ptr()) for span in copies):
            return tensor
        counterpart = place(copies, View.of(tensor))
        vars(counterpart).update(vars(tensor))  # grids and hooks may read what a program hung on it
        return counterpart

    return arguments.map_named(values, redirect)


def copied(values: dict[str, Any]) -> dict[str, Any]:
    """The arguments, on copies of all their tensors."""
    copies = {}
    for span, storages in spans_of(arguments.tensors_in(tuple(values.values()))).items():
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=span.device)
        copies[span] = span.copy(storages, allocate)
    return redirected(values, copies)
