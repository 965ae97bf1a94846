"""Runs a kernel in Triton's interpreter, and leaves the process able to compile afterwards."""

import contextlib
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from cachetune._triton import frontend, hooks
from cachetune._triton.kernel import Variant, compiler_backend
from cachetune.core.errors import CachetuneError, root_cause

_rewritten: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
_NO_ARITHMETIC = ("binary_op", "ternary_op", "unary_op", "create_dot", "create_fneg", "create_rsqrt")


class _Refusal(CachetuneError):
    pass


def _python_function(jit: Any) -> Callable[..., Any]:
    """The function as the interpreter rewrites it, with its present globals and closure."""
    original = jit.fn
    cells = zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
    scope = {**original.__globals__, **{name: cell.cell_contents for name, cell in cells}}
    if _rewritten.get(original, (None,))[0] != jit.src:
        # The rewriter adds its own names to the function's globals, so it gets a copy of them.
        copy = types.FunctionType(original.__code__, dict(scope), closure=original.__closure__)
        rewriter = interpreter.FunctionRewriter(copy)
        rewriter._prepare_source = lambda lines: jit.src
        _rewritten[original] = (jit.src, rewriter.rewrite_ast().__code__)
    # The interpreter patches only those modules of the language that the kernel's globals name.
    scope = {**vars(interpreter), **scope, "_language": tl, "_language_core": tl.core}
    function = types.FunctionType(_rewritten[original][1], scope, argdefs=original.__defaults__)
    function.__annotations__ = original.__annotations__
    return function


def _to_bfloat16(data: Any) -> Any:
    """Rounds to nearest even, as a GPU does. The interpreter truncates."""
    bits = data.astype(np.float32).view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(data.astype(np.float32)), 0x7FC0, rounded).astype(np.uint16)


def _is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, interpreter.TensorHandle) and handle.dtype.scalar == tl.bfloat16


def _involves_bfloat16(value: Any) -> bool:
    if isinstance(value, (tuple, list, tl.tuple)):
        return any(map(_involves_bfloat16, value))
    return _is_bfloat16(getattr(value, "handle", value))


def _refusing(operation: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if _involves_bfloat16(args):
            raise _Refusal(
                "Triton's interpreter gets bfloat16 arithmetic wrong; convert with .to(tl.float32) after "
                "loading, or run on a GPU"
            )
        return operation(*args, **kwargs)

    return checked


def _mend(patch: Callable[[Any, str, Any], None]) -> None:
    """Correct, or refuse, what the interpreter would get wrong without an error."""
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl
    patch_tensor = interpreter._patch_lang_tensor

    def cast_impl(self: Any, source: Any, kind: Any) -> Any:
        if _is_bfloat16(source):
            widened = (source.data.astype(np.uint32) << 16).view(np.float32)
            source = interpreter.TensorHandle(widened, tl.float32)
        if kind.scalar == tl.bfloat16:
            return interpreter.TensorHandle(_to_bfloat16(source.data), tl.bfloat16)
        return cast(self, source, kind)

    def patch_lang_tensor(tensor: Any, *rest: Any) -> None:
        patch_tensor(tensor, *rest)
        # NumPy 2.4 no longer turns an array of one element into an int.
        tensor.__index__ = lambda self: int(self.handle.data.item())

    patch(builder, "cast_impl", cast_impl)
    patch(builder, "get_bf16", lambda self, value: cast_impl(self, self.get_fp32(value), tl.bfloat16))
    patch(interpreter, "_patch_lang_tensor", patch_lang_tensor)
    for name in (*_NO_ARITHMETIC, "create_atomic_rmw"):
        if hasattr(builder, name):
            patch(builder, name, _refusing(getattr(builder, name)))
    for operations in (interpreter.ReduceOps, interpreter.ScanOps):
        patch(operations, "apply", _refusing(operations.apply))


def _route_calls(patch: Callable[[Any, str, Any], None]) -> None:
    """Make jitted functions, which outside the interpreter cannot be called, run in it."""
    functions: dict[int, Callable[..., Any]] = {}

    def call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(jit) not in functions:
            functions[id(jit)] = _python_function(jit)
        return functions[id(jit)](*args, **kwargs)

    patch(JITFunction, "__call__", call)
    patch(
        JITFunction, "__get__", lambda jit, owner, _: jit if owner is None else types.MethodType(jit, owner)
    )


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base, JITFunction]
    owners += [interpreter, interpreter.InterpreterBuilder, interpreter.ReduceOps, interpreter.ScanOps]
    scopes = sys.modules.get("triton.profiler.language")
    saved = [(owner, dict(vars(owner))) for owner in (*owners, scopes) if owner is not None]
    try:
        _mend(setattr)
        _route_calls(setattr)
        if scopes is not None:  # Proton's markers mean nothing here
            vars(scopes).update(dict.fromkeys(("enter_scope", "exit_scope"), lambda *args, **kwargs: None))
        yield
    finally:
        for owner, before in saved:
            for name in vars(owner).keys() - before.keys():
                if not inspect.ismodule(getattr(owner, name, None)):
                    delattr(owner, name)
            for name, value in before.items():
                if vars(owner).get(name) is not value and not name.startswith("_abc"):
                    setattr(owner, name, value)


def _typed(value: Any, kind: Any) -> Any:
    """A number as the type that the signature gives it. The interpreter would guess from its value."""
    if isinstance(kind, tuple):
        items = list(map(_typed, value, kind))
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, (int, float)) or kind == "constexpr":
        return value
    dtype = tl.str_to_ty(kind, None)
    data = _to_bfloat16(np.array([value])) if dtype == tl.bfloat16 else np.array([value])
    return tl.tensor(interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype), dtype)


def interpret(variant: Variant, grid: tuple[int, int, int], values: Mapping[str, Any]) -> None:
    """Run every program of the grid on the CPU. `values` has every parameter, in order."""
    kernel, target = variant.kernel, compiler_backend(variant.target).target
    # The analysis of what is written saw this target's branches, so those are the ones to run.
    with hooks.language_lock(), _patched(), frontend.aimed_at(target), np.errstate(all="ignore"):
        executor = interpreter.GridExecutor(_python_function(kernel.jit), list(kernel.parameters), grid)
        executor.constexprs = [name for name, kind in variant.signature.items() if kind == "constexpr"]
        try:
            executor(*map(_typed, values.values(), variant.signature.values()))
        except Exception as error:
            cause = root_cause(error)
            if isinstance(cause, _Refusal):
                raise CachetuneError(f"{kernel.name}: {cause}") from None
            raise
