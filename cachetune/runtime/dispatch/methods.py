"""Takes Python's frames out of the way from `kernel[grid](...)` to the kernel's dispatcher.

Dynamo traces these methods and libraries wrap them, so they stay Python functions, and are correct as such.
"""

import enum
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from cachetune._torch import FunctionT
from cachetune.runtime.dispatch import native

ATTACHED = "_cachetune"
"""The attribute in which a kernel keeps what launches it. Mirrored in dispatch.h."""

_attached_runs: set[Callable[..., Any]] = set()


class Entry(enum.IntEnum):
    """What happens in place of a method's code. Mirrored in methods.c."""

    NONE = 0
    DISPATCHER = 1
    """`run`: call `self._cachetune.launcher.dispatcher`, if there is one and `self` is its owner."""
    HEURISTICS = 2
    """`run` of a `triton.heuristics`."""
    SUBSCRIPT = 3
    """`__getitem__`."""

    def serves(self, method: FunctionT) -> FunctionT:
        """From now on, calls of this function take the short way."""
        if self is Entry.DISPATCHER:
            _attached_runs.add(method)
        else:
            _attached_runs.discard(method)
        if native.obstacle() is None:
            native.extension.speed_up(method, self)
        return method


def _call_bound(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What Dynamo traces for a `kernel[grid]` that was made outside the compiled function."""
    if self.has_dispatcher:
        return self.target.bind(self.grid)(*args, **kwargs)
    return self.target.run(*args, grid=self.grid, warmup=False, **kwargs)


if native.extension is not None:
    native.extension.show_call(_call_bound)


def subscript() -> Callable[..., Any]:
    """A new `__getitem__` that does what Triton's does."""

    # With a fixed number of arguments, Python 3.11 would run its code even where the extension serves it.
    def __getitem__(kernel: Any, grid: Any, /, *none: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return kernel.run(*args, grid=grid, warmup=False, **kwargs)
            run, attached = kernel.run, getattr(kernel, ATTACHED, None)
            if attached is not None and getattr(run, "__func__", None) in _attached_runs:
                dispatcher = attached.launcher.dispatcher
                if getattr(dispatcher, "owner", None) is kernel is run.__self__:
                    return dispatcher.dispatch(args, kwargs, grid)
            return run(*args, grid=grid, warmup=False, **kwargs)

        return launch

    return Entry.SUBSCRIPT.serves(__getitem__)
