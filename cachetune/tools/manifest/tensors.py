"""What a manifest says of a tensor, and the placeholder that is enough to compile for one."""

import base64
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

ALIGNMENT = 16
MAX_CONTENTS = 16 * 2**20


def torch_dtype(name: str) -> Any:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch has no dtype {name!r}")
    return dtype


def holds_integers(dtype: Any) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def outline(tensor: Any) -> dict[str, Any]:
    """What tells two calls apart. A tensor without data counts as a view of an aligned allocation."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not isinstance(tensor, torch.Tensor):
        return {"dtype": dtype, "align": tensor.data_ptr() % ALIGNMENT}
    address = tensor.storage_offset() * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
    shape, strides = list(tensor.shape), list(tensor.stride())
    return {"dtype": dtype, "align": address % ALIGNMENT, "shape": shape, "strides": strides}


def _contents(tensor: Any) -> str | None:
    count = extent(tensor.shape, tensor.stride())
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    has_data = tensor.untyped_storage().device.type != "meta"  # a fake tensor's is, whatever its device
    if capturing or not has_data or not 0 < count * tensor.element_size() <= MAX_CONTENTS:
        return None
    data = tensor.detach().as_strided([count], [1]).cpu().view(torch.uint8).numpy().tobytes()
    return base64.b64encode(zlib.compress(data)).decode()


def unpack_contents(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), MAX_CONTENTS)


class Describer:
    """Describes one call's tensors, with their places in the storages that they share."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[int, Any]] = {}

    def layout(self, tensor: Any) -> dict[str, Any]:
        if not isinstance(tensor, torch.Tensor):
            return outline(tensor)
        storage = tensor.untyped_storage()
        index = self._storages.setdefault(id(storage), (len(self._storages), storage))[0]
        place = {"storage": index, "storage_bytes": storage.nbytes(), "offset": tensor.storage_offset()}
        return {**outline(tensor), **place}

    def with_contents(self, tensor: Any) -> dict[str, Any]:
        wanted = isinstance(tensor, torch.Tensor) and holds_integers(tensor.dtype)
        contents = _contents(tensor) if wanted else None
        return self.layout(tensor) | ({} if contents is None else {"contents": contents})


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Has what Triton reads of a tensor when it picks a binary."""

    dtype: Any
    align: int
    storage_bytes: int

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Placeholder":
        return cls(torch_dtype(fields["dtype"]), int(fields["align"]), int(fields.get("storage_bytes", 0)))

    def data_ptr(self) -> int:
        return self.align

    def ptr_range(self) -> int:
        return self.storage_bytes
