"""Has Triton's default timer give a race's result, so that a library's timer which wraps it costs nothing."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.testing

from cachetune.core.patching import InnerPatch, Method, Shared


@dataclasses.dataclass
class Raced:
    """A launch whose times are known. A timer that calls it, or times anything around it, measures afresh."""

    launch: Callable[[], None]
    milliseconds: tuple[float, float, float]
    """At the quantiles 0.2, 0.5 and 0.8."""

    def __call__(self) -> None:
        self.launch()


def _known(raced: Raced, quantiles: Sequence[float] | None, return_mode: str) -> Any:
    """In the form that `do_bench` gives."""
    low, median, high = raced.milliseconds
    if quantiles is None:
        return {"min": low, "max": high, "all": [low, median, high]}.get(return_mode, median)
    times: list[float] = np.interp(quantiles, (0.2, 0.5, 0.8), raced.milliseconds).tolist()
    return times[0] if len(times) == 1 else times


def _answering(patch: InnerPatch) -> Method:
    signature = inspect.signature(patch.previous)

    def do_bench(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(fn, Raced):
            return patch.previous(fn, *args, **kwargs)
        given = signature.bind(fn, *args, **kwargs).arguments
        return _known(fn, given.get("quantiles"), given.get("return_mode", "mean"))

    return do_bench


def _set_up(stack: contextlib.ExitStack) -> None:
    """The function itself is patched, as libraries hold it under names of their own."""
    found = triton.testing.do_bench
    if isinstance(found, types.FunctionType) and found.__code__.co_filename == triton.testing.__file__:
        stack.callback(InnerPatch(found, _answering).close)


from_races = Shared(_set_up)
"""Within it `do_bench` answers at once for a `Raced`."""
