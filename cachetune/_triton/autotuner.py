"""Reads Triton's `Autotuner` objects, and those of its subclasses."""

import copy
import gc
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface, MockTensor

from cachetune.core.guards import Guard, watch, watch_contents
from cachetune.core.patching import is_patch

__all__ = ["Autotuner", "Config", "Heuristics", "JITFunction", "KernelInterface"]

Layer = Mapping[str, Callable[[dict[str, Any]], Any]]
"""What one `triton.heuristics` was given."""

PRUNING = ("early_config_prune", "perf_model", "configs_top_k")
"""The attributes of an `Autotuner` that `prune_configs_by` sets."""

_FILES = [each.__init__.__code__.co_filename for each in (Heuristics, MockTensor)]
_CONFIG_FIELDS = ("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override", "pre_hook")


def run_heuristics(layer: Layer, known: dict[str, Any], derived: dict[str, Any]) -> None:
    """Add the layer's values to both dicts. Each heuristic sees `known`, with the values before its own."""
    for name, heuristic in layer.items():
        known[name] = derived[name] = heuristic(known.copy())


def is_tritons_own(method: object) -> bool:
    """Whether no library has replaced this method of a kernel."""
    return inspect.isfunction(method) and method.__code__.co_filename in _FILES


def is_only_locked(method: Callable[..., Any]) -> bool:
    """Whether this is Triton's own method inside fla's lock, which a tuner has no need of."""
    return getattr(method, "serialized", False) is True and is_tritons_own(
        getattr(method, "__wrapped__", None)
    )


def own_timing(tuner: Autotuner) -> object | None:
    """The `_bench` that a library has given the tuner, if it has."""
    method = getattr(tuner._bench, "__func__", tuner._bench)
    while is_patch(method):
        method = method.__wrapped__
    return None if is_tritons_own(method) else method


def displaced_method(owner: type, name: str) -> types.FunctionType | None:
    """Triton's own function for a method that was replaced, if anyone has kept it."""
    for holder in gc.get_referrers(vars(sys.modules[owner.__module__])):
        if (
            type(holder) is types.FunctionType
            and holder.__qualname__ == f"{owner.__name__}.{name}"
            and is_tritons_own(holder)
        ):
            return holder
    return None


def watch_attribute(owner: object, name: str) -> list[Guard]:
    """These hold while the attribute is the same object and, if it is a container, has the same items."""
    value: Any = getattr(owner, name, None)
    changeable = isinstance(value, (list, dict, set))
    return [watch(owner, name), watch_contents(value)] if changeable else [watch(owner, name)]


def wrapping_guards(owner: Any) -> list[Guard]:
    """These hold while `owner.fn` leads through the same heuristics to the same jitted function."""
    watched = [watch(owner, "fn")]
    layer = owner.fn
    while type(layer) is Heuristics:
        watched += [watch(layer, "fn"), *watch_attribute(layer, "values")]
        layer = layer.fn
    return watched


def innermost(function: Any) -> Any:
    """What lies under any `triton.heuristics`."""
    while type(function) is Heuristics:
        function = function.fn
    return function


def is_plain(config: Any) -> bool:
    """Whether `config.all_kwargs()` and its hook follow from its own dict and its `kwargs` alone."""
    if not is_tritons_own(getattr(config.all_kwargs, "__func__", None)) or type(config.kwargs) is not dict:
        return False
    return not any(hasattr(type(config), name) for name in _CONFIG_FIELDS)


def config_guards(config: Any) -> list[Guard]:
    """These hold until one of the config's fields is set, or its `kwargs` get another item."""
    if is_plain(config):
        return [
            watch_contents(vars(config)),
            watch_contents(config.kwargs),
            watch(type(config), "all_kwargs"),
        ]
    return [guard for name in _CONFIG_FIELDS for guard in watch_attribute(config, name)]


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


def mock_dtypes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`warmup()` takes a torch dtype in place of a tensor."""
    return tuple(map(MockTensor.wrap_dtype, args))
