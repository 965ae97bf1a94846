"""Makes up the tensors of a recorded call."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from cachetune.tools.manifest import tensors
from cachetune.tools.manifest.manifest import Unusable


class Inputs:
    """Tensors with their recorded strides, alignment and sharing.

    Floats and masks are random. Integers are as recorded, or else zero and listed in `blank`.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._random = torch.Generator(device).manual_seed(0)
        self._storages: dict[int, tuple[Any, int]] = {}
        self._recorded: list[tuple[Any, Any]] = []
        self.blank: list[Any] = []

    def _span(self, fields: Mapping[str, Any], dtype: Any) -> Any:
        """The tensor's bytes, from its first element to its last."""
        start = fields["offset"] * dtype.itemsize
        if fields["storage"] not in self._storages:
            size = fields["storage_bytes"] + tensors.ALIGNMENT
            memory = torch.zeros(size, dtype=torch.uint8, device=self._device)
            shift = (fields["align"] - memory.data_ptr() - start) % tensors.ALIGNMENT
            self._storages[fields["storage"]] = memory, shift
        memory, shift = self._storages[fields["storage"]]
        return memory[shift + start :][: tensors.extent(fields["shape"], fields["strides"]) * dtype.itemsize]

    def make(self, fields: Mapping[str, Any]) -> Any:
        if "shape" not in fields:
            raise Unusable("a tensor was declared without its shape")
        dtype = tensors.torch_dtype(fields["dtype"])
        flat = (span := self._span(fields, dtype)).view(dtype)
        tensor = flat.as_strided(fields["shape"], fields["strides"])
        if "contents" in fields:
            data = bytearray(tensors.unpack_contents(fields["contents"]))
            self._recorded.append((span, torch.frombuffer(data, dtype=torch.uint8)))
        elif tensors.holds_integers(dtype):
            self.blank += [tensor] if len(flat) else []
        else:
            noise = torch.randn(len(flat), generator=self._random, device=self._device)
            with contextlib.suppress(NotImplementedError):  # packed floats stay zero
                flat.copy_(noise > 0 if dtype is torch.bool else noise)
        for known, contents in self._recorded:  # noise may have covered them, where views overlap
            known.copy_(contents)
        return tensor
