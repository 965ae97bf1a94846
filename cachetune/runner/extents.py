"""The numbers in a call that decide where a kernel reads and writes: sizes, integers and ranges of indices.

They are kept beside a crash, so that a later call can tell whether its data is other data.
"""

from collections.abc import Mapping

import torch

from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import Call

Extents = Mapping[str, int]

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_INDEX_TYPES = [getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_MOST_READ = 2**20
_FAR_SMALLER = 16


def _of_tensor(label: str, tensor: torch.Tensor) -> dict[str, int]:
    if type(tensor) not in _ORDINARY or tensor.is_nested or tensor.layout is not torch.strided:
        return {}
    found = {f"size {label}": tensor.numel(), f"size {label} rows": len(tensor) if tensor.dim() else 1}
    if tensor.dtype not in _INDEX_TYPES or not tensor.data_ptr() or not tensor.numel():
        return found
    if tensor.numel() > _MOST_READ:
        return {**found, f"unread {label}": 1}
    numbers = tensor.cpu().numpy()
    found[f"lowest {label}"] = int(numbers.min())
    found[f"highest {label}"] = int(numbers.max())
    return found


def measure(call: Call, backend: Backend) -> Extents:
    """Waits for the call's stream, so a crash in the caller's earlier work is raised here."""
    found: dict[str, int] = {}
    with backend.beside_captures(), backend.on_stream(call.stream):
        backend.drain()
        for name, value in call.given.items():
            if type(value) is int:
                found[f"value {name}"] = value
            for number, tensor in enumerate(arguments.tensors_in(value)):
                found |= _of_tensor(f"{name}[{number}]", tensor)
    return found


def has_indices(extents: Extents) -> bool:
    return any(label.startswith(("highest ", "unread ")) for label in extents)


def same(before: Extents, now: Extents) -> bool:
    return before == now and not any(label.startswith("unread ") for label in now)


def mended(before: Extents, now: Extents) -> bool:
    """Whether some index has come into range. Indices that were only drawn afresh seldom look like that."""
    sizes = [size for label, size in now.items() if label.startswith("size ")]
    for label in before.keys() & now.keys():
        old, new = before[label], now[label]
        if label.startswith("lowest ") and old < _FAR_SMALLER * min(new, 0):
            return True
        if label.startswith("highest "):
            now_inside = any(new < size <= old for size in sizes)
            if now_inside or old > _FAR_SMALLER * max(new, 1):
                return True
    return False
