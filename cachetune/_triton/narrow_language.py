"""Mends, for narrow floats, the parts of the interpreted language that do not go through the builder."""

import copy
import types
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from cachetune._triton.narrow_builder import Refusal, handle_of, narrow_type, numbers_of
from cachetune._triton.narrow_floats import FORMATS

# Combining functions that mean the same in any precision, and that the interpreter leaves to NumPy.
_WIDENED = (
    "_sum_combine",
    "_prod_combine",
    "_elementwise_max",
    "_elementwise_min",
    "_argmax_combine_tie_break_left",
    "_argmin_combine_tie_break_left",
)


def naming_failures(operation: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Triton's own refusals of a narrow float often name neither the operation nor the type."""

    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            kind = narrow_type(*args, *kwargs.values())
            if kind is None:
                raise
            raise InterpreterError(f"{operation} on {kind}: {error}") from error

    return named


def _as_type(tensor: Any, kind: Any) -> Any:
    shaped = tensor.type.with_element_ty(kind) if tensor.type.is_block() else kind
    return tl.tensor(handle_of(numbers_of(tensor.handle), kind), shaped)


def _keeping_types(combine: Any, kinds: list[Any]) -> Any:
    """The interpreter stores what a combining function returns as if it had its operands' types."""

    def combined(*operands: Any) -> tuple[Any, ...]:
        results = combine(*operands)
        results = results if isinstance(results, (tuple, tl.tuple)) else (results,)
        return tuple(tl.cast(result, kind) for result, kind in zip(results, kinds, strict=True))

    return types.SimpleNamespace(fn=combined)


def reducing(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A reduction or scan in fp64, rounded once, or else element by element through the builder."""

    def reduce(operation: Any, operands: Any) -> Any:
        kind = narrow_type(operands)
        if kind is None or not isinstance(operands, tuple):  # a lone operand comes back in a tuple
            return apply(operation, operands)
        if type(operation) not in (interpreter.ReduceOps, interpreter.ScanOps):
            raise Refusal(type(operation).__name__, kind)
        first, *others = operands
        if any(operation.combine_fn is getattr(tl.standard, name) for name in _WIDENED):
            result, *indices = apply(operation, (_as_type(first, tl.float64), *others))
            return _as_type(result, first.dtype), *indices
        stepwise = copy.copy(operation)
        stepwise.combine_fn = _keeping_types(operation.combine_fn, [operand.dtype for operand in operands])
        return apply(stepwise, operands)

    return reduce


def _on_numbers(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda tensor: method(_as_type(tensor, tl.float32) if tensor.dtype.name in FORMATS else tensor)


def _index(tensor: Any) -> int:
    if tensor.dtype.name in FORMATS:
        raise Refusal("range, int or an index", tensor.dtype.name)
    # NumPy 2.4 no longer turns an array of one element into an int.
    return int(tensor.handle.data.item())


def mend_language() -> None:
    """To be called once the interpreter has patched the language. The caller undoes both."""
    to_ir, dot_scaled = tl.dtype.to_ir, tl.dot_scaled

    def dot_scaled_with_constant_formats(*args: Any, **kwargs: Any) -> Any:
        def constant(value: Any) -> Any:
            return tl.constexpr(value) if isinstance(value, str) else value

        return dot_scaled(*map(constant, args), **{name: constant(value) for name, value in kwargs.items()})

    tl.dot_scaled = tl.core.dot_scaled = dot_scaled_with_constant_formats
    tl.dtype.to_ir = lambda kind, builder: kind if kind.name in FORMATS else to_ir(kind, builder)
    tl.tensor.__index__ = _index
    for name in ("__bool__", "__str__", "__repr__"):
        setattr(tl.tensor, name, _on_numbers(getattr(tl.tensor, name)))
