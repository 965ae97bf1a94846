"""Python imports this at start-up in each process under `cachetune run`, which puts its folder on PYTHONPATH.

It steps aside for the installation's own `sitecustomize`, and waits for the program to import Triton.
"""

from __future__ import annotations

import copy
import importlib.util
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_WATCHED = ("triton", "torch", "cachetune")


def _attach() -> None:
    if "cachetune" not in sys.modules and importlib.util.find_spec("cachetune") is None:
        home = os.path.normpath(os.path.join(_FOLDER, "../../.."))
        spec = importlib.util.spec_from_file_location("cachetune", os.path.join(home, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["cachetune"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    from cachetune.tools.cli.attach import attach

    attach()


class _Watcher:
    """Attaches once Triton is imported and this thread is in the middle of no module that cachetune needs."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._once = threading.Lock()
        self._has_triton = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._once.locked() or not (name in _WATCHED or name.startswith("cachetune.")):
            return None
        if getattr(self._thread, "finding", False):
            return None
        self._thread.finding = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._thread.finding = False
        if spec is not None and hasattr(loader := spec.loader, "exec_module"):
            watched: Any = copy.copy(loader)
            watched.exec_module = lambda module: self._execute(loader, module)
            spec.loader = watched
        return spec

    def _execute(self, loader: Any, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = loader
        depth = getattr(self._thread, "depth", 0)
        self._thread.depth = depth + 1
        try:
            loader.exec_module(module)
        finally:
            self._thread.depth = depth
        self._has_triton |= module.__name__ == "triton"
        if depth == 0 and self._has_triton and self._once.acquire(blocking=False):
            _attach()


def _run_the_other() -> None:
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    sys.meta_path.insert(0, _Watcher())
    _run_the_other()
