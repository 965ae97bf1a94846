"""The optional C extension, and how it is connected to the driver and to torch."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cachetune.core import counters

extension: Any = None
with contextlib.suppress(ImportError):
    extension = importlib.import_module("cachetune.runtime.dispatch._dispatch")
    os.register_at_fork(after_in_child=extension.disconnect)
    counters.direct_launch_counters.append(extension.direct_launches)

_SCALARS = {"i32": b"i", "i64": b"l", "u1": b"b", "i1": b"b", "fp32": b"f", "fp64": b"d", "constexpr": b"-"}
_TENSOR_FIELDS = ("data_ptr", "dtype", "device_type", "device_index")


def _address(library: ctypes.CDLL | None, name: str) -> int:
    function = getattr(library, name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _torch_library(name: str) -> ctypes.CDLL | None:
    import torch

    try:
        return ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", name), os.RTLD_NOLOAD)
    except OSError:
        return None


def _tensor_access() -> tuple[tuple[int, ...], int]:
    """torch's C functions for a tensor's fields, and where in the Python object their handle is.

    The place differs between releases, so it is found on a sample and then proved on it.
    """
    import torch

    library = _torch_library("libtorch_cpu.so")
    functions = tuple(_address(library, f"aoti_torch_get_{field}") for field in _TENSOR_FIELDS)
    sample = torch.empty(4, dtype=torch.int32, device="cpu")
    if all(functions) and type(sample) is torch.Tensor:
        read = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(functions[0])
        for offset in range(object.__basicsize__, object.__basicsize__ + 16, 8):
            if ctypes.c_void_p.from_address(id(sample) + offset).value == sample._cdata:
                address = ctypes.c_void_p()
                if (
                    read(id(sample) + offset, ctypes.byref(address)) == 0
                    and address.value == sample.data_ptr()
                ):
                    return functions, offset
    return (0, 0, 0, 0), 0


def connect(driver: ctypes.CDLL, stream_of: Callable[[int], int]) -> None:
    """Let dispatchers launch through `driver`. `stream_of(device)` serves if torch has no C call for it."""
    import torch

    if extension is not None:
        extension.connect(
            [_address(driver, name) for name in ("cuLaunchKernel", "cuCtxGetCurrent", "cuGetErrorString")],
            _address(_torch_library("libtorch_cuda.so"), "aoti_torch_get_current_cuda_stream"),
            *_tensor_access(),
            (torch.Tensor, torch.nn.Parameter),
            stream_of,
        )


def _leaves(kind: Any) -> Iterator[str]:
    if isinstance(kind, tuple):
        for item in kind:
            yield from _leaves(item)
    else:
        yield kind


def parameter_kinds(signature: Mapping[str, Any], runtime_names: Sequence[str]) -> bytes | None:
    """How the extension passes each flattened run-time argument, or `None` if it cannot pass one."""
    leaves = [leaf for name in runtime_names for leaf in _leaves(signature[name])]
    kinds = [b"l" if leaf.startswith("*") else _SCALARS.get(leaf, b"") for leaf in leaves]
    return b"".join(kinds) if all(kinds) else None
