"""All use of torch's private interfaces."""

import contextlib
import ctypes
import inspect
import os
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_TENSOR_FUNCTIONS = ("get_data_ptr", "get_sizes", "get_strides", "dtype_element_size")
_WORD = 8
_MOST_WORDS = 24
"""How far into one of torch's objects a field is looked for."""


def hide_from_dynamo(function: FunctionT) -> FunctionT:
    """After a graph break, keep `torch.compile` from tracing this function and whatever it calls.

    `torch.compiler.disable` would do, but it imports Dynamo and adds a frame to every call.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
"""Gives the handle of a device's current stream. A build of torch without GPUs lacks it."""


def device_reader() -> Callable[[], int]:
    """`torch.cuda.current_device` without its Python frames, for once CUDA has started."""
    return torch._C._cuda_getDevice


def as_base_class() -> contextlib.AbstractContextManager[object]:
    """Within it, reading an instance of a tensor's subclass does not call its `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def reads_like_a_tensor(kind: type) -> bool:
    """Whether this subclass leaves it to torch what its `data_ptr()` and its `dtype` are."""
    names = ("data_ptr", "dtype", "__getattribute__", "__torch_function__")
    found = [inspect.getattr_static(kind, name) for name in names]
    usual = (torch.Tensor, torch.nn.Parameter)
    return any(found == [inspect.getattr_static(base, name) for name in names] for base in usual)


def profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


def address_in(library: ctypes.CDLL | None, name: str) -> int:
    """A C function's address, or 0 if it is missing."""
    function = getattr(library, name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", name), os.RTLD_NOLOAD)
    except OSError:
        return None


def stream_access() -> int:
    """The address of torch's C function for the current stream."""
    return address_in(_library("libtorch_cuda.so"), "aoti_torch_get_current_cuda_stream")


class TensorLayout(NamedTuple):
    """Where torch keeps what, in bytes from the start of each object. Mirrored in dispatch.h."""

    handle: int = 0
    """In the Python object."""
    storage: int = 0
    """This and the next five are in the tensor that the handle points to."""
    rank: int = 0
    sizes: int = 0
    strides: int = 0
    start: int = 0
    kind: int = 0
    data: int = 0
    """This and the next are in the storage."""
    capacity: int = 0


def _place(address: int, *words: int) -> int:
    """Where the object at `address` has these words in a row. Raises `LookupError`."""
    for place in range(0, _MOST_WORDS * _WORD, _WORD):
        found = (ctypes.c_uint64.from_address(address + place + i * _WORD).value for i in range(len(words)))
        if all(map(int.__eq__, found, words)):
            return place
    raise LookupError(words)


def _layout_of(sample: torch.Tensor) -> TensorLayout:
    tensor, storage = sample._cdata, sample.untyped_storage()
    rank = _place(tensor, sample.dim(), *sample.shape)
    start = _place(tensor, int(sample.storage_offset()), sample.numel())
    return TensorLayout(
        handle=_place(id(sample), tensor),
        storage=_place(tensor, storage._cdata),
        rank=rank,
        sizes=rank + _WORD,
        strides=_place(tensor, *sample.stride()),
        start=start,
        kind=start + 2 * _WORD,
        data=_place(storage._cdata, storage.data_ptr()),
        capacity=_place(storage._cdata, storage.nbytes()),
    )


def _asked(library: ctypes.CDLL, field: str, kind: Any, sample: torch.Tensor, layout: TensorLayout) -> Any:
    """What torch's C function says of the sample, or `None`."""
    answer = kind()
    handle = ctypes.c_void_p(id(sample) + layout.handle)
    status = library[f"aoti_torch_get_{field}"](handle, ctypes.byref(answer))
    return answer.value if status == 0 else None


def _has_kind_in_place(library: ctypes.CDLL, sample: torch.Tensor, layout: TensorLayout) -> bool:
    fields = ("dtype", "device_type", "device_index")
    asked = tuple(_asked(library, field, ctypes.c_int32, sample, layout) for field in fields)
    return asked == struct.unpack("Hbb", ctypes.string_at(sample._cdata + layout.kind, 4))


def tensor_access() -> tuple[tuple[int, ...], TensorLayout]:
    """torch's C functions for a tensor's fields, and the layout of tensors. Zeros if either is unknown.

    The layout differs between releases, so it is found on one sample and then proved on others.
    """
    library = _library("libtorch_cpu.so")
    functions = tuple(address_in(library, f"aoti_torch_{name}") for name in _TENSOR_FUNCTIONS)
    first = torch.empty(1031, dtype=torch.int16, device="cpu").as_strided((3, 5, 7), (101, 17, 2), 11)
    second = torch.empty(2063, dtype=torch.int32, device="cpu").as_strided((13, 19), (59, 3), 23)
    if library and all(functions) and type(first) is torch.Tensor and missing_data(first) is None:
        with contextlib.suppress(LookupError):
            layout = _layout_of(first)
            address = _asked(library, "data_ptr", ctypes.c_void_p, second, layout)
            samples = (first, second, torch.empty(0, dtype=torch.float64, device="meta"))
            kinds_agree = all(_has_kind_in_place(library, sample, layout) for sample in samples)
            if kinds_agree and address == second.data_ptr() and layout == _layout_of(second):
                return functions, layout
    return (0,) * len(functions), TensorLayout()


def _bytes_spanned(tensor: torch.Tensor) -> int:
    """From the start of its storage to the end of its last element."""
    if tensor.is_nested:
        return tensor.numel() * tensor.element_size()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset() + last + 1) * tensor.element_size()


def missing_data(tensor: torch.Tensor) -> str | None:
    """Why a kernel would not find the tensor's elements at its `data_ptr()`, or `None` if it would."""
    kind = type(tensor)
    if kind.data_ptr is not torch.Tensor.data_ptr and tensor.data_ptr():  # a wrapper that names its memory
        return None
    if not torch._C._has_storage(tensor):
        strided = tensor.layout is torch.strided
        return "it is a wrapper made by torch.func" if strided else f"its layout is {tensor.layout}"
    if tensor.numel() == 0:
        return None
    storage = tensor.untyped_storage()
    if storage.device.type == "meta":
        return "it is on the meta device" if tensor.is_meta else f"it is a {kind.__name__}"
    needed, capacity = _bytes_spanned(tensor), storage.nbytes()
    if capacity == 0:
        return "its storage has been freed"
    if capacity < needed:
        return f"it spans {needed} bytes, but its storage has been resized to {capacity}"
    with contextlib.suppress(RuntimeError):  # torch refuses to give a null address
        if storage.data_ptr():
            return None
    return f"it is a {kind.__name__} that only stands for values kept elsewhere"


def spin(cycles: int) -> None:
    """Queue a kernel that does nothing for this many of the GPU's cycles."""
    import torch

    torch.cuda._sleep(cycles)
