"""The texts and digests of release 0.1.0, by which what it stored is still found. They must never change."""

import ast
import dataclasses
import enum
import inspect
import numbers
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime.jit import JITCallable

from cachetune._triton import hooks
from cachetune._triton.describer import PLAIN, UNRESOLVED
from cachetune._triton.origins import is_interpreted, is_jitted
from cachetune.core import digest_of
from cachetune.core.guards import Guard, watch

_MACHINERY = re.compile(
    r"_(?!_getitem__|_getattr__).*_|_(fields|field_defaults|make|replace|asdict|abc_impl)"
)
_LOCATION = re.compile(r'^#loc.*$|\s*loc\((?:#loc\d*|unknown|"[^"]*"(?:[:\d]+|\([^()]*\))?)\)', re.MULTILINE)
_PURE_MODULES = frozenset({"builtins", "math", "operator", "_operator", "functools", "_functools", "typing"})


class _Text(str):
    """Stands for a value that had this text."""


_STRATEGIES: dict[str, dict[str, Any]] = {
    "CoordinateDescent": {
        "radius": 1,
        "propose": _Text("<unresolved CoordinateDescent.propose@e2bcbea5ffe6204ae7c815f35b682b82>"),
    },
    "ModelGuided": {
        "budget": 0.15,
        "seed": 0,
        "_allowed": _Text("<unresolved ModelGuided._allowed@aa892439cad3fd9e8d0cb2b9a2a3c159>"),
        "propose": _Text("<unresolved ModelGuided.propose@f782ac65749a64fa32d98e5cc9471bc8>"),
    },
}
"""The members that the built-in strategies had."""


class Fingerprint(NamedTuple):
    digest: str
    complete: bool
    guards: tuple[Guard, ...]


def describe(value: Any) -> str:
    return _Describer().text(value)


def fingerprint(function: Any) -> Fingerprint:
    describer = _Describer()
    digest = digest_of(describer.function_parts(function))
    return Fingerprint(digest, describer.complete, tuple(describer.guards.values()))


def ir_digest(text: str) -> str:
    return digest_of(_LOCATION.sub("", text).split())


def _package(value: Any) -> str:
    owner = value.fn if isinstance(value, JITCallable) and hasattr(value, "fn") else value
    name = owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def _members(kind: type) -> Mapping[str, Any]:
    return _STRATEGIES.get(kind.__name__, vars(kind)) if _package(kind) == "cachetune" else vars(kind)


def _chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Every dotted name that the code reads, at its full length."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *reversed(parts))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _chains(child)


class _Describer:
    def __init__(self) -> None:
        self.complete = True
        self.guards: dict[tuple[int, str], Guard] = {}
        self._seen: dict[int, tuple[Any, str]] = {}

    def text(self, value: Any) -> str:
        if isinstance(value, _Text):
            return str(value)
        if type(value) in PLAIN:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "<recursion>")
            self._seen[id(value)] = (value, self._data(value) or self._code(value) or self._unresolved(value))
        return self._seen[id(value)][1]

    def _data(self, value: Any) -> str | None:
        kind = type(value).__name__
        own_class = _package(type(value)) != "triton"
        if isinstance(value, tl.constexpr):
            return self.text(value.value)
        if isinstance(value, enum.Enum):
            return f"{self.text(type(value))}.{value.name}({self.text(value.value)})"
        if isinstance(value, tl.dtype):
            return f"tl.{value}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._fields(self.text(type(value)), dict(zip(value._fields, value, strict=True)))
        if isinstance(value, (tuple, list, tl.tuple)):
            items = ", ".join(map(self.text, value))
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, (set, frozenset)):
            return "{" + ", ".join(sorted(map(self.text, value))) + "}"
        if isinstance(value, dict):
            return self._fields("dict", {self.text(name): item for name, item in value.items()})
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            extra = getattr(value, "__dict__", {}) if own_class else {}
            return self._fields(self.text(type(value)), {**extra, **fields})
        if isinstance(value, numbers.Integral):
            return repr(int(value))
        if isinstance(value, numbers.Real):
            return repr(float(value))
        if isinstance(value, str):
            return str.__repr__(value)
        if _package(type(value)) in ("torch", "numpy") and kind in ("dtype", "device", "bool", "bool_"):
            return str(value)
        return None

    def _fields(self, kind: str, fields: Mapping[str, Any]) -> str:
        return f"{kind}({', '.join(f'{name}={self.text(item)}' for name, item in fields.items())})"

    def _code(self, value: Any) -> str | None:
        if isinstance(value, (staticmethod, classmethod)):
            return self.text(value.__func__)
        if hasattr(value, "__func__") and hasattr(value, "__self__"):
            return f"{self.text(value.__self__)}.{self.text(value.__func__)}"
        jitted = is_jitted(value)
        if not (jitted or inspect.isroutine(value) or isinstance(value, (type, types.ModuleType))):
            return None
        named = value.fn if jitted else value
        fixed = _package(named) == "triton" or _package(named) in _PURE_MODULES
        if fixed and not getattr(value, "__triton_aggregate__", False):
            return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', named.__name__)}"
        if jitted:
            return f"{named.__name__}@{digest_of(self.function_parts(value))[:32]}"
        return self._class(value) if isinstance(value, type) else None

    def _class(self, kind: type) -> str:
        fields = getattr(kind, "_fields", ())
        members = {
            name: member.value if isinstance(member, kind) and isinstance(member, enum.Enum) else member
            for base in reversed(kind.__mro__[:-1])
            if _package(base) not in ("builtins", "enum", "typing", "abc")
            for name, member in _members(base).items()
            if name not in fields and (isinstance(member, JITCallable) or not _MACHINERY.fullmatch(name))
        }
        if issubclass(kind, enum.Enum):  # Python's releases keep the members in different places
            members |= {name: member.value for name, member in kind.__members__.items()}
        return f"{kind.__name__}@{digest_of(self._fields(repr(fields), dict(sorted(members.items()))))[:32]}"

    def _unresolved(self, value: Any) -> str:
        self.complete = False
        if inspect.isfunction(value):
            try:
                return f"{UNRESOLVED}{value.__qualname__}@{digest_of(inspect.getsource(value))[:32]}>"
            except (OSError, TypeError):
                return f"{UNRESOLVED}{value.__qualname__}>"
        if hasattr(value, "data_ptr") and hasattr(value, "shape"):
            return f"{UNRESOLVED}{value.dtype}{list(value.shape)}>"
        if inspect.ismodule(value):
            return f"{UNRESOLVED}{value.__name__}>"
        shown = repr(value)
        return f"{UNRESOLVED}{shown if ' at 0x' not in shown and len(shown) < 200 else type(value).__name__}>"

    def function_parts(self, jitted: Any) -> dict[str, str]:
        """A jitted function's source and, by dotted name, each outside value that it reads."""
        if is_interpreted(jitted):
            jitted = sys.modules["triton.runtime.jit"].JITFunction(jitted.fn, **jitted.kwargs)
        self._watch(jitted, "_src")
        with hooks.language_lock():
            tree = jitted.parse().body[0]
        parameters = jitted.signature.parameters
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        parts = {"<source>": jitted.src, "<noinline>": repr(bool(getattr(jitted, "noinline", False)))}
        for name, parameter in parameters.items():
            if parameter.default is not parameter.empty:
                parts[f"<default {name}>"] = self.text(parameter.default)
        in_body = {chain for statement in tree.body for chain in _chains(statement)}
        body = {chain for chain in in_body if chain[0] not in parameters}
        defaults = {chain for default in tree.args.defaults for chain in _chains(default)}
        for chain in sorted(body | defaults):
            if (text := self._read(jitted.fn, chain, shadowed=chain[0] in assigned)) is not None:
                parts[".".join(chain)] = text
        return parts

    def _read(self, function: Any, chain: tuple[str, ...], shadowed: bool) -> str | None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        owner, name = function.__globals__, chain[0]
        if name in cells:
            owner, name = cells[name], "cell_contents"
        try:
            value = owner[name] if isinstance(owner, dict) else owner.cell_contents
        except (KeyError, ValueError):
            return None
        # Triton reads the global until the local of that name is set, but only if it is one of these.
        if shadowed and not isinstance(value, (tl.constexpr, JITCallable)):
            return None
        if not (inspect.ismodule(value) and _package(value) == "triton"):
            self._watch(owner, name)
        for attribute in chain[1:]:
            if inspect.ismodule(value) and _package(value) == "triton":
                return value.__name__
            if isinstance(value, (*PLAIN, tl.constexpr, tuple, list, dict)) or not hasattr(value, attribute):
                break
            self._watch(value, attribute)
            value = getattr(value, attribute)
        return self.text(value)

    def _watch(self, owner: Any, name: str) -> None:
        # A property or a method gives a new object on each read, and so can never be watched.
        if isinstance(owner, dict) or getattr(owner, name) is getattr(owner, name):
            self.guards[id(owner), name] = watch(owner, name)
