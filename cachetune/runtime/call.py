"""One call of a kernel, and what a config makes of it."""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from cachetune._triton.kernel import Kernel, option_names, pointer_type
from cachetune._triton.loaded import Grid as Grid
from cachetune.core import ConfigFailure, FailureKind
from cachetune.core.devices import GRID_LIMITS
from cachetune.runtime.arguments import has_descriptor, is_descriptor
from cachetune.runtime.configs import CONFIG_OPTIONS, Config

Stream: TypeAlias = torch.cuda.Stream | int | None
"""A raw handle will do. `None` is the current stream."""

_PADDING = ((1, 1, 1), (1, 1), (1,), ())
_MOST_X, _MOST_Y, _MOST_Z = GRID_LIMITS


def is_option(name: str) -> bool:
    return name in CONFIG_OPTIONS or name in option_names()


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A call with a config's values, the heuristics' and the defaults filled in."""

    values: dict[str, Any]
    """Every parameter, in order."""
    options: dict[str, Any]
    warmup: bool = False


@dataclasses.dataclass(frozen=True)
class Call:
    given: dict[str, Any]
    """The caller's arguments and launch options by name, in the order of the call."""
    positional: int
    """How many of them came by position."""
    grid: Any
    stream: Stream = None
    warmup: bool = False

    def with_values(self, given: dict[str, Any]) -> "Call":
        return Call(given, self.positional, self.grid, self.stream, self.warmup)

    @property
    def positional_names(self) -> tuple[str, ...]:
        return tuple(self.given)[: self.positional]

    @property
    def has_descriptors(self) -> bool:
        return any(map(has_descriptor, self.given.values()))

    def hook_values(self, config: Config) -> dict[str, Any]:
        """The dict that Triton gives hooks and heuristics."""
        supplied = config.all_kwargs()
        clashes = sorted(self.given.keys() & supplied.keys())
        if clashes:
            raise ValueError(
                f"Conflicting meta-parameters: the call gives {', '.join(clashes)}, which the configs set"
            )
        return {"grid": self.grid, "warmup": self.warmup, **self.given, **supplied}

    def run_hook(self, config: Config) -> None:
        if config.pre_hook is not None:
            config.pre_hook(self.hook_values(config))


def pre_run_hooks(
    kernel: Kernel, positional: int, options: dict[str, Any]
) -> Callable[[dict[str, Any]], None]:
    """A function that runs them on every parameter's value. They get that many by position."""
    hooks, named = kernel.pre_run_hooks, tuple(kernel.parameters)[positional:]

    def run(values: dict[str, Any]) -> None:
        args = [*values.values()][:positional]
        kwargs = options.copy()
        for name in named:
            kwargs[name] = values[name]
        for hook in hooks:
            hook(*args, **kwargs)

    return run


def run_pre_run_hooks(kernel: Kernel, positional: int, resolved: Resolved) -> None:
    if kernel.pre_run_hooks:
        pre_run_hooks(kernel, positional, resolved.options)(resolved.values)


def checked_stream(stream: Any) -> Stream:
    is_handle = type(stream) is int and 0 <= stream < 2**64
    if not (stream is None or is_handle or hasattr(stream, "cuda_stream")):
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
    given = dict(zip(order, args, strict=False))
    launch = {"grid": grid, "stream": None, "warmup": False}
    for name, value in kwargs.items():
        for_the_launch = grid is None if name == "grid" else name not in kernel.parameters
        if name in launch and for_the_launch:
            launch[name] = value
        elif name in given:
            raise TypeError(f"{kernel.name} got two values for argument {name!r}")
        elif name in kernel.parameters or is_option(name):
            given[name] = value
        else:
            raise TypeError(f"{kernel.name} got {name!r}, which is neither an argument nor a compile option")
    call = Call(given, len(args), launch["grid"], checked_stream(launch["stream"]), bool(launch["warmup"]))
    if call.grid is None and not call.warmup:
        raise TypeError(f"{kernel.name} needs a grid: call kernel[grid](...) or kernel.run(..., grid=grid)")
    return call


def split(kernel: Kernel, merged: Mapping[str, Any], defaults: Mapping[str, Any]) -> Resolved:
    """Sort everything that a launch is given into parameters and compile options."""
    try:
        values = {name: merged[name] if name in merged else defaults[name] for name in kernel.parameters}
    except KeyError:
        missing = [name for name in kernel.parameters if name not in merged and name not in defaults]
        raise TypeError(f"{kernel.name} is missing the argument(s) {', '.join(missing)}") from None
    taken = {*values, "grid", "warmup", "stream"}
    options = {name: value for name, value in merged.items() if name in CONFIG_OPTIONS or name not in taken}
    return Resolved(values, options, merged.get("warmup") is True and "warmup" not in values)


def launch_grid(grid: Any, values: dict[str, Any]) -> Grid:
    """Three sizes. Too many programs are the config's failure if `grid` is callable, else the caller's."""
    given = grid(values) if callable(grid) else grid
    if type(given) is tuple and 0 < len(given) <= 3:
        x, y, z = given + _PADDING[len(given)]
        if (
            type(x) is type(y) is type(z) is int
            and 0 <= x <= _MOST_X
            and 0 <= y <= _MOST_Y
            and 0 <= z <= _MOST_Z
        ):
            return x, y, z
    return _unusual_grid(given, callable(grid))


def _unusual_grid(given: Any, computed: bool) -> Grid:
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
            raise ConfigFailure(FailureKind.GRID, reason) if computed else ValueError(reason)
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
