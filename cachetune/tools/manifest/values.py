"""Kernel arguments as JSON, and back. Decoding imports what a value names, and evaluates nothing."""

import dataclasses
import enum
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cachetune._triton import manifest_values
from cachetune._triton.fingerprint import is_jitted
from cachetune._triton.manifest_values import TensorWrapper, constexpr, dtype_named, pointer_type
from cachetune.tools.manifest import references, tensors
from cachetune.tools.manifest.manifest import Unusable


def _is_function(value: Any) -> bool:
    return is_jitted(value) or (inspect.isfunction(value) and value.__module__.startswith("triton."))


_located: dict[int, tuple[Any, references.Reference | None]] = {}
"""By identity, since hashing a jitted function makes Triton freeze the globals that it reads."""


def _reference(value: Any) -> references.Reference:
    named = value.fn if is_jitted(value) else value
    if id(value) not in _located:
        home = references.globals_of(named.__module__)
        found = references.locate(home, lambda other: other is value, named.__qualname__)
        _located[id(value)] = value, found
    if (found := _located[id(value)][1]) is None:
        raise Unusable(f"{named.__qualname__} is not at the top level of a module")
    return found


def _tagged(value: Any, inner: Callable[[Any], Any]) -> tuple[str, Any]:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return "enum", [_reference(kind), value.name]
    if isinstance(value, constexpr):
        return "constexpr", inner(value.value)
    if isinstance(value, pointer_type):
        return "pointer_type", [inner(value.element_ty), value.const]
    if kind is manifest_values.dtype:
        return "dtype", str(value)
    if isinstance(value, torch.dtype):
        return "torch_dtype", str(value).removeprefix("torch.")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", [_reference(kind), list(map(inner, value))]
    if isinstance(value, tuple):
        return "tuple", list(map(inner, value))
    if kind is dict:
        return "dict", [[inner(name), inner(item)] for name, item in value.items()]
    if isinstance(value, TensorWrapper):
        return "reinterpret", [inner(value.base), inner(value.dtype)]
    if dataclasses.is_dataclass(kind):
        fields = {field.name: inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return "dataclass", [_reference(kind), fields]
    if _is_function(value):
        return "function", _reference(value)
    raise Unusable(f"a manifest cannot hold a {kind.__name__}")


def encode(value: Any, tensor: Callable[[Any], Any]) -> Any:
    """`tensor` describes each tensor. Raises `Unusable`."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, enum.Enum):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return number if type(number) is int or math.isfinite(number) else {"float": repr(number)}
    if type(value) is list:
        return [encode(item, tensor) for item in value]
    if hasattr(value, "data_ptr") and isinstance(getattr(value, "dtype", None), torch.dtype):
        return {"tensor": tensor(value)}
    return dict([_tagged(value, lambda item: encode(item, tensor))])


@dataclasses.dataclass(frozen=True)
class Decoder:
    resolve: Callable[[Any], Any]
    tensor: Callable[[Mapping[str, Any]], Any] = tensors.Placeholder.of

    def named(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `Unusable`, naming the value that cannot be read."""
        decoded = {}
        for name, value in encoded.items():
            try:
                decoded[name] = self._decode(value)
            except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
                raise Unusable(f"cannot read the value of {name!r}: {error}") from None
        return decoded

    def _import(self, reference: Any, fits: Callable[[Any], bool], what: str) -> Any:
        if not fits(found := self.resolve(reference)):
            raise ValueError(f"{reference['attribute']} is not {what}")
        return found

    def _class(self, reference: Any, base: type) -> Any:
        return self._import(
            reference, lambda kind: isinstance(kind, type) and issubclass(kind, base), f"a {base.__name__}"
        )

    def _dataclass(self, reference: Any, fields: Mapping[str, Any]) -> Any:
        """Made without its constructor, whose checks passed when it was recorded."""
        made = object.__new__(self._import(reference, dataclasses.is_dataclass, "a dataclass"))
        for field in dataclasses.fields(made):
            recorded = field.name in fields or field.default is dataclasses.MISSING
            value = self._decode(fields[field.name]) if recorded else field.default
            object.__setattr__(made, field.name, value)
        return made

    def _reinterpreted(self, base: Any, dtype: Any) -> Any:
        if isinstance(base, tensors.Placeholder):
            return dataclasses.replace(base, dtype=dtype)
        return TensorWrapper(base, dtype)

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._decode, value))
        match value:
            case {"tensor": fields}:
                return self.tensor(fields)
            case {"float": text}:
                return float(text)
            case {"constexpr": inner}:
                return constexpr(self._decode(inner))
            case {"dtype": name}:
                return dtype_named(name)
            case {"pointer_type": [element, const]}:
                return pointer_type(self._decode(element), const=const)
            case {"torch_dtype": name}:
                return tensors.torch_dtype(name)
            case {"tuple": list(items)}:
                return tuple(self._decode(items))
            case {"dict": list(pairs)}:
                return dict(self._decode(pairs))
            case {"reinterpret": [base, dtype]}:
                return self._reinterpreted(self._decode(base), self._decode(dtype))
            case {"enum": [reference, name]}:
                return self._class(reference, enum.Enum)[name]
            case {"namedtuple": [reference, list(items)]}:
                return self._class(reference, tuple)._make(self._decode(items))
            case {"dataclass": [reference, dict(fields)]}:
                return self._dataclass(reference, fields)
            case {"function": reference}:
                return self._import(reference, _is_function, "a Triton function")
            case dict():
                raise ValueError(f"unknown kind of value {list(value)}")
        return value
