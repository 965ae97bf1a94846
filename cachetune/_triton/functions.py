"""Describes a function by its outline and by the value of each name that it reads."""

import builtins
import collections
import enum
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction

from cachetune._triton import hooks, origins, sources
from cachetune._triton.describer import PLAIN, Describer
from cachetune._triton.members import is_plain_attribute
from cachetune._triton.origins import Origin, origin
from cachetune.core import digest_of, outlines
from cachetune.core.outlines import Outline

_MISSING = object()
_LIBRARY = "<library"
"""Starts the text of a name that leads to nothing of the user's."""
_WHOLE = (*PLAIN, tl.constexpr, tl.tuple, tl.dtype, tuple, list, dict, set, enum.Enum)
"""These are described whole, whichever attribute is read."""
_STATE = (*PLAIN, list, dict, set, collections.deque)
_USUAL_ALIASES = ("triton", "tl", "gl")
_TRITONS_CONSTANTS = ("CONSTEXPR_0", "TRITON_MAX_TENSOR_NUMEL", "__version__")
_MOST_HELPERS = 64
"""Beyond this many functions that are not jitted, what they read is no longer followed."""


def _is_reflective(attribute: str) -> bool:
    """Through such as `__class__` and `__globals__`, code can reach anything."""
    return attribute.startswith("__") and attribute not in ("__name__", "__version__")


class FunctionDescriber(Describer):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[int, str] = {}
        self._helpers = 0
        self._patches: dict[int, dict[str, str]] = {}

    def function(self, value: Any) -> str:
        if origin(value) is not Origin.USER:
            patches = self._patches_in(value)
            return self.named(value) + (f"@{digest_of(patches)[:32]}" if patches else "")
        if origins.is_jitted(value):
            added = self.additions(value) + self.additions(value.fn)
            return f"{value.fn.__name__}@{digest_of(self.jitted_parts(value))[:32]}{added}"
        return self.unresolved(f"{value.__qualname__}@{digest_of(self._helper_parts(value))[:32]}")

    def jitted_parts(self, jitted: Any) -> dict[str, str]:
        """A jitted or constexpr function's digest and, by dotted name, each outside value that it reads."""
        if origins.is_interpreted(jitted):
            jitted = JITFunction(jitted.fn, **jitted.kwargs)
        function = jitted.fn if isinstance(jitted, JITFunction) else inspect.unwrap(jitted.fn)
        self.watch(jitted, "_src")
        self.sources[id(jitted.fn)] = jitted.src
        with hooks.language_lock():
            outline = outlines.outline_of(jitted.src)
        defaults = self._defaults(function, is_run=not isinstance(jitted, JITFunction))
        parts = {"<source>": outline.digest, **defaults, **self._body(function, outline)}
        if isinstance(jitted, JITFunction):
            self.watch(jitted, "noinline", rarely=True)
            parts["<noinline>"] = repr(bool(jitted.noinline))
            parts |= self._compiled_reads(function, outline)
        elif function is not jitted.fn:  # the source is not that of the function that runs
            self.unseen = True
            parts["<wrapper>"] = self.text(jitted.fn)
        self.unseen |= any(name in parts for name in outline.early if name in outline.reads)
        for name in outline.attributes:
            parts |= self._tensor_member(name)
        return parts

    def _helper_parts(self, function: types.FunctionType) -> dict[str, str]:
        wrapped = vars(function).get("__wrapped__")
        if origins.of_module(origins.module_of(function)) is not Origin.USER:
            return {"<wrapped>": self.text(wrapped)}
        self._helpers += 1
        with hooks.language_lock():
            outline = sources.outline_of_code(function.__code__)
        parts = {"<source>": outline.digest}
        if self._helpers <= _MOST_HELPERS:
            parts |= self._helper_reads(function, outline)
        return parts

    def _helper_reads(self, function: types.FunctionType, outline: Outline) -> dict[str, str]:
        read = self._defaults(function) | self._body(function, outline)
        self.unseen |= any(not text.startswith(_LIBRARY) for text in read.values())
        return read

    def _defaults(self, function: Any, *, is_run: bool = True) -> dict[str, str]:
        """Only a function that Python runs takes notice of new defaults."""
        self.watch(function, "__code__", rarely=True)
        for name in ("__defaults__", "__kwdefaults__"):
            self.watch(function, name, rarely=not (is_run and getattr(function, name, None)))
        if is_run and getattr(function, "__kwdefaults__", None):
            self._watch_contents(function.__kwdefaults__)
        given = [*enumerate(getattr(function, "__defaults__", None) or ())]
        given += (getattr(function, "__kwdefaults__", None) or {}).items()
        return {f"<default {name}>": self.text(value) for name, value in given}

    def _body(self, function: Any, outline: Outline) -> dict[str, str]:
        parts = {}
        places = [name.partition("[")[0] for name in outline.changed]
        changed = [f"{name}." for name in places if self._is_state(function, name.split("."))]
        for name in outline.reads:
            chain = name.split(".")
            imports = outline.imports_of(chain[0])
            texts = [self._imported(function, each, chain) for each in imports]
            if f"{name}.".startswith(tuple(changed)):
                # Each compile would give it another text. It is still watched, and the IR tells the rest.
                self._watch_only(functools.partial(self._read, function, chain))
                texts.append(self.unresolved("state"))
            else:
                texts.append(self._read(function, chain, expected=not imports) or "")
            if any(texts):
                parts[name] = " ".join(filter(None, texts))
        return parts

    def _is_state(self, function: Any, chain: Sequence[str]) -> bool:
        """`log.update(x)` changes a dict, but in a module or a class it is just a function."""
        value = self._look_up(function, chain[0])[2]
        for name in chain[1:]:
            value = inspect.getattr_static(value, name, None)
        return isinstance(value, _STATE)

    def _compiled_reads(self, function: Any, outline: Outline) -> dict[str, str]:
        """What Triton's front end looks up, and Python would not."""
        texts = {name: self._read(function, name.split("."), expected=False) for name in outline.defaults}
        for name in outline.annotations:
            texts[name] = text = self._read(function, name.split("."), expected=False)
            self.unseen |= text is not None and not text.startswith(_LIBRARY) and name not in outline.reads
        for name in outline.early:
            owner, slot, value = self._look_up(function, name.partition(".")[0])
            if value is _MISSING:
                self.watch(owner, slot, rarely=True)
            else:
                self.unseen |= not isinstance(value, (tl.constexpr, JITCallable))
                texts[name] = self._read(function, name.split("."))
        return {name: text for name, text in texts.items() if text is not None}

    def _tensor_member(self, name: str) -> dict[str, str]:
        """An attribute that may be a method which the user has given to `tl.tensor`."""
        member = vars(tl.tensor).get(name)
        if not callable(member):
            self.complete &= not _is_reflective(name)
            return {}
        self.watch(tl.tensor, name, rarely=True)
        if origin(member) is not Origin.USER:
            return {f"<{name} {part}>": text for part, text in self._patches_in(member).items()}
        self.unseen = True
        self.watch(tl.tensor, name)
        return {f"<tensor.{name}>": self.text(member)}

    def _patches_in(self, value: Any) -> dict[str, str]:
        """The user's functions that one of Triton's own jitted functions has been patched to call."""
        if not isinstance(value, JITFunction):
            return {}
        if id(value) not in self._patches:
            found = self._patches[id(value)] = {}
            with hooks.language_lock():
                outline = outlines.outline_of(value.src)
            for name in outline.reads:
                reached: Any = value.fn.__globals__
                for attribute in name.split("."):
                    namespace = vars(reached) if isinstance(reached, types.ModuleType) else reached
                    if type(namespace) is dict:
                        self.watch(namespace, attribute, rarely=True)
                        reached = namespace.get(attribute)
                if origins.is_code(reached) and origin(reached) is Origin.USER:
                    self.unseen = True
                    found[name] = self.text(reached)
                else:
                    found |= self._patches_in(reached)
        return self._patches[id(value)]

    def _look_up(self, function: Any, name: str) -> tuple[Any, str, Any]:
        """What holds a global or a closure's variable, under which name, and its value."""
        free = function.__code__.co_freevars
        if name not in free:
            return function.__globals__, name, function.__globals__.get(name, _MISSING)
        cell = function.__closure__[free.index(name)]
        try:
            return cell, "cell_contents", cell.cell_contents
        except ValueError:
            self.complete = False  # an empty cell cannot be watched
            return {}, name, _MISSING

    def _read(self, function: Any, chain: Sequence[str], *, expected: bool = True) -> str | None:
        """A name that is `expected` and missing is likely to be defined later."""
        owner, slot, value = self._look_up(function, chain[0])
        if value is _MISSING:
            builtin = vars(builtins).get(chain[0], _MISSING)
            self.watch(owner, slot, rarely=builtin is not _MISSING or not expected)
            if builtin is not _MISSING and not (origins.is_code(builtin) and origin(builtin) is Origin.PURE):
                self.complete = False
            return None
        self.watch(owner, slot, rarely=chain[0] in _USUAL_ALIASES and origins.is_tritons(value, chain[0]))
        return self._follow(value, chain[1:])

    def _imported(self, function: Any, statement: Sequence[str], chain: Sequence[str]) -> str:
        local, module, taken = statement
        if module.startswith("."):
            package = function.__globals__.get("__package__") or ""
            if len(module) - len(module.lstrip(".")) > len(package.split(".")) or not package:
                return self.unresolved(module)
            module = importlib.util.resolve_name(module, package)
        bound = local if not taken and local == module.partition(".")[0] else module
        attributes = [taken, *chain[1:]] if taken else chain[1:]
        source = origins.of_module(module)
        if source is Origin.LIBRARY:
            self.complete = False
            return f"{_LIBRARY} {module}>"
        if source is Origin.USER:
            return self._users_import(f"{module}.{taken}" if taken else module, bound, attributes)
        try:
            __import__(module, fromlist=[taken] if taken else [])
        except Exception:  # the function may never reach this import, or may catch its error
            return self.unresolved(module)
        return self._follow(sys.modules[bound], attributes)

    def _users_import(self, name: str, bound: str, attributes: Sequence[str]) -> str:
        """Only the front end may run the module, so the text goes by its file, and guards come later."""
        self.unseen = True
        self.watch(sys.modules, bound)
        if bound in sys.modules:
            self._watch_only(functools.partial(self._follow, sys.modules[bound], attributes))
        with hooks.language_lock():
            return self.unresolved(f"import@{sources.digest_of_module(name)}")

    def _watch_only(self, describe: Callable[[], object]) -> None:
        """Keeps the guards of a description, and lets it change no later text."""
        seen, helpers = dict(self._seen), self._helpers
        describe()
        self._seen, self._helpers = seen, helpers

    def _follow(self, value: Any, attributes: Sequence[str]) -> str:
        try:
            return self._walk(value, attributes)
        except Exception:  # as in `text`
            return self.unresolved(type(value).__name__)

    def _walk(self, value: Any, attributes: Sequence[str]) -> str:
        for position, name in enumerate(attributes):
            if _is_reflective(name):
                break
            if isinstance(value, types.ModuleType):
                source = origins.of_module(value.__name__)
                if source is Origin.LIBRARY and not origins.leads_to_language(value, attributes[position:]):
                    self.complete = False
                    return f"{_LIBRARY} {value.__name__}>"
                owner, value = value, self._in_module(value, name)
                if source in (Origin.TRITON, Origin.PURE) and self._is_stock(value, name, source):
                    self.watch(vars(owner), name, rarely=True)
                    if not isinstance(value, types.ModuleType):
                        return self._stock(owner, value, attributes[position:])
                else:
                    self.unseen |= source is Origin.TRITON and name not in _TRITONS_CONSTANTS
                    self.watch(owner, name)
                if value is _MISSING:
                    return "<missing>"
            elif isinstance(value, _WHOLE) or not is_plain_attribute(value, name):
                break
            else:
                self.doubtful = True
                self.watch(value, name)
                if not isinstance(value, type) and name not in getattr(value, "__dict__", ()):
                    self.watch(type(value), name)
                value = getattr(value, name)
        if origins.is_code(value) and origin(value) in (Origin.LIBRARY, Origin.PURE):
            return f"{_LIBRARY} {self.text(value)}>"
        return self.text(value)

    def _in_module(self, module: types.ModuleType, name: str) -> Any:
        if name in vars(module):
            return vars(module)[name]
        value = getattr(module, name, _MISSING)
        self.complete &= value is _MISSING  # the module's `__getattr__` made it
        return value

    def _is_stock(self, value: Any, name: str, source: Origin) -> bool:
        """Whether an attribute of Triton's or of a pure module is that module's own."""
        if source is Origin.PURE:
            return type(value) in PLAIN or (origins.is_code(value) and origin(value) is not Origin.USER)
        if isinstance(value, tl.dtype):
            return vars(tl.core).get(name) is value or name.startswith("pi32")
        return value is _MISSING or origins.is_tritons(value, name)

    def _stock(self, module: types.ModuleType, value: Any, attributes: Sequence[str]) -> str:
        patches = self._patches_in(value)
        if isinstance(value, type) and attributes[1:]:
            member = vars(value).get(attributes[1])
            if origins.is_code(member) and origin(member) is Origin.USER:
                self.unseen = True
                patches = {attributes[1]: self.text(member)}
        # The module that holds it says nothing about where it was written, as `tl.exp = libdevice.exp` shows.
        home = getattr(value, "__module__", "") if isinstance(value, types.FunctionType) else ""
        is_usual = "extra" not in home or "extra" in module.__name__
        self.unseen |= not is_usual
        shown = repr(value) if type(value) in PLAIN else "" if is_usual else home
        return f"{_LIBRARY} {module.__name__}.{attributes[0]}{shown}{patches or ''}>"
