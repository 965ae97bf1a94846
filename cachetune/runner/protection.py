"""Keeps trials from changing the caller's tensors.

Trials normally run on copies, so that neither an error nor Ctrl-C can leave the originals changed.
A copy covers a tensor's whole storage, since a kernel can reach all of it from one pointer.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

ALIGNMENT = 512
"""A copy's address equals the original's, modulo this."""


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def has_descriptor(value: Any) -> bool:
    return any(map(has_descriptor, value)) if isinstance(value, tuple) else is_descriptor(value)


def _is_wrapper(value: Any) -> bool:
    return isinstance(getattr(value, "base", None), torch.Tensor)


def pointers_in(value: Any) -> Iterator[Any]:
    """The tensors in an argument, and any other objects that stand for memory."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from pointers_in(item)
    elif is_descriptor(value) or _is_wrapper(value):
        yield from pointers_in(value.base)
    elif hasattr(value, "data_ptr"):
        yield value


def tensors_in(value: Any) -> Iterator[Any]:
    return (pointer for pointer in pointers_in(value) if isinstance(pointer, torch.Tensor))


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """The argument with each of its tensors changed. Descriptors and wrappers are copied."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_descriptor(value) or _is_wrapper(value):
        value = copy.copy(value)
        vars(value).update({name: list(item) for name, item in vars(value).items() if type(item) is list})
        vars(value)["base"] = map_tensors(value.base, change)
    return value


def _can_be_copied(tensor: Any) -> bool:
    """A copy would lose a subclass's behaviour, and cannot start between two elements."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return bool(ordinary and tensor.data_ptr() % tensor.element_size() == 0)


def bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclasses.dataclass
class _Region:
    """Storages that overlap, as those of two tensors made from one buffer do."""

    start: int
    end: int
    originals: list[Any]
    protected: bool = False
    read: bool = False
    copies: list[Any] = dataclasses.field(default_factory=list)
    shadow: Any = None
    """The bytes that trials use in place of the originals. Without it, `copies` are backups."""

    def holds(self, tensor: Any) -> bool:
        return bool(tensor.device == self.originals[0].device and self.start <= tensor.data_ptr() < self.end)

    def reset(self) -> None:
        for original, duplicate in zip(self.originals, self.copies, strict=True):
            original.copy_(duplicate) if self.shadow is None else duplicate.copy_(original)


def _regions(tensors: list[Any]) -> list[_Region]:
    storages = {(str(t.device), s.data_ptr(), s.nbytes()): s for t in tensors for s in [t.untyped_storage()]}
    regions: list[_Region] = []
    for (_, start, size), storage in sorted(storages.items()):
        if size == 0:
            continue
        if regions and regions[-1].originals[0].device == storage.device and start < regions[-1].end:
            regions[-1].end = max(regions[-1].end, start + size)
            regions[-1].originals.append(bytes_of(storage))
        else:
            regions.append(_Region(start, start + size, [bytes_of(storage)]))
    return regions


class Protection:
    """The arguments for trials. `close` leaves the caller's as they were and frees every copy.

    Raises `MemoryError` if neither the device nor the host has room.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        *,
        written: Collection[str],
        read: Collection[str],
        device: Any,
        allocate: Callable[[int], Any],
        in_place: bool,
    ) -> None:
        found = [(name, tensor) for name, value in values.items() for tensor in tensors_in(value)]
        regions = _regions([tensor for _, tensor in found])
        for name, tensor in found:
            for region in regions:
                if region.holds(tensor):
                    region.protected |= name in written
                    region.read |= name in read
        self._regions = [region for region in regions if region.protected]
        for region in self._regions:
            plain = all(_can_be_copied(tensor) for _, tensor in found if region.holds(tensor))
            movable = not in_place and plain and region.originals[0].device == device
            if not (movable and self._shadow(region, allocate)):
                self._back_up(region, allocate)
        self.values = {name: map_tensors(value, self._redirect) for name, value in values.items()}

    def _shadow(self, region: _Region, allocate: Callable[[int], Any]) -> bool:
        try:
            memory = allocate(region.end - region.start + ALIGNMENT)
        except MemoryError:
            return False
        region.shadow = memory[(region.start - memory.data_ptr()) % ALIGNMENT :]
        region.copies = [region.shadow[o.data_ptr() - region.start :][: len(o)] for o in region.originals]
        region.reset()
        return True

    def _back_up(self, region: _Region, allocate: Callable[[int], Any]) -> None:
        for original in region.originals:
            try:
                region.copies.append(allocate(len(original)).copy_(original))
            except MemoryError:
                try:
                    region.copies.append(original.to("cpu", copy=True))
                except RuntimeError as error:
                    raise MemoryError(f"no room for a backup of {len(original)} bytes") from error

    def _redirect(self, tensor: Any) -> Any:
        for region in self._regions:
            if region.shadow is not None and region.holds(tensor):
                offset = region.shadow.storage_offset() + tensor.data_ptr() - region.start
                view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                vars(view).update(vars(tensor))  # grids and hooks may read what a program hung on it
                storage = region.shadow.untyped_storage()
                return view.set_(storage, offset // tensor.element_size(), tensor.shape, tensor.stride())
        return tensor

    def reset(self, *, everything: bool = False) -> None:
        """Put the original data back wherever a trial could read what another wrote."""
        for region in self._regions:
            if everything or region.read:
                region.reset()

    def close(self, *, restore: bool = True) -> None:
        regions, self._regions, self.values = self._regions, [], {}
        for region in regions:
            if restore and region.shadow is None:
                region.reset()
            region.copies, region.shadow = [], None
