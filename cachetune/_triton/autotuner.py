"""Reads Triton's `Autotuner` objects, and those of its subclasses."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import triton.testing
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import MockTensor

__all__ = ["Autotuner", "Config", "Heuristics"]

Layer = Mapping[str, Callable[[dict[str, Any]], Any]]
"""What one `triton.heuristics` was given."""


def run_heuristics(layer: Layer, known: dict[str, Any], derived: dict[str, Any]) -> None:
    """Add the layer's values to both dicts. Each heuristic sees `known`, with the values before its own."""
    for name, heuristic in layer.items():
        known[name] = derived[name] = heuristic(known.copy())


def is_tritons_own(method: Callable[..., Any]) -> bool:
    """Whether no library has replaced this method of `Autotuner` or `Heuristics`."""
    return method.__code__.co_filename == Heuristics.__init__.__code__.co_filename


def prune(tuner: Autotuner, positional: dict[str, Any], keywords: dict[str, Any]) -> list[Config]:
    """Triton's own pruning. It reads the call from the tuner, so each call gets a copy of that."""
    private = copy.copy(tuner)
    private.nargs = positional
    return list(private.prune_configs(keywords))


def cache_key(tuner: Autotuner, values: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Any, ...]:
    """The key under which Triton keeps a call's config in `tuner.cache`."""
    arguments = [value for name, value in given.items() if name in tuner.arg_names]
    dtypes = [str(value.dtype) for value in arguments if hasattr(value, "dtype")]
    return (*(values[name] for name in tuner.keys if name in values), *dtypes)


def user_hook(tuner: Autotuner, name: str) -> Callable[..., Any] | None:
    """`pre_hook` or `post_hook`, unless it only carries out `reset_to_zero` and `restore_value`."""
    hook = getattr(tuner, name)
    if getattr(tuner, f"user_defined_{name}"):
        return hook
    assigned_later = getattr(hook, "__module__", None) != Autotuner.__module__
    return hook if assigned_later and not (tuner.reset_to_zero or tuner.restore_value) else None


def user_timer(tuner: Autotuner, *, on_gpu: bool) -> Callable[..., Any] | None:
    """The `do_bench` that the tuner was given, or that its deprecated parameters stand for."""
    timer = vars(tuner).get("do_bench") or tuner._do_bench
    module = getattr(timer, "__module__", None)
    if timer is not tuner._do_bench and module == "triton.testing":  # the default, remembered
        return None
    return None if not on_gpu and module in (Autotuner.__module__, "triton.testing") else timer


def median_ms(launch: Callable[[], None]) -> float:
    """By Triton's default timer."""
    return float(triton.testing.do_bench(launch, return_mode="median"))


def mock_dtypes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`warmup()` takes a torch dtype in place of a tensor."""
    return tuple(map(MockTensor.wrap_dtype, args))
