"""Whose a function, class or module is, which decides whether a key names it or looks inside."""

import builtins
import enum
import functools
import sys
import types
from typing import Any

from triton.runtime.jit import JITCallable

_PURE_PACKAGES = frozenset(
    {"math", "operator", "_operator", "functools", "_functools", "itertools", "typing"}
)
_PURE_BUILTINS = frozenset(
    """abs all any ascii bin bool bytes callable chr complex dict divmod enumerate filter float format
    frozenset getattr hasattr hex int isinstance issubclass iter len list map max min next object oct ord pow
    print range repr reversed round set slice sorted str sum super tuple zip NoneType""".split()  # noqa: SIM905
)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "cachetune"})


class Origin(enum.Enum):
    TRITON = enum.auto()  # the toolchain's part of the key covers it
    PURE = enum.auto()  # its result depends on its arguments alone
    LIBRARY = enum.auto()  # it is named, but may read anything
    USER = enum.auto()


def is_interpreted(value: object) -> bool:
    """Whether `value` is what `@triton.jit` gives under `TRITON_INTERPRET=1`."""
    module = sys.modules.get("triton.runtime.interpreter")
    return isinstance(value, getattr(module, "InterpretedFunction", ()))  # it may be half imported


def is_jitted(value: Any) -> bool:
    return isinstance(value, JITCallable) or is_interpreted(value)


@functools.lru_cache(maxsize=1024)
def of_module(name: str) -> Origin:
    package = name.partition(".")[0]
    if package == "triton":
        return Origin.TRITON
    if package in _PURE_PACKAGES:
        return Origin.PURE
    return Origin.LIBRARY if package in _LIBRARIES else Origin.USER


def module_of(value: Any) -> str:
    """Where a function was written, whatever `functools.wraps` has made it claim."""
    if isinstance(value, types.ModuleType):
        name = value.__name__
    elif isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__", "")
    else:
        name = getattr(getattr(value, "__objclass__", value), "__module__", None) or ""
    return name if isinstance(name, str) else ""


def origin(value: Any) -> Origin:
    """Of a function, class or module. A library's wrapper around the user's function is the user's."""
    if not isinstance(value, types.FunctionType) and is_jitted(value):
        return origin(value.fn) if hasattr(value, "fn") else Origin.USER
    module = module_of(value)
    if not module and isinstance(value, types.BuiltinFunctionType):
        return Origin.LIBRARY
    if module == "builtins" and value is not builtins:
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        name = getattr(getattr(value, "__objclass__", value), "__name__", "")
        return Origin.PURE if is_error or name in _PURE_BUILTINS else Origin.LIBRARY
    found = of_module(module)
    if found is Origin.USER or not isinstance(value, types.FunctionType):
        return found
    wrapped = vars(value).get("__wrapped__")
    return Origin.USER if wrapped is not None and origin(wrapped) is Origin.USER else found


def is_interpreters(value: Any) -> bool:
    """Whether Triton's interpreter has put it in the place of a part of the language."""
    function = value.func if isinstance(value, functools.partial) else value
    return isinstance(function, types.FunctionType) and module_of(function) == "triton.runtime.interpreter"


def full_name(value: Any) -> str:
    named = getattr(value, "fn", value) if is_jitted(value) else value
    if isinstance(named, types.ModuleType):
        return named.__name__
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', named.__name__)}"
