"""`jit`: Triton's decorator on cachetune's launcher and store."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import hooks
from cachetune._triton.autotuner import JITFunction
from cachetune._triton.jitted import triton_jit
from cachetune.core.patching import Method, wrapped
from cachetune.runtime.dispatch.methods import ATTACHED, Entry, subscript
from cachetune.runtime.plain import Plain

_taken: weakref.WeakSet[Plain] = weakref.WeakSet()
"""What launches each function of `triton.jit`. Those of `cachetune.jit` are never given back."""


@hide_from_dynamo
def plain_of(function: Any) -> Plain:
    """What launches a jitted function that is called without a tuner."""
    plain: Plain | None = function.__dict__.get(ATTACHED)
    if plain is None or plain.kernel.jit is not function:
        opted_in = isinstance(function, CachingJITFunction)
        plain = function.__dict__[ATTACHED] = Plain(function, opted_in=opted_in)
        if not opted_in:
            _taken.add(plain)
    return plain


@hide_from_dynamo
def taken_over(function: Any) -> Plain | None:
    """For `install()`: `None` if the function is left to Triton."""
    plain = plain_of(function)
    return plain if plain.serves() else None


def _preload(previous: Method, function: JITFunction, /, specialization_data: str) -> Any:
    plain = taken_over(function)
    return previous(function, specialization_data) if plain is None else plain.preload(specialization_data)


def _give_back() -> None:
    for plain in list(_taken):
        plain.give_back()


def take_over_caches(undo: contextlib.ExitStack) -> None:
    """For `install()`, beside its patch of `run`. Closing `undo` gives Triton its `device_caches` back."""
    undo.callback(_give_back)
    undo.enter_context(wrapped(JITFunction, "preload", _preload))


class CachingJITFunction(JITFunction):
    """What `cachetune.jit` returns."""

    __getitem__ = subscript()

    @Entry.DISPATCHER.serves
    @hide_from_dynamo
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return plain_of(self).launcher.dispatcher(*args, **kwargs)

    def preload(self, specialization_data: str) -> Any:
        plain = plain_of(self)
        return plain.preload(specialization_data) if plain.serves() else super().preload(specialization_data)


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
    """`triton.jit`, with binaries kept in cachetune's store and launched by its dispatcher.

    Under `TRITON_INTERPRET=1` it is `triton.jit`. In cachetune's interpreter, launches and `warmup` return
    `None`. Beside what docs/autotune.md lists, it differs from Triton in these ways:

    - A bad argument raises `TypeError` with another text. An error after the front end has only its first
      lines. A compile that the machine stops, or a binary that the driver refuses, is a `CachetuneError`.
    - `warmup` and `preload` load the binary at once. A kernel that is too big for the GPU raises only when it
      is launched or loaded by hand, and has no PTX and an empty binary.
    - A stored binary's `asm` is read on first use, and has only the binary if the store has lost the stages
      by then. `CompiledKernel.hash` is the digest of the store's key.
    - Pre-run hooks run after the compile. They get the defaults too, and not `debug`.
    - A kernel that you put into `device_caches` is replaced. After that is cleared, binaries come from the
      store and hooks hear of them again.
    """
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
