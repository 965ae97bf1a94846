"""One call of a tuned kernel, and what a config makes of it."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cachetune._triton.kernel import Kernel, option_names, pointer_type
from cachetune.core.records import ConfigFailure, FailureKind
from cachetune.runner.protection import is_descriptor
from cachetune.runtime.backends.base import Grid
from cachetune.runtime.configs import CONFIG_OPTIONS, Config

GRID_LIMITS = (2**31 - 1, 65535, 65535)


def is_option(name: str) -> bool:
    return name in CONFIG_OPTIONS or name in option_names()


@dataclasses.dataclass(frozen=True)
class Call:
    given: dict[str, Any]
    """The caller's arguments and launch options by name, in the order of the call."""
    positional: int
    """How many of them came by position."""
    grid: Any
    stream: Any = None
    warmup: bool = False

    def with_values(self, given: dict[str, Any]) -> Call:
        return Call(given, self.positional, self.grid, self.stream, self.warmup)


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A call with a config's values, the heuristics' and the defaults filled in."""

    values: dict[str, Any]
    """Every parameter, in order."""
    options: dict[str, Any]


def _checked_stream(stream: Any) -> Any:
    if not (
        stream is None or hasattr(stream, "cuda_stream") or (type(stream) is int and 0 <= stream < 2**64)
    ):
        raise TypeError(f"stream must be a raw handle or a torch.cuda.Stream, not {stream!r}")
    return stream


def bind(
    kernel: Kernel, order: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any
) -> Call:
    """`order` names the positional arguments. `grid` is `None` unless it came from `kernel[grid]`."""
    if len(args) > len(order):
        raise TypeError(
            f"{kernel.name} takes {len(order)} positional arguments ({', '.join(order)}), "
            f"but {len(args)} were given"
        )
    given, launch = dict(zip(order, args, strict=False)), {"grid": grid, "stream": None, "warmup": False}
    for name, value in kwargs.items():
        if (name == "grid" and grid is None) or (
            name in ("stream", "warmup") and name not in kernel.parameters
        ):
            launch[name] = value
        elif name in given:
            raise TypeError(f"{kernel.name} got two values for argument {name!r}")
        elif name in kernel.parameters or is_option(name):
            given[name] = value
        else:
            raise TypeError(f"{kernel.name} got {name!r}, which is neither an argument nor a compile option")
    call = Call(given, len(args), launch["grid"], _checked_stream(launch["stream"]), bool(launch["warmup"]))
    if call.grid is None and not call.warmup:
        raise TypeError(f"{kernel.name} needs a grid: call kernel[grid](...) or kernel.run(..., grid=grid)")
    return call


def hook_values(call: Call, config: Config) -> dict[str, Any]:
    """The dict that Triton gives hooks and heuristics."""
    supplied = config.all_kwargs()
    if clashes := sorted(call.given.keys() & supplied.keys()):
        raise ValueError(
            f"Conflicting meta-parameters: the call gives {', '.join(clashes)}, which the configs set"
        )
    return {"grid": call.grid, "warmup": call.warmup, **call.given, **supplied}


def split(kernel: Kernel, merged: Mapping[str, Any], defaults: Mapping[str, Any]) -> Resolved:
    """Sort everything that a launch is given into parameters and compile options."""
    try:
        values = {name: merged[name] if name in merged else defaults[name] for name in kernel.parameters}
    except KeyError:
        missing = [name for name in kernel.parameters if name not in merged and name not in defaults]
        raise TypeError(f"{kernel.name} is missing the argument(s) {', '.join(missing)}") from None
    options = {
        name: value
        for name, value in merged.items()
        if name in CONFIG_OPTIONS or (name not in values and name not in ("grid", "warmup", "stream"))
    }
    return Resolved(values, options)


def resolve(kernel: Kernel, call: Call, config: Config, defaults: Mapping[str, Any]) -> Resolved:
    """Runs the heuristics below the tuner, but not the config's hook."""
    merged = hook_values(call, config)
    for layer in kernel.heuristics:
        for name, heuristic in layer.items():
            merged[name] = heuristic(merged.copy())
    return split(kernel, merged, defaults)


def run_pre_run_hooks(kernel: Kernel, call: Call, resolved: Resolved) -> None:
    """Those that `add_pre_run_hook` gave the jitted function."""
    for hook in kernel.jit.pre_run_hooks:
        values = list(resolved.values.items())
        named = {**dict(values[call.positional :]), **resolved.options}
        hook(*(value for _, value in values[: call.positional]), **named)


def launch_grid(grid: Any, values: dict[str, Any]) -> Grid:
    """Three sizes. Too many programs are the config's failure if `grid` is callable, else the caller's."""
    given = grid(values) if callable(grid) else grid
    try:
        sizes = [operator.index(given[axis]) for axis in range(len(given))]
    except (TypeError, KeyError):
        raise TypeError(
            f"grid must be a tuple of 1 to 3 integers, or a function that gives one, not {given!r}"
        ) from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"grid must have 1 to 3 sizes, none negative, not {given!r}")
    for axis, (size, limit) in enumerate(zip(sizes, GRID_LIMITS, strict=False)):
        if size > limit:
            reason = f"grid axis {axis} has {size} programs, and the device's limit is {limit}"
            raise ConfigFailure(FailureKind.GRID, reason) if callable(grid) else ValueError(reason)
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _pointer_types(label: str, value: Any) -> Iterator[str]:
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _pointer_types(f"{label}[{position}]", item)
    elif is_descriptor(value):
        yield f"{label}: {pointer_type(value.base.dtype)}"
    elif hasattr(value, "data_ptr") and hasattr(value, "dtype") and not isinstance(value, numbers.Number):
        yield f"{label}: {pointer_type(value.dtype)}"


def dtypes(kernel: Kernel, given: Mapping[str, Any]) -> str:
    """The call's tensor types, as in `x: *fp32, out: *fp16`."""
    return ", ".join([text for name in kernel.parameters for text in _pointer_types(name, given.get(name))])
