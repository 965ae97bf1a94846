"""Finds the tensors in a kernel's arguments: in tuples, descriptors and wrappers too."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch


def is_descriptor(value: object) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def has_descriptor(value: object) -> bool:
    return any(map(has_descriptor, value)) if isinstance(value, tuple) else is_descriptor(value)


def _has_base(value: object) -> bool:
    return is_descriptor(value) or isinstance(getattr(value, "base", None), torch.Tensor)


def pointers_in(value: Any) -> Iterator[Any]:
    """The tensors in an argument, and any other objects that stand for memory."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from pointers_in(item)
    elif _has_base(value):
        yield from pointers_in(value.base)
    elif hasattr(value, "data_ptr"):
        yield value


def tensors_in(value: object) -> list[torch.Tensor]:
    return [pointer for pointer in pointers_in(value) if isinstance(pointer, torch.Tensor)]


def shapes_in(value: object) -> list[list[int]]:
    """Of its tensors. A nested one has none."""
    return [list(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested]


def map_tensors(value: Any, change: Callable[[torch.Tensor], object]) -> Any:
    """The argument with each of its tensors changed. Descriptors and wrappers are copied."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _has_base(value):
        value = copy.copy(value)
        vars(value).update({name: list(item) for name, item in vars(value).items() if type(item) is list})
        vars(value)["base"] = map_tensors(value.base, change)
    return value


def map_named(values: dict[str, Any], change: Callable[[torch.Tensor], object]) -> dict[str, Any]:
    return {name: map_tensors(value, change) for name, value in values.items()}
