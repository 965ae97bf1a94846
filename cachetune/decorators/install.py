"""The process-wide switch that routes every Triton kernel through cachetune."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner
from cachetune._triton.autotuner import (
    Autotuner,
    Heuristics,
    JITFunction,
    KernelInterface,
    is_tritons_own,
    run_heuristics,
)
from cachetune.core import log, settings
from cachetune.core.patching import InnerPatch, Method, Patch
from cachetune.decorators import fla
from cachetune.decorators.autotune import tuner_of
from cachetune.decorators.inductor import backend
from cachetune.decorators.jit import take_over_caches, taken_over
from cachetune.decorators.warmups import warm_up
from cachetune.runtime import head_start
from cachetune.runtime.dispatch.methods import ATTACHED, Entry, subscript

_lock = threading.Lock()
_done: set[Callable[[], None]] = set()
_asked = threading.Event()
_undo = contextlib.ExitStack()


def _run(patch: Patch | InnerPatch) -> Method:
    @hide_from_dynamo
    def run(owner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        if patch.active and ATTACHED not in owner.__dict__:  # its library may have come after install()
            with _lock:
                _pass_by_fla()
        tuner = tuner_of(owner) if patch.active else None
        if tuner is None:
            return patch.previous(owner, *args, **kwargs)
        return tuner.launcher.dispatcher(*args, **kwargs)

    return run


def _run_plain(patch: Patch | InnerPatch) -> Method:
    @hide_from_dynamo
    def run(function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        plain = taken_over(function) if patch.active else None
        if plain is None:
            return patch.previous(function, *args, **kwargs)
        return plain.launcher.dispatcher(*args, **kwargs)

    return run


def _warmup(patch: Patch | InnerPatch) -> Method:
    @hide_from_dynamo
    def warmup(owner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        tuner = tuner_of(owner) if patch.active else None
        return patch.previous(owner, *args, **kwargs) if tuner is None else warm_up(tuner, args, kwargs)

    return warmup


def _heuristics(patch: Patch) -> Method:
    """Binds the arguments once for all of a layer's heuristics. Triton does so for each."""

    @hide_from_dynamo
    def run(layer: Heuristics, /, *args: Any, **kwargs: Any) -> Any:
        if not patch.active:
            return patch.previous(layer, *args, **kwargs)
        named = zip(layer.arg_names, args)  # noqa: B905 (torch 2.9's Dynamo takes any `strict` for true)
        run_heuristics(layer.values, dict(named, **kwargs), kwargs)
        return layer.fn.run(*args, **kwargs)

    return run


def _pass_by_fla() -> None:
    patch = fla.pass_by_idle_run() if _done else None
    if patch is not None:
        _undo.callback(patch.close)


def _take_over(owner: type, name: str, make: Callable[[Patch | InnerPatch], Method], entry: Entry) -> None:
    """Take the place of Triton's own method. Whatever a library has put around it or instead of it stays."""
    found = getattr(owner, name)
    if is_tritons_own(found) or autotuner.is_only_locked(found):
        _keep(Patch(owner, name, make), entry)
        return
    own = autotuner.displaced_method(owner, name)
    if own is not None:
        _keep(InnerPatch(own, make), entry)
    elif name == "run":
        by = getattr(found, "__module__", None) or repr(found)
        message = f"{by} has replaced Triton's {owner.__name__}.run, so install() leaves those kernels to it"
        log.once(("replaced run", owner), message)


def _keep(patch: Patch | InnerPatch, entry: Entry) -> None:
    """A library's wrapper may go on calling the patch when it is closed."""
    _undo.callback(patch.close)
    _undo.callback(Entry.NONE.serves, entry.serves(patch.function))


def _take_tuners() -> None:
    _take_over(Autotuner, "run", _run, Entry.DISPATCHER)
    _take_over(Autotuner, "warmup", _warmup, Entry.NONE)
    _pass_by_fla()
    backend.follow_setting(_undo)
    if is_tritons_own(Heuristics.run):
        _keep(Patch(Heuristics, "run", _heuristics), Entry.HEURISTICS)
    if is_tritons_own(KernelInterface.__getitem__):
        _keep(Patch(KernelInterface, "__getitem__", lambda patch: subscript()), Entry.SUBSCRIPT)


def _take_plain_kernels() -> None:
    take_over_caches(_undo)
    _take_over(JITFunction, "run", _run_plain, Entry.DISPATCHER)


def _install() -> None:
    now = settings.current()
    head_start.begin(now)
    steps = [_take_tuners, _take_plain_kernels] if now.jit else [_take_tuners]
    with _lock:
        for step in steps:
            if step not in _done:
                _done.add(step)
                step()


def install() -> None:
    """Route every Triton kernel through cachetune, whether it was defined before or is later."""
    _install()
    _asked.set()


@contextlib.contextmanager
def for_a_while() -> Iterator[None]:
    """It stays installed if the program has called `install`, before or meanwhile."""
    try:
        _install()
        yield
    finally:
        if not _asked.is_set():
            uninstall()


def is_installed() -> bool:
    return bool(_done)


def uninstall() -> None:
    """Give the kernels back to Triton. Wrappers that libraries have added stay in place."""
    with _lock:
        _asked.clear()
        _done.clear()
        _undo.close()
