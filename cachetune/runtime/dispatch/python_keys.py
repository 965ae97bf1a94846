"""Reads a call's values into a key, as arguments.c does, for the dispatcher in Python.

A loop over the values would take longer than Triton's whole binder. So for each sequence of types and
roles one expression is compiled, and its function, which stands for the types, is part of the key.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cachetune import _torch
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.values import ALIGNMENT, ONE, RUNTIME, VALUE, Form, Known, lacks_data

IGNORED = 0
"""The role of a value that is no part of the key."""

_LOWEST_TRUSTED = 2**40
"""A view of a freed storage has its offset for an address. Mirrored in tensors.c."""
_MOST_READERS = 4096
_MOST_IN_PLACE = 8
_SIMPLE = {Tensor: "Tensor", int: "int", float: "float", bool: "bool"}
"""Types whose expressions need no more than the type, by their names in this module."""
_OF_ITEMS = ONE | ALIGNMENT
"""Triton specialises a tuple's items even under `do_not_specialize`."""

Reader = Callable[..., Hashable]

marks_small_storages = bool(torch.version.hip)
"""AMD's compiler has other code for a storage under 2 GiB."""
_readers: dict[Hashable, Reader] = {}


class NoKey(Exception):
    """The call has to go the slow way."""


def reader_of(values: Sequence[Any], roles: Sequence[int]) -> Reader:
    """It takes values of these types, and gives what is equal for those that may share a route.

    It raises `NoKey`, or whatever reading one of them raises.
    """
    expressions = list(map(_expression, values, roles))
    names = [f"value{number}" for number in range(len(expressions))]
    body = "".join(f"{text.format(name)}, " for text, name in zip(expressions, names, strict=True) if text)
    return eval(f"lambda {', '.join(names)}: ({body})", globals())


def _expression(value: Any, role: int) -> str:
    """For any value of this one's type, with `{0}` in its place."""
    kind, by_value = type(value), role & VALUE
    if role == IGNORED or value is None:
        return ""
    if kind in (Tensor, torch.nn.Parameter):
        return _of_tensor(role)
    if kind in (bool, str) or (kind is int and by_value):
        return "{0}" if by_value else ""
    if kind is tuple or (kind is list and not role & RUNTIME):
        return _of_items(value, role)
    if kind is dict and not role & RUNTIME:
        return "_entries({0})"
    if kind is float:
        return "{0}.hex()" if by_value else ""
    return _of_integer(role) if kind is int else _of_form(value, role)


def _of_integer(role: int) -> str:
    width = "-0x80000000 <= {0} < 0x80000000 or ({0} >> 63,)"
    return width + ", {0} == 1" * bool(role & ONE) + ", not {0} & 15" * bool(role & ALIGNMENT)


def _of_tensor(role: int) -> str:
    address = f"_address({{0}}, {role})"
    if not (role & VALUE or marks_small_storages):
        aligned = "not at & 15" if role & ALIGNMENT else "None"
        address = f"{aligned} if (at := {{0}}.data_ptr()) >= {_LOWEST_TRUSTED} else {address}"
    return f"{{0}}.dtype, {{0}}.get_device(), {address}"


def _of_items(items: Sequence[Any], role: int) -> str:
    """Items of the same types as these are read in place. Any others go through their own reader."""
    otherwise = f"_items({{0}}, {role})"
    kinds = tuple(map(type, items))
    if not (0 < len(kinds) <= _MOST_IN_PLACE and _SIMPLE.keys() >= set(kinds)):
        return otherwise
    places = [f"{{0}}[{place}]" for place in range(len(kinds))]
    checks = [f"type({place}) is {_SIMPLE[kind]}" for place, kind in zip(places, kinds, strict=True)]
    parts = [
        _expression(item, role | _OF_ITEMS).format(place) for place, item in zip(places, items, strict=True)
    ]
    read = "".join(f"{part}, " for part in parts if part)
    return f"(None, {read}) if len({{0}}) == {len(kinds)} and {' and '.join(checks)} else {otherwise}"


def _of_base(role: int) -> str:
    read = _of_tensor(role).format("{0}.base")
    return f"({read}) if type({{0}}.base) is Tensor else _read(({{0}}.base,), ({role},))"


def _of_form(value: Any, role: int) -> str:
    known = _of_type(value)
    number = _of_integer(role) if isinstance(value, int) else ""
    if known.form is Form.DESCRIPTOR:
        sizes = "tuple({0}.shape), tuple({0}.strides)" if role & VALUE else "len({0}.shape)"
        layout = f", _read(({{0}}.layout,), ({VALUE},))" * ("layout" in known.names)
        return f"{_of_base(role)}, {sizes}, tuple({{0}}.block_shape){layout}"
    if known.form is Form.TUPLE:
        state = ", _entries(vars({0}))" * hasattr(value, "__dict__")
        return f"_type({{0}}), {_of_items(value, role)}{state}"
    return {
        Form.OBJECT: "_object({0})",
        Form.RECORD: f"_type({{0}}), _entries(vars({{0}}), {known.names})",
        Form.NUMBER: "_object({0})" if role & VALUE else number,
        Form.TENSOR: f"_subclass({{0}}, {role})",
        Form.POINTER: f"_object({{0}}.dtype), _address({{0}}, {role})",
        Form.WRAPPER: f"_object({{0}}.dtype), {_of_base(role)}",
    }[known.form]


def _of_type(value: object) -> Known:
    known = native.known.types.get(id(type(value)))
    return known if known and (known.hold is None or known.hold()) else native.known.learn_type(value)


# The expressions call the rest.


def _read(values: Sequence[Any], roles: tuple[int, ...]) -> Hashable:
    slot = (roles, *map(type, values))
    reader = _readers.get(slot)
    if reader is None:
        if len(_readers) >= _MOST_READERS:
            _readers.clear()
        reader = _readers[slot] = reader_of(values, roles)
    return reader, reader(*values)


def _type(value: object) -> bytes:
    return _of_type(value).token or _no_key()


def _object(value: object) -> bytes:
    known = native.known.objects.get(id(value))
    if not (known and (known.hold is None or known.hold())):
        known = native.known.learn_object(value)
    return known.token or _no_key()


def _no_key() -> bytes:
    raise NoKey


def _items(items: Sequence[Any], role: int) -> Hashable:
    return _read(items, (role | _OF_ITEMS,) * len(items))


def _entries(entries: Mapping[Any, Any], skipped: Sequence[str] = ()) -> Hashable:
    names = [name for name in entries if name not in skipped]
    return _items([*names, *map(entries.get, names)], VALUE)


def _address(pointer: Any, role: int) -> Hashable:
    address = pointer.data_ptr()
    if address < _LOWEST_TRUSTED and lacks_data(pointer):
        raise NoKey
    aligned = role & ALIGNMENT and not address & 15
    shape = tuple(pointer.shape) if role & VALUE else None
    return not address, aligned, shape, marks_small_storages and _is_small(pointer)


def _is_small(pointer: Any) -> bool:
    if hasattr(pointer, "ptr_range"):
        return bool(pointer.ptr_range() < 2**31)
    return isinstance(pointer, Tensor) and pointer.untyped_storage().nbytes() < 2**31


def _subclass(tensor: Tensor, role: int) -> Hashable:
    with _torch.as_base_class():
        return tensor.dtype, tensor.get_device(), _address(tensor, role)
