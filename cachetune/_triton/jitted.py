"""Reads and drives Triton's `JITFunction` objects, for kernels that have no tuner."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from triton import jit as triton_jit
from triton.backends import backends
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from cachetune._triton import toolchain
from cachetune._triton.assumptions import ATTRIBUTES
from cachetune._triton.kernel import Kernel, Kind, Request, Variant, compiler_backend
from cachetune._triton.origins import Origin, origin
from cachetune.core import Guard, Target, devices
from cachetune.core.guards import watch
from cachetune.core.patching import copy_function

__all__ = ["triton_jit"]

_VENDORS = ("nvidia", "amd")
_DRIVERS = tuple(f"triton.backends.{vendor}.driver" for vendor in _VENDORS)
_COMPILE_STEPS = ("create_binder", "_do_compile", "cache_key", "parse", "get_capture_scope")
"""cachetune would pass a replacement of these by, or leave its effect out of the key."""


def _unpatched(method: Any) -> Callable[..., Any]:
    """A copy of the function under any wrappers, which no later patch reaches."""
    found = inspect.unwrap(method)
    return copy_function(found) if inspect.isfunction(found) else method


_run = _unpatched(JITFunction.run)
_preload = _unpatched(JITFunction.preload)


def _has_foreign_driver() -> bool:
    """Whether Triton launches through a driver other than its own for NVIDIA or AMD."""
    if driver._active is None and all(name in _VENDORS for name in backends):
        return False  # starting the driver to ask it would need a C compiler
    try:
        return type(driver.active).__module__ not in _DRIVERS
    except RuntimeError:  # it has none
        return False


def driver_guard() -> Guard:
    return watch(driver, "_active")


def obstacle(function: JITFunction) -> str | None:
    """Why only Triton can compile and launch it, or `None`. It stays so while `driver_guard()` holds."""
    if not toolchain.is_known():
        return "this Triton is newer than any that cachetune knows"
    if _has_foreign_driver():
        return f"Triton's active driver is a {type(driver.active).__name__}"
    for name in _COMPILE_STEPS:
        step = inspect.getattr_static(function, name)
        if origin(getattr(step, "fget", step)) is not Origin.TRITON:
            return f"its {name} is not Triton's"
    for parameter in function.signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return f"it takes *{parameter.name}"
    return None


def run_with_triton(function: JITFunction, args: Any, kwargs: Mapping[str, Any], grid: object) -> Any:
    """`grid` is `None` unless it came from `kernel[grid]`."""
    if grid is None:
        return _run(function, *args, **{"warmup": False, **kwargs})
    return _run(function, *args, grid=grid, warmup=False, **kwargs)


def refuse_options(kernel: Kernel, options: Mapping[str, Any]) -> None:
    """Raise Triton's own error for options that no backend has."""
    backend = compiler_backend(devices.DEFAULT_FACTS.target)
    kernel.jit._pack_args(backend, options, {}, [], options)


def _detail(path: tuple[int, ...], kind: Kind, constants: Any, attributes: Any) -> Any:
    """What Triton's binder gives beside a type."""
    if isinstance(kind, tuple):
        return tuple(_detail((*path, place), item, constants, attributes) for place, item in enumerate(kind))
    if kind == "constexpr":
        return constants[path]
    return "".join(ATTRIBUTES[mark].value for mark, _ in attributes.get(path, ()) if mark in ATTRIBUTES)


def preloaded_variant(kernel: Kernel, target: Target, specialization_data: str) -> Variant:
    """What `preload` is asked to compile. Triton reads the text, on a copy that compiles nothing."""

    def describe(
        key: str, signature: Any, device: int, constants: Any, options: Any, attributes: Any, warmup: bool
    ) -> Variant:
        kinds = enumerate(signature.values())
        specialization = [(kind, _detail((place,), kind, constants, attributes)) for place, kind in kinds]
        request = Request(specialization, vars(options), attributes, warmup, key)
        return kernel.packed_variant(target, signature, constants, options, request)

    reader = copy.copy(kernel.jit)
    reader._do_compile = describe
    variant: Variant = _preload(reader, specialization_data)
    return variant
