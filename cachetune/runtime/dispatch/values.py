"""How the dispatchers read values other than plain tensors, numbers, strings and containers.

Each type, and each object that counts as a whole, is looked into once. From then on guards say whether
what was found still holds.
"""

import dataclasses
import enum
import hashlib
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cachetune import _torch
from cachetune._triton import arguments as triton_arguments
from cachetune._triton.fingerprint import UNRESOLVED, describe, guards_of
from cachetune.core import Guard
from cachetune.runtime import arguments

# What about a parameter's value selects the binary or the winner. Mirrored in dispatch.h.
RUNTIME, VALUE, ONE, ALIGNMENT = 1, 2, 4, 8

_MOST_KNOWN = 1024
_DESCRIPTOR_NAMES = ("block_shape", "layout", "round_f32_to_tf32")

Hold = Callable[[], bool]


class Form(enum.IntEnum):
    """Mirrored in objects.c."""

    OBJECT = 0
    """It counts as a whole: a function, a dtype or an enum's member."""
    RECORD = 1
    """It counts by its type and its attributes, as each call may bring a new one."""
    NUMBER = 2
    TUPLE = 3
    TENSOR = 4
    POINTER = 5
    """It has to be asked for its `data_ptr()` and its `dtype`."""
    WRAPPER = 6
    DESCRIPTOR = 7


class Known(NamedTuple):
    """Mirrored in objects.c."""

    subject: object
    """Kept alive, so that its `id` stays its own."""
    token: bytes | None
    """Stands for it in a key. With `None`, calls that have it get no route."""
    hold: Hold | None
    form: Form = Form.OBJECT
    names: tuple[str, ...] = ()
    """Further attributes of a descriptor, or the one that does not count in a record."""


def lacks_data(value: object) -> bool:
    return any(map(_torch.missing_data, arguments.tensors_in(value)))


def _form(value: Any) -> tuple[Form, tuple[str, ...]]:
    if isinstance(value, torch.Tensor):
        return Form.TENSOR if _torch.reads_like_a_tensor(type(value)) else Form.POINTER, ()
    if isinstance(value, tuple):
        return Form.TUPLE, ()
    if isinstance(value, (int, float)):
        return Form.NUMBER, ()
    if triton_arguments.is_constexpr(value):
        return Form.RECORD, (triton_arguments.CONSTEXPR_TYPE,)
    if triton_arguments.is_wrapper(value):
        return Form.WRAPPER, ()
    if triton_arguments.is_host_descriptor(value):
        return Form.DESCRIPTOR, tuple(sys.intern(name) for name in _DESCRIPTOR_NAMES if hasattr(value, name))
    if hasattr(type(value), "data_ptr") or "data_ptr" in getattr(value, "__dict__", ()):
        return Form.POINTER, ()
    has_slots = any(vars(base).get("__slots__") for base in type(value).__mro__)
    is_record = dataclasses.is_dataclass(type(value)) and not (has_slots or isinstance(value, enum.Enum))
    return Form.RECORD if is_record else Form.OBJECT, ()


class Tables:
    """By `id`. The dispatchers read them, and call the two methods for what is missing or outdated."""

    def __init__(self, checker: Callable[[tuple[Guard, ...]], Hold]) -> None:
        self.types: dict[int, Known] = {}
        self.objects: dict[int, Known] = {}
        self._checker = checker
        self._serials = itertools.count()

    def _token(self, subject: Any) -> tuple[bytes | None, Hold | None]:
        text, guards = describe(subject), tuple(guards_of(subject))
        if UNRESOLVED in text:
            if not (callable(subject) or getattr(subject, "__dict__", None)):  # no guard sees its state
                return None, None
            text += f" {next(self._serials)}"
        token = hashlib.blake2b(f"{type(subject).__name__} {text}".encode(errors="replace"), digest_size=16)
        return token.digest(), self._checker(guards) if guards else None

    def _keep(self, table: dict[int, Known], known: Known) -> Known:
        if len(table) >= _MOST_KNOWN:
            table.clear()
        table[id(known.subject)] = known
        return known

    @_torch.hide_from_dynamo
    def learn_type(self, value: Any) -> Known:
        form, names = _form(value)
        counts = form in (Form.RECORD, Form.TUPLE, Form.WRAPPER, Form.DESCRIPTOR)
        token, hold = self._token(type(value)) if counts else (None, None)
        return self._keep(self.types, Known(type(value), token, hold, form, names))

    @_torch.hide_from_dynamo
    def learn_object(self, value: Any) -> Known:
        known = Known(value, *self._token(value))
        return known if known.token is None else self._keep(self.objects, known)
