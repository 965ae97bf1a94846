"""Reads Triton's `Autotuner` objects, and those of its subclasses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import KernelInterface, MockTensor

__all__ = ["Autotuner", "Heuristics", "KernelInterface"]


def prune(tuner: Any, positional: dict[str, Any], keywords: dict[str, Any]) -> list[Any]:
    """Triton's own pruning. It reads the call from the tuner, so each call gets a copy of that."""
    private = copy.copy(tuner)
    private.nargs = positional
    return list(private.prune_configs(keywords))


def cache_key(tuner: Any, values: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Any, ...]:
    """The key under which Triton keeps a call's config in `tuner.cache`."""
    dtypes = [
        str(value.dtype)
        for name, value in given.items()
        if name in tuner.arg_names and hasattr(value, "dtype")
    ]
    return (*(values[name] for name in tuner.keys if name in values), *dtypes)


def user_hook(tuner: Any, name: str) -> Callable[..., Any] | None:
    """`pre_hook` or `post_hook`, unless it only carries out `reset_to_zero` and `restore_value`."""
    hook = getattr(tuner, name)
    assigned = getattr(hook, "__module__", None) != Autotuner.__module__
    own = getattr(tuner, f"user_defined_{name}") or (
        assigned and not (tuner.reset_to_zero or tuner.restore_value)
    )
    return hook if own else None


def user_timer(tuner: Any, *, on_gpu: bool) -> Callable[..., Any] | None:
    """The `do_bench` that the tuner was given, or that its deprecated parameters stand for."""
    timer = vars(tuner).get("do_bench") or tuner._do_bench
    module = getattr(timer, "__module__", None)
    if timer is not tuner._do_bench and module == "triton.testing":  # the default, remembered
        return None
    return None if not on_gpu and module in (Autotuner.__module__, "triton.testing") else timer


def mock_dtypes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`warmup()` takes a torch dtype in place of a tensor."""
    return tuple(map(MockTensor.wrap_dtype, args))
