"""Runs Triton's front end in this process, where the kernel's Python objects live."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import triton.language.target_info as target_info
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError

from cachetune._triton import access, former, hooks, stages
from cachetune._triton.fingerprint import UNRESOLVED
from cachetune._triton.kernel import Kernel, KeyedState, Variant, compiler_backend
from cachetune.core import Key, costs, digest_of
from cachetune.core.errors import CachetuneError, root_cause
from cachetune.core.keys import NAMELESS, Former
from cachetune.core.patching import Method, wrapped
from cachetune.core.records import Access, ConfigFailure, FailureKind

_REMEMBERED = 128
_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_LOCATION = re.compile(
    rf"(?P<text>{_QUOTED})|^#loc.*\n?| ?\bloc\((?:{_QUOTED}|[^()\"]|\((?:{_QUOTED}|[^()\"])*\))*\)",
    re.MULTILINE,
)
_SYMBOL = re.compile(rf"@(?:{_QUOTED}|[\w.$]+)")
_CALLEE = re.compile(rf"tt\.func private ({_SYMBOL.pattern})")
_FUNCTION = re.compile(rf"tt\.func \w+ ({_SYMBOL.pattern})")


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    text: str
    access: Access

    @functools.cached_property
    def size(self) -> int:
        return costs.code_size(self.text)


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


def _without_environment(text: str) -> str:
    """Triton's messages show values, such as `os.environ` or a copy of it. Reasons are logged and stored."""
    text = re.sub(r"environ\(\{.*", "environ(...)", text)
    for name, value in [*os.environ.items(), *os.environb.items()]:
        for shown in (f"{name!r}: {value!r}", repr((name, value))):
            for _ in range(3):  # a message may quote another, which escapes its quotes and backslashes
                text = text.replace(shown, "...")
                shown = repr(shown + '"')[1:-2]
    return re.sub(r"(\.\.\., )+\.\.\.", "...", text)


def reason_for(error: BaseException) -> str:
    """A compile error in a few lines: where it is, and its root cause."""
    root = root_cause(error)
    text, root_text = _without_environment(str(error)), _without_environment(str(root)).strip()
    lines = [line for line in text.splitlines() if line.strip()]
    shown = "\n".join(lines if len(lines) <= 8 else [lines[0], *lines[-5:]])
    cause = "" if root_text in text else f"\n{type(root).__name__}: {root_text[-500:]}"
    return f"{type(error).__name__}: {shown}{cause}"[:2000]


def line_of(kernel: Kernel, error: BaseException | None) -> int:
    """In the kernel's file: the line of the front end's error, or else that of its `def`."""
    jit = kernel.jit
    decorators = next(number for number, line in enumerate(jit.raw_src) if line.lstrip().startswith("def "))
    is_within = isinstance(error, CompilationError) and error.src == jit.src
    within = getattr(getattr(error, "node", None), "lineno", 1) if is_within else 1
    return kernel.function.__code__.co_firstlineno + decorators + within - 1


@contextlib.contextmanager
def _releasing_globals() -> Iterator[None]:
    """Triton's code generators are cyclic garbage, and each holds a copy of its function's globals."""
    made, thread = [], threading.get_ident()

    def note(initialize: Method, generator: CodeGenerator, /, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            made.append(generator)
        initialize(generator, *args, **kwargs)

    try:
        with wrapped(CodeGenerator, "__init__", note):
            yield
    finally:
        while made:
            made.pop().gscope = {}


def _lower(variant: Variant) -> tuple[dict[str, Any], FrontEnd]:
    backend = compiler_backend(variant.target)
    context = stages.new_context(backend)
    options = _WatchedOptions(variant.options)
    try:
        with aimed_at(backend.target), _releasing_globals():
            builders = backend.get_codegen_implementation(options)
            source, modules = variant.source(), backend.get_module_map()
            module = source.make_ir(backend.target, options, builders, modules, context)
    except Exception as error:
        raise ConfigFailure(FailureKind.FRONT_END, reason_for(error)) from error
    found = access.analyse(module, variant.signature)
    return options.read, FrontEnd(str(module), found)


def _lower_once(variant: Variant, parts: Mapping[str, str]) -> FrontEnd:
    inputs = digest_of({**parts, "options": None, "instrumented": hooks.instrumented()})
    for read, result in _results.get(inputs, ()):
        if all(getattr(variant.options, name) == value for name, value in read.items()):
            return result
    read, result = _lower(variant)
    _refuse_if_edited(variant, parts)
    _results.setdefault(inputs, []).append((read, result))
    if len(_results) > _REMEMBERED:
        _results.popitem(last=False)
    return result


def _refuse_if_edited(variant: Variant, parts: Mapping[str, str]) -> None:
    if variant.key_parts != parts:
        name = variant.kernel.name
        raise CachetuneError(f"a value that {name} reads was edited while it was being compiled; call again")


def lower(variant: Variant) -> FrontEnd:
    """The front end's result, shared by variants that differ only in options that it does not read.

    Raises `CachetuneError` rather than give a result that the variant's latest key does not stand for.
    """
    with hooks.language_lock():
        keyed = variant.last_state or variant.state
        if not keyed.resolved:
            return _lower(variant)[1]
        _refuse_if_edited(variant, keyed.parts)
        return _lower_once(variant, keyed.parts)


def ir_digest(text: str, *, nameless: bool = False) -> str:
    """Locations stay out, and so do the names of callees, which hold module names and addresses."""
    text = _LOCATION.sub(lambda found: found["text"] or "", text)
    functions = (_FUNCTION if nameless else _CALLEE).findall(text)
    numbers = {name: f"@{number}" for number, name in enumerate(functions)}
    return digest_of(_SYMBOL.sub(lambda found: numbers.get(found[0], found[0]), text).strip())


def _former_key(variant: Variant, state: KeyedState, text: str | None) -> Former | None:
    if not state.holds():
        return None
    taken = state.fingerprint.former
    constants = ", ".join(f"{name}={former.describe(each)}" for name, each in variant.named_constants.items())
    parts = {**state.parts, "source": taken.digest, "constants": constants}
    parts.pop(NAMELESS, None)
    renamed = parts.pop("repr", None) is not None
    if not taken.complete or UNRESOLVED in constants:
        try:
            return Former(Key({**parts, "ir": former.ir_digest(text or lower(variant).text)}))
        except ConfigFailure:
            return None
    blind = state.fingerprint.formerly_blind or state.constants.formerly_blind
    if blind or not state.resolved:
        return None

    unwatched = state.fingerprint.formerly_unwatched
    doubtful = state.fingerprint.formerly_doubtful or state.constants.formerly_doubtful

    def has_same_ir(stored: Mapping[str, str]) -> bool:
        if "source" not in stored:
            return not unwatched
        try:
            return ir_digest(stored["source"]) == ir_digest(lower(variant).text)
        except ConfigFailure:
            return False

    return Former(Key(parts), accepts=has_same_ir if unwatched or doubtful or renamed else None)


def binary_key(variant: Variant) -> tuple[Key, FrontEnd | None]:
    """The variant's key, and the front end's result if the key needed it."""
    state = variant.state
    if state.resolved:
        return Key(state.parts, functools.partial(_former_key, variant, state, None)), None
    result = lower(variant)
    parts = {**state.parts, "ir": ir_digest(result.text, nameless=NAMELESS in state.parts)}
    return Key(parts, functools.partial(_former_key, variant, state, result.text)), result
