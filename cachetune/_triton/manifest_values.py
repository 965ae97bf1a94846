"""The Triton objects that a manifest names, and the `@triton.jit` arguments that it records."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import triton.language as tl
from triton.language import constexpr, dtype, pointer_type
from triton.runtime.jit import TensorWrapper

from cachetune._triton.kernel import Kernel
from cachetune.core import Guard

__all__ = ["TensorWrapper", "constexpr", "dtype", "pointer_type"]

_PARAMETER_FLAGS = ("do_not_specialize", "do_not_specialize_on_alignment")


def dtype_named(name: str) -> Any:
    """The object in `triton.language` itself, since a kernel may compare it with `is`."""
    for value in (*vars(tl).values(), *vars(tl.core).values()):
        if isinstance(value, tl.dtype) and str(value) == name:
            return value
    raise ValueError(f"Triton has no type {name!r}")


def sources(guards: Iterable[Guard]) -> list[tuple[str, str]]:
    """The name and text of each function that a fingerprint with these guards covers."""
    texts = [text for _, name, text in guards if name == "_src" and isinstance(text, str)]
    return [(text.partition("(")[0].removeprefix("def ").strip(), text) for text in texts]


def jit_flags(kernel: Kernel) -> dict[str, Any]:
    """The decorator's arguments that select a binary, which a library may choose by the GPU."""
    flags = {flag: [p.name for p in kernel.jit.params if getattr(p, flag)] for flag in _PARAMETER_FLAGS}
    return {**flags, "debug": kernel.jit.debug}


def with_jit_flags(kernel: Kernel, flags: Mapping[str, Any]) -> Kernel:
    """The bare kernel, as if `triton.jit` had been given these."""
    jit = kernel.jit
    duplicate = object.__new__(type(jit))
    vars(duplicate).update(vars(jit), params=list(map(copy.copy, jit.params)), debug=flags.get("debug"))
    for parameter in duplicate.params:
        for flag in _PARAMETER_FLAGS:
            setattr(parameter, flag, parameter.name in flags.get(flag, ()))
    return Kernel(duplicate, plain=kernel.plain, nameless=kernel.nameless)
