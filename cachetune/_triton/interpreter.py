"""Runs a kernel in Triton's interpreter, and leaves the process able to compile afterwards."""

import contextlib
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from cachetune._triton import frontend, hooks
from cachetune._triton.kernel import Variant, compiler_backend
from cachetune._triton.narrow_builder import NarrowBuilder, Refusal, handle_of
from cachetune._triton.narrow_floats import FORMATS
from cachetune._triton.narrow_language import mend_language, naming_failures, reducing
from cachetune.core import process
from cachetune.core.errors import CachetuneError, root_cause

_rewritten: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()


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
        copy.__globals__.clear()  # it is cyclic garbage, and may hold the program's tensors
    # The interpreter patches only those modules of the language that the kernel's globals name.
    scope = {**vars(interpreter), **scope, "_language": tl, "_language_core": tl.core}
    function = types.FunctionType(_rewritten[original][1], scope, argdefs=original.__defaults__)
    function.__kwdefaults__ = original.__kwdefaults__
    function.__annotations__ = original.__annotations__
    return function


def _mend() -> None:
    """Correct, or refuse, what the interpreter would get wrong without an error."""
    patch_language, patch_builtin = interpreter._patch_lang, interpreter._patch_attr

    def patch_language_once(function: Any) -> Any:
        scope = patch_language(function)
        mend_language()
        # Under TRITON_INTERPRET=1 every jitted call would patch it again, over the mends.
        interpreter._patch_lang = lambda function: None
        return scope

    def patch_named_builtin(owner: Any, name: str, builtin: Any, *rest: Any) -> None:
        patch_builtin(owner, name, naming_failures(name, builtin), *rest)

    interpreter._patch_lang, interpreter._patch_attr = patch_language_once, patch_named_builtin
    interpreter.interpreter_builder = NarrowBuilder(interpreter.interpreter_builder)
    interpreter.interpreter_semantic.builder = interpreter.interpreter_builder
    interpreter.ReduceScanOpInterface.apply = reducing(interpreter.ReduceScanOpInterface.apply)


def _route_calls() -> None:
    """Make jitted functions, which outside the interpreter cannot be called, run in it."""
    functions: dict[int, Callable[..., Any]] = {}

    def runnable(jit: Any) -> Callable[..., Any]:
        return _python_function(jit) if isinstance(jit, JITFunction) else jit.rewrite()

    def call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(jit) not in functions:
            functions[id(jit)] = naming_failures(jit.__name__, runnable(jit))
        return functions[id(jit)](*args, **kwargs)

    JITFunction.__call__ = interpreter.InterpretedFunction.__call__ = call
    JITFunction.__get__ = lambda jit, owner, _: jit if owner is None else types.MethodType(jit, owner)


def _restore(saved: Sequence[tuple[Any, dict[str, Any]]]) -> None:
    for owner, before in saved:
        for name in vars(owner).keys() - before.keys():
            if not inspect.ismodule(getattr(owner, name, None)):
                delattr(owner, name)
        for name, value in before.items():
            if vars(owner).get(name) is not value and not name.startswith("_abc"):
                setattr(owner, name, value)


_unpatched = process.Part(list[tuple[Any, dict[str, Any]]], at_fork=_restore)
"""While a thread interprets: what it has to put back. A forked child has no such thread."""


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base, JITFunction]
    owners += [interpreter, interpreter.interpreter_semantic, interpreter.InterpretedFunction]
    owners += [interpreter.ReduceScanOpInterface]
    scopes = sys.modules.get("triton.profiler.language")
    _unpatched()[:] = [(owner, dict(vars(owner))) for owner in (*owners, scopes) if owner is not None]
    try:
        _mend()
        _route_calls()
        if scopes is not None:  # Proton's markers mean nothing here
            vars(scopes).update(dict.fromkeys(("enter_scope", "exit_scope"), lambda *args, **kwargs: None))
        yield
    finally:
        _restore(_unpatched())
        _unpatched().clear()


def _typed(value: Any, kind: Any) -> Any:
    """A number as the type that the signature gives it. The interpreter would guess from its value."""
    if isinstance(kind, tuple):
        items = list(map(_typed, value, kind))
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, (int, float)) or kind == "constexpr":
        return value
    dtype = tl.str_to_ty(kind, None)
    if dtype.is_bf16():  # Triton's launcher passes the upper half of the fp32
        codes = FORMATS["bf16"].encode(np.array([value], np.float32), np.trunc)
        return tl.tensor(interpreter.TensorHandle(codes, dtype), dtype)
    return tl.tensor(handle_of(np.array([value]), dtype), dtype)


class _HostExecutor(interpreter.GridExecutor):
    """Triton's copies each tensor to the host and back, and leaves their storages in cyclic garbage."""

    def _init_args_hst(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def _restore_args_dev(self, *copies: Any) -> None:
        """Nothing was copied."""


def interpret(variant: Variant, grid: tuple[int, int, int], values: Mapping[str, Any], on_host: bool) -> None:
    """Run every program of the grid on the CPU. `values` has every parameter, in order."""
    kind = _HostExecutor if on_host else interpreter.GridExecutor
    kernel, target = variant.kernel, compiler_backend(variant.target).target
    # The analysis of what is written saw this target's branches, so those are the ones to run.
    with hooks.language_lock(), _patched(), frontend.aimed_at(target), np.errstate(all="ignore"):
        executor = kind(_python_function(kernel.jit), list(kernel.parameters), grid)
        executor.constexprs = [name for name, kind in variant.signature.items() if kind == "constexpr"]
        try:
            typed = dict(zip(values, map(_typed, values.values(), variant.signature.values()), strict=True))
            named = {name: typed.pop(name) for name in inspect.getfullargspec(kernel.function).kwonlyargs}
            executor(*typed.values(), **named)
        except Exception as error:
            cause = root_cause(error)
            if isinstance(cause, Refusal):
                raise CachetuneError(f"{kernel.name}: {cause}") from None
            raise
