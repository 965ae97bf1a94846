"""The process-wide switch that routes every `triton.autotune` kernel through cachetune."""

import threading
from collections.abc import Callable
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner
from cachetune._triton.autotuner import Autotuner, Heuristics, JITFunction, is_tritons_own, run_heuristics
from cachetune._triton.patching import InnerPatch, Method, Patch
from cachetune.core import log
from cachetune.decorators.autotune import tuner_of
from cachetune.decorators.jit import taken_over
from cachetune.decorators.warmups import warm_up

_lock = threading.Lock()
_patches: list[Patch | InnerPatch] = []


def _run(patch: Patch | InnerPatch) -> Method:
    @hide_from_dynamo
    def run(owner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        tuner = tuner_of(owner) if patch.active else None
        if tuner is None:
            return patch.previous(owner, *args, **kwargs)
        return tuner.launcher.dispatcher(*args, **kwargs)

    return run


def _run_plain(patch: Patch) -> Method:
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
    replaceable = is_tritons_own(patch.previous)

    @hide_from_dynamo
    def run(layer: Heuristics, /, *args: Any, **kwargs: Any) -> Any:
        if not (patch.active and replaceable):
            return patch.previous(layer, *args, **kwargs)
        run_heuristics(layer.values, dict(zip(layer.arg_names, args, strict=False), **kwargs), kwargs)
        return layer.fn.run(*args, **kwargs)

    return run


def _take_over(name: str, make: Callable[[Patch | InnerPatch], Method]) -> None:
    """Take the place of Triton's own method. Whatever a library has put around it or instead of it stays."""
    found = getattr(Autotuner, name)
    if is_tritons_own(found) or autotuner.is_only_locked(found):
        _patches.append(Patch(Autotuner, name, make))
        return
    own = autotuner.displaced_method(name)
    if own is not None:
        _patches.append(InnerPatch(own, make))
    elif name == "run":
        by = getattr(found, "__module__", None) or repr(found)
        message = f"{by} has replaced Triton's Autotuner.run, so install() leaves Triton's tuners to it"
        log.once("replaced run", message)


def install() -> None:
    """Route every `triton.autotune` kernel through cachetune, whether it was defined before or is later."""
    with _lock:
        if not _patches:
            _take_over("run", _run)
            _take_over("warmup", _warmup)
            _patches.append(Patch(JITFunction, "run", _run_plain))
            _patches.append(Patch(Heuristics, "run", _heuristics))


def uninstall() -> None:
    """Give the kernels back to Triton. Wrappers that libraries have added stay in place."""
    with _lock:
        while _patches:
            _patches.pop().close()
