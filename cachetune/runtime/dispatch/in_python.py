"""The dispatcher for AMD's GPUs, and for where the extension was not built. It follows the one in C."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import torch

from cachetune._torch import hide_from_dynamo
from cachetune.core import ConfigFailure, Guard
from cachetune.runtime.call import launch_grid
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.routes import OnMiss, Route
from cachetune.runtime.dispatch.values import ALIGNMENT, ONE, RUNTIME, VALUE, Form, Hold, Known, lacks_data

Key = object
"""Equal for values that may share a route."""

_MOST_ROUTES = 16384
_LOWEST_TRUSTED = 2**40
"""A view of a freed storage has its offset for an address. Mirrored in tensors.c."""
_IGNORED = 0
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter

marks_small_storages = bool(torch.version.hip)
"""AMD's compiler has other code for a storage under 2 GiB."""


class _NoKey(Exception):
    """The call has to go the slow way."""


def _is_small(pointer: Any) -> bool:
    if hasattr(pointer, "ptr_range"):
        return bool(pointer.ptr_range() < 2**31)
    return isinstance(pointer, _Tensor) and pointer.untyped_storage().nbytes() < 2**31


def _address(pointer: Any, role: int) -> Key:
    address = pointer.data_ptr()
    if address < _LOWEST_TRUSTED and lacks_data(pointer):
        raise _NoKey
    aligned = role & ALIGNMENT and address % 16 == 0
    shape = tuple(pointer.shape) if role & VALUE else None
    return address == 0, aligned, shape, marks_small_storages and _is_small(pointer)


def _token(known: Known) -> bytes:
    if known.token is None:
        raise _NoKey
    return known.token


def _object(value: Any, of_type: Known | None = None, role: int = VALUE) -> Key:
    known = native.known.objects.get(id(value))
    if known is None or not (known.hold is None or known.hold()):
        known = native.known.learn_object(value)
    return _token(known)


def _entries(entries: Mapping[Any, Any], skipped: Sequence[str] = ()) -> Key:
    names = tuple([name for name in entries if name not in skipped])
    return _read(names, repeat(VALUE)), _read(map(entries.get, names), repeat(VALUE))


def _record(value: Any, of_type: Known, role: int) -> Key:
    return _token(of_type), _entries(vars(value), of_type.names)


def _number(value: Any, of_type: Known, role: int) -> Key:
    if role & VALUE:
        return _object(value)
    return _read([float(value) if isinstance(value, float) else int(value)], [role])


def _tuple(value: Any, of_type: Known, role: int) -> Key:
    state = getattr(value, "__dict__", None)
    return _token(of_type), _read(value, repeat(role | ONE | ALIGNMENT)), _entries(state) if state else None


def _pointer(value: Any, of_type: Known, role: int) -> Key:
    dtype = value.dtype
    return type(value), dtype if type(dtype) is torch.dtype else _object(dtype), _address(value, role)


def _wrapper(value: Any, of_type: Known, role: int) -> Key:
    return _token(of_type), _read((value.dtype, value.base), (VALUE, role))


def _descriptor(value: Any, of_type: Known, role: int) -> Key:
    sizes = (tuple(value.shape), tuple(value.strides)) if role & VALUE else len(value.shape)
    parts = _read((value.base, getattr(value, "layout", None)), (role, VALUE))
    return _token(of_type), sizes, parts, tuple(value.block_shape)


_READERS: dict[Form, Callable[[Any, Known, int], Key]] = {
    Form.OBJECT: _object,
    Form.RECORD: _record,
    Form.NUMBER: _number,
    Form.TUPLE: _tuple,
    Form.TENSOR: _pointer,
    Form.POINTER: _pointer,
    Form.WRAPPER: _wrapper,
    Form.DESCRIPTOR: _descriptor,
}


def _read(values: Iterable[Any], roles: Iterable[int]) -> Key:
    """One item for each value. The usual kinds are read in place, since a call costs as much as they do."""
    key: list[Key] = []
    for value, role in zip(values, roles):  # noqa: B905
        kind = type(value)
        if role == _IGNORED or value is None:
            key.append(None)
        elif kind is _Tensor or kind is _Parameter:
            address = value.data_ptr()
            if address < _LOWEST_TRUSTED or role & VALUE or marks_small_storages:
                key.append((value.dtype, value.get_device(), _address(value, role)))
            else:
                key.append((value.dtype, value.get_device(), role & ALIGNMENT and not address & 15))
        elif kind is int:
            if role & VALUE or (value == 1 and role & ONE):
                key.append(value)
            else:
                wide = None if -(2**31) <= value < 2**31 else value >> 63
                key.append((wide, role & ALIGNMENT and not value & 15))
        elif kind is bool or kind is str or kind is float:
            key.append((kind, value.hex() if kind is float else value) if role & VALUE else kind)
        elif kind is tuple or (kind is list and not role & RUNTIME):
            key.append((kind, _read(value, repeat(role | ONE | ALIGNMENT))))
        elif kind is dict and not role & RUNTIME:
            key.append((kind, _entries(value)))
        else:
            known = native.known.types.get(id(kind))
            if known is None or not (known.hold is None or known.hold()):
                known = native.known.learn_type(value)
            key.append(_READERS[known.form](value, known, role))
    return tuple(key)


class PythonDispatcher:
    """`roles` has every parameter's. Unless `owner` is `None`, each route sets its `best_config`."""

    def __init__(
        self, on_miss: OnMiss, owner: Any, roles: Mapping[str, int], positional: Sequence[str]
    ) -> None:
        self._on_miss, self._owner = on_miss, owner
        self._roles, self._positional = roles, positional
        self._roles_by_shape: dict[Key, list[int]] = {}
        self._table: dict[Key, tuple[Route, Hold]] = {}
        self._guards: tuple[Guard, ...] = ()

    def _roles_of(self, count: int, names: Iterable[str], bound: bool) -> list[int]:
        roles = {"stream": _IGNORED, **self._roles}
        if not bound:
            roles["grid"] = _IGNORED
        if count > len(self._positional):
            raise _NoKey
        return [self._roles[name] for name in self._positional[:count]] + [roles.get(n, VALUE) for n in names]

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Key:
        shape = (len(args), grid is None, *kwargs)
        try:
            roles = self._roles_by_shape.get(shape)
            if roles is None:
                roles = self._roles_by_shape[shape] = self._roles_of(len(args), kwargs, grid is not None)
            return native.current_device(), shape, _read((*args, *kwargs.values()), roles)
        except Exception:  # the slow way will meet the same, and can explain it
            return None

    def _route(self, key: Key) -> Route | None:
        found = self._table.get(key)
        return found[0] if found is not None and found[1]() else None

    @hide_from_dynamo
    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Any:
        key = self._key(args, kwargs, grid)
        route = self._route(key)
        if route is not None:
            if self._owner is not None:
                self._owner.best_config = route.config
            result = route.target(args, kwargs, grid)
            if result is not NotImplemented:
                return result
        result, route = self._on_miss(args, kwargs, grid)
        if key is not None and route is not None:
            if len(self._table) >= _MOST_ROUTES:
                self._table.clear()
            self._table[key] = (route, native.checker((*self._guards, *route.guards)))
        return result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(args, kwargs, None)

    def bind(self, grid: Any, /) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._dispatch(args, kwargs, grid)

    def rehearse(self, grid: Any, /, **kwargs: Any) -> Any:
        route = self._route(self._key((), kwargs, grid))
        if route is not None:
            given = {name: kwargs[name] for name in kwargs.keys() & route.constants.keys()}
            with contextlib.suppress(ConfigFailure):
                launch_grid(grid, route.constants | given)
                return route.result
        return self._on_miss((), {**kwargs, "warmup": True}, grid)[0]

    def reset(self, guards: tuple[Guard, ...], /) -> None:
        self._guards = guards
        self._table = {}

    def __deepcopy__(self, memo: object) -> "PythonDispatcher":
        return self
