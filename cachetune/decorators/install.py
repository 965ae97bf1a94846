"""The process-wide switch that routes every `triton.autotune` kernel through cachetune."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from cachetune._triton.autotuner import Autotuner, Heuristics
from cachetune.decorators.autotune import tuner_of, warm_up
from cachetune.tuning.tuner import hide_from_dynamo

Method = Callable[..., Any]
_lock = threading.Lock()


class _Patches:
    """Libraries wrap these methods too. A patch that has been wrapped since stays, and passes calls on."""

    def __init__(self) -> None:
        self.active = True
        self._made: list[tuple[type, str, Method, Method]] = []
        self._patch(Autotuner, "run", self._run)
        self._patch(Autotuner, "warmup", self._warmup)
        self._patch(Heuristics, "run", self._heuristics)

    def _patch(self, owner: type, name: str, wrap: Callable[[Method], Method]) -> None:
        previous = getattr(owner, name)
        setattr(owner, name, ours := functools.wraps(previous)(hide_from_dynamo(wrap(previous))))
        self._made.append((owner, name, ours, previous))

    def _run(self, previous: Method) -> Method:
        def run(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            tuner = tuner_of(owner) if self.active else None
            return previous(owner, *args, **kwargs) if tuner is None else tuner.dispatcher(*args, **kwargs)

        return run

    def _warmup(self, previous: Method) -> Method:
        def warmup(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            tuner = tuner_of(owner) if self.active else None
            return previous(owner, *args, **kwargs) if tuner is None else warm_up(tuner, args, kwargs)

        return warmup

    def _heuristics(self, previous: Method) -> Method:
        """Binds the arguments once for all of a layer's heuristics. Triton does so for each."""
        stock = previous.__code__.co_filename == Heuristics.__init__.__code__.co_filename

        def run(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not (self.active and stock):
                return previous(layer, *args, **kwargs)
            known = dict(zip(layer.arg_names, args, strict=False), **kwargs)
            for name, heuristic in layer.values.items():
                known[name] = kwargs[name] = heuristic(known.copy())
            return layer.fn.run(*args, **kwargs)

        return run

    def undo(self) -> None:
        self.active = False
        for owner, name, ours, previous in self._made:
            if getattr(owner, name) is ours:
                setattr(owner, name, previous)


_installed: list[_Patches] = []


def install() -> None:
    """Route every `triton.autotune` kernel through cachetune, whether it was defined before or is later."""
    with _lock:
        if not _installed:
            _installed.append(_Patches())


def uninstall() -> None:
    """Give the kernels back to Triton. Wrappers that libraries have added stay in place."""
    with _lock:
        if _installed:
            _installed.pop().undo()
