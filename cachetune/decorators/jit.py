"""`jit`: Triton's decorator on cachetune's launcher and store."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import hooks
from cachetune._triton.autotuner import JITFunction
from cachetune._triton.jitted import triton_jit
from cachetune.core import settings
from cachetune.runtime.plain import Plain

_ATTACHED = "_cachetune"


@hide_from_dynamo
def plain_of(function: Any) -> Plain:
    """What launches a jitted function that is called without a tuner."""
    plain: Plain | None = function.__dict__.get(_ATTACHED)
    if plain is None or plain.kernel.jit is not function:
        plain = function.__dict__[_ATTACHED] = Plain(function)
    return plain


@hide_from_dynamo
def taken_over(function: Any) -> Plain | None:
    """For `install()`: `None` if the function is left to Triton."""
    return plain_of(function) if settings.current().jit else None


class CachingJITFunction(JITFunction):
    """What `cachetune.jit` returns."""

    @hide_from_dynamo
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return plain_of(self).launcher.dispatcher(*args, **kwargs)


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    version: Any = None,
    repr: Callable[[Any], str] | None = None,
    launch_metadata: Callable[..., Any] | None = None,
    do_not_specialize: Iterable[int | str] | None = None,
    do_not_specialize_on_alignment: Iterable[int | str] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
) -> Any:
    """`triton.jit`, with binaries kept in cachetune's store and launched by its dispatcher."""
    given = {
        "version": version,
        "repr": repr,
        "launch_metadata": launch_metadata,
        "do_not_specialize": do_not_specialize,
        "do_not_specialize_on_alignment": do_not_specialize_on_alignment,
        "debug": debug,
        "noinline": noinline,
    }
    if fn is None:
        return functools.partial(jit, **given)
    if not callable(fn):
        raise TypeError(f"jit decorates a function, not {fn!r}")
    make = triton_jit if hooks.interprets() else CachingJITFunction
    return make(fn, **given)
