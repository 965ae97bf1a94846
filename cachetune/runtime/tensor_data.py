"""Refuses tensors that have no data of their own, on which a kernel would crash the device.

Empty tensors, the arguments of `warmup()` and subclasses with their own `data_ptr()` are exempt.
"""

from collections.abc import Mapping
from typing import Any

from cachetune._torch import missing_data
from cachetune.runtime import arguments
from cachetune.runtime.dispatch import native

_SCALARS = frozenset({int, float, bool, str, type(None)})


def _known_to_have_data(value: object) -> bool:
    return native.extension is not None and native.extension.has_data(value)


def require(kernel: str, values: Mapping[str, Any]) -> None:
    """Raises `ValueError`, with the argument's name."""
    for name, value in values.items():
        if type(value) in _SCALARS or _known_to_have_data(value):
            continue
        for tensor in arguments.tensors_in(value):
            reason = None if _known_to_have_data(tensor) else missing_data(tensor)
            if reason is not None:
                holder = f"argument {name!r}" if tensor is value else f"a tensor in argument {name!r}"
                raise ValueError(f"{kernel}: {holder} has no data of its own: {reason}")
