"""`load_source`: imports generated text as a module that any process can make again."""

import importlib.util
import io
import linecache
import sys
import threading
import types
from collections.abc import Mapping
from typing import Any

from cachetune.core import digest_of, names, process
from cachetune.store import open_store, source_files

_TEXT = "__cachetune_text__"
_lock = process.Part(threading.RLock)


def text_of(namespace: Mapping[str, Any]) -> str | None:
    """What `load_source` made the module with these globals from, if it did."""
    return namespace.get(_TEXT)


def _run(name: str, text: str) -> types.ModuleType:
    path = source_files.put(open_store().local, name, text)
    code = compile(text, path, "exec", dont_inherit=True)
    # Triton reads a kernel's source from here, whatever has become of the file.
    linecache.cache[path] = (len(text), None, io.StringIO(text).readlines(), path)
    spec = importlib.util.spec_from_loader(name, None, origin=path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update({"__file__": path, _TEXT: text})
    try:
        exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_source(text: str) -> types.ModuleType:
    """Import Python source as a module whose name follows from the text. The same text gives the same module.

    Its kernels can be recorded and precompiled. Raises `SyntaxError`, or whatever the text raises.
    """
    if not isinstance(text, str):
        raise TypeError(f"load_source takes Python source as a str, not {type(text).__name__}")
    text = io.StringIO(text.removeprefix("\ufeff"), newline=None).read().removesuffix("\n") + "\n"
    name = names.LOADED + digest_of(text)[:24]
    with _lock():
        return sys.modules.get(name) or _run(name, text)
