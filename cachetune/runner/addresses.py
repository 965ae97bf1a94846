"""Checks where a kernel writes when that is not simply through its tensor arguments."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from cachetune._triton import tables
from cachetune.core import CannotTime
from cachetune.runner import storages
from cachetune.runner.rules import Rules
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Program

ADVICE = (
    "it writes to memory that trials could not put back. Pass every tensor whose address it loads as an "
    "argument and name the written ones in restore_value, or call cachetune.declare(kernel, repeatable=True) "
    "if repeats do no harm"
)
_TABLE_TYPES = (torch.int64, torch.uint64, torch.int8, torch.uint8)
_LOWEST_ADDRESS = {"cpu": 2**16, "cuda": 2**32}
"""Smaller numbers are sizes and offsets."""


def _other_pointers(value: object) -> list[Any]:
    """What stands for memory in an argument, and is no tensor."""
    pointers = list(arguments.pointers_in(value)) or [value]
    return [pointer for pointer in pointers if not (pointer is None or isinstance(pointer, torch.Tensor))]


def strays(program: Program, values: Mapping[str, Any]) -> bool:
    """Whether it writes through addresses that it loads, makes, or is given in place of a tensor."""
    access = program.binary.access
    return access.indirect or any(_other_pointers(values.get(name)) for name in access.writes)


def _numbers(value: object) -> list[np.ndarray]:
    """The 64-bit integers in an argument."""
    if isinstance(value, tuple):
        return [numbers for item in value for numbers in _numbers(item)]
    if isinstance(value, int):
        return [np.array([value % 2**64], dtype=np.uint64).view(np.int64)]
    found = [tensor for tensor in arguments.tensors_in(value) if tensor.dtype in _TABLE_TYPES]
    contents = [tensor.detach().cpu().numpy().tobytes() for tensor in found]
    return [np.frombuffer(data, np.int64, count=len(data) // 8) for data in contents]


def _inside(addresses: np.ndarray, values: Iterable[object]) -> np.ndarray:
    found = np.zeros(len(addresses), dtype=bool)
    for span in storages.spans_of(arguments.tensors_in(tuple(values))):
        found |= (span.start <= addresses) & (addresses < span.start + span.size)
    return found


def _sources(program: Program, values: Mapping[str, Any]) -> list[list[np.ndarray]]:
    """For each way in which it makes an address to write to, the numbers that go into that."""
    access, sources = program.binary.access, []
    for name in access.writes:
        for pointer in _other_pointers(values.get(name)):
            sources.append(_numbers(pointer.data_ptr()) if hasattr(pointer, "data_ptr") else [])
    for names in tables.of(program.variant) if access.indirect else ():
        sources.append([numbers for name in names for numbers in _numbers(values.get(name))])
    return sources


def check(
    program: Program,
    values: Mapping[str, Any],
    protected: Mapping[str, Any],
    rules: Rules,
    device: torch.device,
) -> None:
    """Raise `CannotTime` unless each address leads into a `protected` argument.

    `values` has every parameter, as the hooks have left it. The user must have seen to these writes,
    by naming a tensor that they reach or by giving a `post_hook`.
    """
    named: Collection[str] = protected if rules.post_hook is not None else {*rules.written, *rules.zeroed}
    for arrays in _sources(program, values):
        if not arrays:
            raise CannotTime(ADVICE)
        numbers = np.concatenate(arrays)
        addresses = numbers[numbers >= _LOWEST_ADDRESS[device.type]]
        all_protected = _inside(addresses, protected.values()).all()
        one_named = _inside(addresses, [protected.get(name) for name in named]).any()
        if not (all_protected and one_named):
            raise CannotTime(ADVICE)
