"""Runs Triton's front end in this process, where the kernel's Python objects live."""

import collections
import contextlib
import dataclasses
import re
import threading
import types
from collections.abc import Iterator
from typing import Any

import triton.language.target_info as target_info

from cachetune._triton import access, hooks, stages
from cachetune._triton.kernel import Variant, compiler_backend
from cachetune.core import Key, digest_of
from cachetune.core.errors import root_cause
from cachetune.core.records import Access, ConfigFailure, FailureKind

_REMEMBERED = 64
_LOCATION = re.compile(r'^#loc.*$|\s*loc\((?:#loc\d*|unknown|"[^"]*"(?:[:\d]+|\([^()]*\))?)\)', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    text: str
    access: Access


# By what is known before the front end runs: its results, each with the options that it read.
_results: collections.OrderedDict[str, list[tuple[dict[str, Any], FrontEnd]]] = collections.OrderedDict()


class _WatchedOptions:
    def __init__(self, options: Any) -> None:
        self._options = options
        self.read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        self.read[name] = value = getattr(self._options, name)
        return value


@contextlib.contextmanager
def aimed_at(target: Any) -> Iterator[None]:
    """Make `tl.target_info` answer this thread with `target`, whichever GPU is present."""
    real, thread = target_info.driver, threading.get_ident()
    ours = types.SimpleNamespace(get_current_target=lambda: target)

    class Driver:
        @property
        def active(self) -> Any:
            return ours if threading.get_ident() == thread else real.active

    target_info.driver = Driver()
    try:
        yield
    finally:
        target_info.driver = real


def reason_for(error: BaseException) -> str:
    """A compile error in a few lines: where it is, and its root cause."""
    root = root_cause(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    shown = "\n".join(lines if len(lines) <= 8 else [lines[0], *lines[-5:]])
    cause = "" if str(root).strip() in str(error) else f"\n{type(root).__name__}: {str(root).strip()[-500:]}"
    return f"{type(error).__name__}: {shown}{cause}"[:2000]


def _lower(variant: Variant) -> tuple[dict[str, Any], FrontEnd]:
    backend = compiler_backend(variant.target)
    context = stages.new_context(backend)
    options = _WatchedOptions(variant.options)
    try:
        with aimed_at(backend.target):
            builders = backend.get_codegen_implementation(options)
            source, modules = variant.source(), backend.get_module_map()
            module = source.make_ir(backend.target, options, builders, modules, context)
    except Exception as error:
        raise ConfigFailure(FailureKind.FRONT_END, reason_for(error)) from error
    found = access.analyse(module, variant.signature)
    return options.read, FrontEnd(str(module), found)


def lower(variant: Variant) -> FrontEnd:
    """The front end's result, shared by variants that differ only in options that it does not read."""
    inputs = digest_of({**variant.key_parts, "options": None, "instrumented": hooks.instrumented()})
    with hooks.language_lock():
        if not variant.resolved:
            return _lower(variant)[1]
        for read, result in _results.get(inputs, ()):
            if all(getattr(variant.options, name) == value for name, value in read.items()):
                return result
        read, result = _lower(variant)
        _results.setdefault(inputs, []).append((read, result))
        if len(_results) > _REMEMBERED:
            _results.popitem(last=False)
        return result


def binary_key(variant: Variant) -> tuple[Key, FrontEnd | None]:
    """The variant's key, and the front end's result if the key needed it."""
    if variant.resolved:
        return Key(variant.key_parts), None
    result = lower(variant)
    return Key({**variant.key_parts, "ir": digest_of(_LOCATION.sub("", result.text).split())}), result
