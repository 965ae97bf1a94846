"""Text for a `verify` function or a strategy: its code, and the values bound to it that this code reads.

It must repeat at each start of one program, or strict mode could never find what was stored. So it leaves
out attributes that no reached function names, and whatever those functions write to. A global that holds
data goes by the statements that assign it. No binary's key may rest on such a text.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from cachetune._triton import hooks, origins, sources
from cachetune._triton.describer import NAMESPACES
from cachetune._triton.functions import FunctionDescriber
from cachetune._triton.members import SPECIAL
from cachetune._triton.origins import Origin, origin
from cachetune.core import outlines
from cachetune.core.guards import Guard, watch_contents
from cachetune.core.outlines import Outline

_CALLED_BY_OTHERS = frozenset({"propose", "forward", "_modules"})
"""Members that are used though the user's code does not name them: a strategy's, and a torch module's."""
_READS_ALL = frozenset({outlines.ANY_ATTRIBUTE, "__dict__", "asdict", "astuple"})


class Callback(NamedTuple):
    text: str
    binds: bool
    """It has bound values, which the first release's text left out."""
    guards: tuple[Guard, ...]
    """On the keywords of partials. Other values are not watched, as they may change with every step."""


def _without_items(value: Any, name: str, changed: Collection[str]) -> Any:
    """A dict without the items that are written under this name."""
    keys = [place.partition("[")[2] for place in changed if place.startswith(f"{name}[")]
    if not keys or not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if key not in keys}


class _CallbackDescriber(FunctionDescriber):
    """Goes by the attributes that an earlier pass found to be named and set, and collects them anew."""

    def __init__(self, named: frozenset[str], written: frozenset[str]) -> None:
        super().__init__()
        self._named, self._written = named, written
        self.named_now, self.written_now = set(named), set(written)
        self.binds = False
        self.keywords: list[Guard] = []

    def _is_read(self, name: str) -> bool:
        return name not in self._written and (name in self._named or not self._named.isdisjoint(_READS_ALL))

    def function(self, value: Any) -> str:
        return FunctionDescriber().text(value) if origins.is_jitted(value) else super().function(value)

    def _code(self, value: Any) -> str | None:
        if not isinstance(value, functools.partial):
            return super()._code(value)
        self.binds = True
        self.keywords.append(watch_contents(value.keywords))
        names, outline = [], Outline("")
        if isinstance(value.func, types.FunctionType):
            code = value.func.__code__
            names = list(code.co_varnames[: code.co_argcount])
            with hooks.language_lock():
                outline = sources.outline_of_code(code)
        names += map(str, range(len(value.args)))
        given = [*zip(names, value.args, strict=False), *sorted(value.keywords.items())]
        bound = {name: self._bound(item, [name], outline) for name, item in given}
        return f"partial({self.text(value.func)}, {bound})"

    def _helper_reads(self, function: types.FunctionType, outline: Outline) -> dict[str, str]:
        self.named_now.update(outline.attributes)
        if function.__name__ not in ("__init__", "__post_init__"):
            for owner, bracket, key in (place.partition("[") for place in outline.changed):
                if "." in owner:
                    self.written_now.add(owner.rpartition(".")[2] + bracket + key)
        parts = {}
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty:
                parts[f"<default {name}>"] = self._bound(parameter.default, [name], outline)
                self.binds |= bool(outline.defaults)  # a literal is part of the source
        for name in outline.reads:
            chain = name.split(".")
            imports = outline.imports_of(chain[0])
            if imports:
                parts[name] = " ".join(self._imported(function, each, chain) for each in imports)
            elif chain[0] in function.__code__.co_freevars:
                parts[name] = self._bound(self._look_up(function, chain[0])[2], chain, outline)
                self.binds = True
            else:
                parts[name] = self._global(function.__globals__, chain)
        return parts

    def _watch_only(self, describe: object) -> None:
        """Nothing here needs the guards, and the names that it would collect would change the text."""

    def _bound(self, value: Any, chain: Sequence[str], outline: Outline) -> str:
        if isinstance(value, types.ModuleType):
            return self._in(value, chain[1:])
        if chain[0] in outline.changed and not callable(value):
            return ""
        return self.text(_without_items(value, chain[0], outline.changed)) + self._own(value, chain[1:])

    def _own(self, value: Any, attributes: Sequence[str]) -> str:
        """An attribute that is read from a function."""
        if not (isinstance(value, types.FunctionType) and attributes and self._is_read(attributes[0])):
            return ""
        return self.text(vars(value).get(attributes[0]))

    def _in(self, module: types.ModuleType, attributes: Sequence[str]) -> str:
        is_followed = attributes and origin(module) is Origin.USER
        return self._global(vars(module), attributes) if is_followed else module.__name__

    def _global(self, namespace: dict[str, Any], chain: Sequence[str]) -> str:
        value = namespace.get(chain[0])
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            return self._in(namespace[chain[0]], chain[1:])
        with hooks.language_lock():
            assigned = sources.assignment_of(namespace, chain[0])
        if origin(kind) is Origin.USER and not issubclass(kind, type):
            return assigned + self.text(kind, constructs=False)
        return self.text(value) if callable(value) else assigned

    def _attributes(self, value: Any, *, rarely: bool = False) -> dict[str, Any]:
        kind, found = type(value), super()._attributes(value)
        if "__stored_as__" in vars(kind):
            return found
        bases = [base for base in kind.__mro__ if "__stored_as__" in vars(base)]
        inherited = [field.name for base in bases for field in dataclasses.fields(base)]
        fields = {}
        for name, item in found.items():
            is_cached = isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
            if name in inherited or (self._is_read(name) and not is_cached):
                fields[name] = _without_items(item, name, self._written)
        self.binds |= bool(fields)
        return fields

    def _dataclass(self, value: Any) -> str:
        is_users = origin(type(value)) is Origin.USER and "__stored_as__" not in vars(type(value))
        return self._object(value) if is_users else super()._dataclass(value)

    def _shown(self, value: Any) -> str:
        """The text of the user's object would show the attributes that are left out."""
        is_users = origin(type(value)) is Origin.USER or type(value) in NAMESPACES
        return "" if is_users else super()._shown(value)

    def _members(self, base: type, *, is_own: bool) -> dict[str, Any]:
        members = super()._members(base, is_own=is_own)
        return {
            name: member
            for name, member in members.items()
            if self._is_read(name) or (SPECIAL.fullmatch(name) and name not in ("__repr__", "__str__"))
        }


def callback(value: Any) -> Callback:
    named, written = _CALLED_BY_OTHERS, frozenset[str]()
    while True:  # each pass reaches the methods that the one before found named
        describer = _CallbackDescriber(named, written)
        text = describer.text(value)
        if describer.named_now == named and describer.written_now == written:
            return Callback(text, describer.binds, tuple(describer.keywords))
        named, written = frozenset(describer.named_now), frozenset(describer.written_now)
