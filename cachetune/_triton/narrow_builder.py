"""Stands before the interpreter's builder, which takes the bits of a narrow float for an integer.

Given a narrow float, a method is one that only moves bits, or is done here, or is refused.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as memory, ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from cachetune._triton import narrow_floats
from cachetune._triton.narrow_floats import FORMATS, Array
from cachetune.core.errors import CachetuneError


class Refusal(CachetuneError):
    def __init__(self, operation: str, kind: str) -> None:
        super().__init__(
            f"Triton's interpreter cannot run {operation} on {kind}; convert with .to(tl.float32) first, "
            "or run on a GPU"
        )


def narrow_type(*values: Any) -> str | None:
    """The name of the first narrow float that these values hold, point to or are the type of."""
    for value in values:
        if isinstance(value, (TensorHandle, tl.tensor)):
            value = value.dtype
        if type(value) in (int, tl.dtype) and str(value) not in FORMATS:  # the common case, for speed
            continue
        if isinstance(value, tl.dtype):
            while hasattr(value, "element_ty"):
                value = value.element_ty
            found = value.name if value.name in FORMATS else None
        elif isinstance(value, (tuple, list, tl.tuple)):
            found = narrow_type(*value)
        elif isinstance(value, tl.core.tensor_descriptor_base):
            found = narrow_type(value.dtype)
        else:  # the handles of descriptors and of block pointers have a base
            found = narrow_type(value.base) if hasattr(value, "base") else None
        if found:
            return found
    return None


def numbers_of(handle: Any) -> Array:
    form = FORMATS.get(handle.dtype.scalar.name)
    return handle.data if form is None else form.values[handle.data]


def handle_of(numbers: Array, kind: Any) -> Any:
    form = FORMATS.get(kind.scalar.name)
    data = numbers.astype(interpreter._get_np_dtype(kind)) if form is None else form.encode(numbers)
    return TensorHandle(data, kind.scalar)


def _arithmetic(function: Callable[..., Array]) -> Callable[..., Any]:
    return lambda *operands: handle_of(function(*map(numbers_of, operands)), operands[0].dtype)


def _comparison(function: Callable[..., Array]) -> Callable[..., Any]:
    return lambda left, right: TensorHandle(function(numbers_of(left), numbers_of(right)), tl.int1)


def _constant(name: str, value: float) -> Any:
    return handle_of(np.array([value], np.float32), tl.str_to_ty(name, None))


def _cast(source: Any, kind: Any) -> Any:
    return handle_of(numbers_of(source), kind)


def _convert(source: Any, kind: Any, rounding: Any) -> Any:
    if kind.scalar.name not in FORMATS:
        return _cast(source, kind)
    toward_zero = rounding is not None and rounding == ir.ROUNDING_MODE.RTZ
    return TensorHandle(narrow_floats.convert(numbers_of(source), kind.scalar.name, toward_zero), kind.scalar)


def _mask_bits(value: Any, mask: Any) -> Any:
    """How Triton takes the absolute value of an fp8e4b15."""
    return TensorHandle(value.data & mask.data.astype(value.data.dtype), value.dtype)


def _clamp(value: Any, low: Any, high: Any, nans: Any) -> Any:
    larger, smaller = (np.maximum, np.minimum) if nans == ir.PROPAGATE_NAN.ALL else (np.fmax, np.fmin)
    return handle_of(smaller(larger(numbers_of(value), numbers_of(low)), numbers_of(high)), value.dtype)


def _dot(left: Any, right: Any, total: Any, *precision: Any) -> Any:
    return handle_of(numbers_of(left) @ numbers_of(right) + numbers_of(total), total.dtype)


def _scaled(codes: Array, kind: Any, scale: Any, packed_along_k: bool) -> Array:
    """The numbers of an operand of `dot_scaled` whose last axis is K."""
    if kind.is_floating():
        numbers = numbers_of(TensorHandle(codes, kind)).astype(np.float64)
    else:  # two fp4 to a byte, the first in the low half
        axis = -1 if packed_along_k else -2
        shape = list(codes.shape)
        shape[axis] *= 2
        numbers = narrow_floats.FP4.values[np.stack([codes & 15, codes >> 4], axis).reshape(shape)]
    if scale is None:
        return numbers
    if scale.dtype.is_floating():
        factors = numbers_of(scale)
    else:
        exponents = scale.data.view(np.uint8)
        factors = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0))
    return numbers * np.repeat(factors, numbers.shape[-1] // factors.shape[-1], axis=-1)


def _dot_scaled(*args: Any) -> Any:
    left, left_scale, _, right, right_scale, _, _, left_along_k, right_along_k, total = args
    rows = _scaled(left.data, left.dtype, left_scale, left_along_k)
    columns = _scaled(right.data.swapaxes(-1, -2), right.dtype, right_scale, right_along_k)
    return handle_of(rows @ columns.swapaxes(-1, -2) + total.data, total.dtype)


def _atomic_add(operation: Any, pointers: Any, values: Any, mask: Any, *ordering: Any) -> Any:
    if operation != ir.ATOMIC_OP.FADD:
        raise Refusal(f"atomic_{operation.name.lower()}", values.dtype.name)
    form, addresses, terms = FORMATS[values.dtype.name], pointers.data.ravel(), numbers_of(values).ravel()
    before = np.zeros(addresses.size, values.data.dtype)
    waiting = np.flatnonzero(mask.data)
    while waiting.size:  # each round adds once to each address
        firsts = np.unique(addresses[waiting], return_index=True)[1]
        now, every = waiting[firsts], np.ones(firsts.size, bool)
        before[now] = memory.load(addresses[now], every, before[now], before.dtype)
        memory.store(addresses[now], form.encode(form.values[before[now]] + terms[now]), every)
        waiting = np.delete(waiting, firsts)
    return TensorHandle(before.reshape(pointers.data.shape), values.dtype)


def _padded(loaded: Any, inside: Any, padding: Any) -> Any:
    if padding is None or padding == ir.PADDING_OPTION.PAD_ZERO:
        return loaded
    if loaded.dtype.is_fp8e4b15():
        raise Refusal("a load padded with NaN", loaded.dtype.name)
    nan = FORMATS[loaded.dtype.name].encode(np.array([np.nan]))
    return TensorHandle(np.where(inside.data, loaded.data, nan), loaded.dtype)


_MOVES_BITS = {"get_block_ty", "get_ptr_ty", "get_null_value"} | {
    f"create_{name}"
    for names in (
        "load masked_load atomic_load store masked_store atomic_store addptr int_to_ptr ptr_to_int",
        "make_block_ptr advance tensor_pointer_store make_tensor_descriptor descriptor_store",
        "descriptor_scatter bitcast select gather splat unsplat broadcast expand_dims reshape trans",
        "cat join split",
    )
    for name in names.split()
}
_ON_NARROW_FLOATS: dict[str, Callable[..., Any]] = {
    "create_fadd": _arithmetic(np.add),
    "create_fsub": _arithmetic(np.subtract),
    "create_fmul": _arithmetic(np.multiply),
    "create_fdiv": _arithmetic(np.divide),
    "create_frem": _arithmetic(np.fmod),
    "create_fneg": _arithmetic(np.negative),
    "create_fabs": _arithmetic(np.abs),
    "create_fma": _arithmetic(narrow_floats.fma),
    "create_minimumf": _arithmetic(np.minimum),
    "create_maximumf": _arithmetic(np.maximum),
    "create_fcmpOLT": _comparison(np.less),
    "create_fcmpOLE": _comparison(np.less_equal),
    "create_fcmpOGT": _comparison(np.greater),
    "create_fcmpOGE": _comparison(np.greater_equal),
    "create_fcmpOEQ": _comparison(np.equal),
    "create_fcmpUNE": _comparison(np.not_equal),
    "create_si_to_fp": _cast,
    "create_ui_to_fp": _cast,
    "create_fp_ext": _cast,
    "create_fp_trunc": _cast,
    "create_fp_to_fp": _convert,
    "create_and": _mask_bits,
    "create_dot": _dot,
    "create_atomic_rmw": _atomic_add,
}
# Triton turns bf16 into fp32 before a minimum, maximum or clamp, and its interpreter lets NaN win those.
_ON_EVERY_TYPE: dict[str, Callable[..., Any]] = {
    "create_minnumf": _arithmetic(np.fmin),
    "create_maxnumf": _arithmetic(np.fmax),
    "create_clampf": _clamp,
    "create_dot_scaled": _dot_scaled,
    **{f"get_{name}": functools.partial(_constant, name) for name in FORMATS},
}


class NarrowBuilder:
    def __init__(self, builder: Any) -> None:
        self._builder = builder
        # Without `debug`, the interpreter works out each integer overflow check and then drops it.
        self.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
        self._on_narrow_floats: dict[str, Callable[..., Any]] = {
            **_ON_NARROW_FLOATS,
            "create_tensor_pointer_load": self._load_block,
            "create_descriptor_load": self._load_described,
            # It loads row by row, through this object.
            "create_descriptor_gather": functools.partial(type(builder).create_descriptor_gather, self),
            "create_atomic_cas": self._compare_and_swap,
            "create_print": self._print,
        }
        vars(self).update(_ON_EVERY_TYPE)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._builder, name):
            raise AttributeError(f"Triton's interpreter lacks this operation ({name})")
        found = getattr(self._builder, name)
        if callable(found):
            found = found if name in _MOVES_BITS else self._checked(name, found)
            setattr(self, name, found)
        return found

    def _checked(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            kind = narrow_type(*args, *kwargs.values())
            if kind is None:
                return method(*args, **kwargs)
            if name not in self._on_narrow_floats:
                raise Refusal(name.removeprefix("create_"), kind)
            return self._on_narrow_floats[name](*args, **kwargs)

        return checked

    def _load_block(self, pointer: Any, checked_axes: Any, padding: Any, *rest: Any) -> Any:
        loaded = self._builder.create_tensor_pointer_load(pointer, checked_axes, padding, *rest)
        return _padded(loaded, pointer.materialize_pointers(checked_axes)[1], padding)

    def _load_described(self, descriptor: Any, offsets: Any, *rest: Any) -> Any:
        loaded = self._builder.create_descriptor_load(descriptor, offsets, *rest)
        return _padded(loaded, descriptor.materialize_pointers(offsets)[1], descriptor.padding)

    def _compare_and_swap(self, pointers: Any, expected: Any, values: Any, *ordering: Any) -> Any:
        kinds = {handle.get_element_ty().name for handle in (pointers, expected, values)}
        if len(kinds) > 1:
            raise TypeError(f"the operands differ in type: {', '.join(sorted(kinds))}")
        return self._builder.create_atomic_cas(pointers, expected, values, *ordering)

    def _print(self, prefix: str, as_hex: bool, values: Any, signed: Any) -> None:
        if not as_hex:
            values = [_cast(v, tl.float32) if v.dtype.scalar.name in FORMATS else v for v in values]
        self._builder.create_print(prefix, as_hex, values, signed)
