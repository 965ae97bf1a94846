"""Whose a function, class or module is, which decides whether a key names it or looks inside."""

import builtins
import enum
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

_PURE_PACKAGES = frozenset(
    {"math", "operator", "_operator", "functools", "_functools", "itertools", "typing"}
)
_PURE_BUILTINS = frozenset(
    """abs all any ascii bin bool bytes callable chr complex dict divmod enumerate filter float format
    frozenset getattr hasattr hex int isinstance issubclass iter len list map max min next object oct ord pow
    print range repr reversed round set slice sorted str sum super tuple zip NoneType""".split()  # noqa: SIM905
)
_LIBRARIES = ("torch", "numpy")
_STANDARD_FOLDER = os.path.dirname(functools.__file__)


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


def _file_of(name: str) -> str:
    """Empty if it has none. Nothing is imported."""
    if name in sys.modules:
        found = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    else:
        spec = None if "." in name else importlib.util.find_spec(name)
        found = spec.origin if spec and spec.has_location else None
    return found if isinstance(found, str) else ""


@functools.lru_cache(maxsize=1024)
def _is_standard(package: str, file: str) -> bool:
    if not file.endswith(".py"):  # built in, or an extension, whose folder depends on the platform
        return True
    return file.startswith(os.path.join(_STANDARD_FOLDER, package))


def of_module(name: str) -> Origin:
    """A library's name is not enough: the user's files and generated modules can have such names too."""
    package = name.partition(".")[0]
    if package == "triton":
        return Origin.TRITON
    if package in sys.stdlib_module_names and _is_standard(package, _file_of(package)):
        return Origin.PURE if package in _PURE_PACKAGES else Origin.LIBRARY
    if package in _LIBRARIES:
        file = _file_of(name)
        is_inside = not os.path.isabs(file) or file.startswith(os.path.dirname(_file_of(package)) + os.sep)
        return Origin.LIBRARY if is_inside else Origin.USER
    return Origin.LIBRARY if package == "cachetune" else Origin.USER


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
        is_tritons = hasattr(value, "fn") and origin(value.fn) is Origin.TRITON
        return Origin.TRITON if is_tritons else Origin.USER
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


def is_tritons(value: Any, name: str) -> bool:
    """Whether this is what Triton itself keeps under that name."""
    if is_interpreters(value):
        return True
    if isinstance(value, (types.ModuleType, type)):
        return origin(value) is Origin.TRITON
    if isinstance(value, types.FunctionType) or is_jitted(value):
        return (
            getattr(getattr(value, "fn", value), "__name__", None) == name and origin(value) is Origin.TRITON
        )
    return False


def is_code(value: Any) -> bool:
    return isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)) or is_jitted(value)


def leads_to_language(value: Any, attributes: Sequence[str]) -> bool:
    """Whether these attributes of a library's module are something that is written for kernels."""
    for name in attributes:
        if not isinstance(value, types.ModuleType) or origin(value) is Origin.TRITON:
            break
        value = vars(value).get(name)
    if isinstance(value, (types.ModuleType, types.FunctionType)):
        return origin(value) is Origin.TRITON
    return is_jitted(value) or isinstance(value, (tl.constexpr, tl.dtype))
