"""Stable text for data, classes and objects, with the guards under which that text stays true."""

import abc
import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import numbers
import os
import re
import types
from collections.abc import Mapping
from typing import Any

import triton.language as tl

from cachetune._triton import origins
from cachetune._triton.members import CONSTRUCTORS, SPECIAL, added_to, defaults_of, written_in
from cachetune._triton.origins import Origin, origin
from cachetune.core import digest_of
from cachetune.core.guards import Guard, watch, watch_contents

UNRESOLVED = "<unresolved "
"""Marks text that does not pin its value down."""

PLAIN = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (tuple, list, set, frozenset, dict)
_EDITABLE = (list, set, dict, collections.deque)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_FORMERLY_SEEN = ("__getitem__", "__getattr__", "__repr__")
_INERT_MODULES = ("builtins", "enum", "typing", "abc")
_DEEPEST = 48
_ADDRESS = re.compile(r" at 0x|0x[0-9a-fA-F]{8}")


def shows_address(value: Any, shown: str) -> bool:
    return bool(_ADDRESS.search(shown)) or str(id(value)) in shown


class Describer(abc.ABC):
    """Use one for one value. Whatever it does not know to be pinned down makes it incomplete."""

    def __init__(self) -> None:
        self.complete = True
        self.unseen = False
        """It met something that the first release's text left out."""
        self.mutable = False
        """It met contents that can be edited in place, which the first release did not watch."""
        self.doubtful = False
        """It met a constexpr, a class or a library's type, whose changes the first release could miss."""
        self.guards: dict[tuple[int, Any], Guard] = {}
        self.checks: dict[tuple[int, Any], Guard] = {}
        """Guards that too rarely fail to be worth a warm launch's time."""
        self._seen: dict[tuple[int, bool], tuple[Any, str]] = {}
        self._depth = 0
        self._in_tritons = False

    @abc.abstractmethod
    def function(self, value: Any) -> str:
        """For a function, jitted or not."""

    def watch(self, owner: Any, name: str, *, rarely: bool = False) -> None:
        guard = Guard(owner, name, owner.get(name)) if type(owner) is dict else watch(owner, name)
        # A method gives a new object on each read, and so can never be watched.
        if isinstance(guard.owner, dict) or getattr(owner, name, None) is guard.expected:
            (self.checks if rarely else self.guards)[id(owner), name] = guard

    def _watch_contents(self, container: Any, *, rarely: bool = False) -> None:
        rarely = rarely or self._in_tritons
        self.mutable |= not rarely
        (self.checks if rarely else self.guards)[id(container), None] = watch_contents(container)

    def unresolved(self, text: str) -> str:
        self.complete = False
        return f"{UNRESOLVED}{text}>"

    def text(self, value: Any, *, constructs: bool = True) -> str:
        """A class that is only known through an instance `constructs` nothing."""
        if type(value) in PLAIN:
            return repr(value)
        if self._depth > _DEEPEST:
            return self.unresolved(type(value).__name__)
        slot = (id(value), constructs)
        if slot not in self._seen:
            self._seen[slot] = (value, "<recursion>")
            self._depth += 1
            try:
                if isinstance(value, type):
                    text = self._class(value, constructs)
                else:
                    text = self._code(value) or self._data(value) or self._object(value)
            except Exception:  # looking at a value can run its code, which the kernel may never do
                text = self.unresolved(type(value).__name__)
            self._depth -= 1
            self._seen[slot] = (value, text)
        return self._seen[slot][1]

    def _fields(self, kind: str, fields: Mapping[str, Any]) -> str:
        return f"{kind}({', '.join(f'{name}={self.text(item)}' for name, item in fields.items())})"

    def _code(self, value: Any) -> str | None:
        if isinstance(value, types.ModuleType):  # nothing says which of its attributes are read
            return self.unresolved(value.__name__)
        if isinstance(value, (staticmethod, classmethod)):
            return self.text(value.__func__)
        if isinstance(value, (property, functools.cached_property)):
            return f"property({self.text(value.fget if isinstance(value, property) else value.func)})"
        if isinstance(value, functools.partial):
            self.unseen = True
            self._watch_contents(value.keywords)
            bound = [self.text(value.func), self.text(value.args), self.text(sorted(value.keywords.items()))]
            return self.unresolved(f"partial@{digest_of(bound)[:32]}")
        if isinstance(value, types.MethodType) or (origins.is_jitted(value) and hasattr(value, "__func__")):
            return f"{self.text(value.__self__)}.{self.text(value.__func__)}"
        if isinstance(value, types.FunctionType) or origins.is_jitted(value):
            return self.function(value)
        if isinstance(value, functools._lru_cache_wrapper):
            self.unseen = True
            return self.unresolved(self.text(value.__wrapped__))
        if isinstance(value, (types.BuiltinFunctionType, types.MethodDescriptorType)):
            owner = getattr(value, "__self__", None)
            if owner is not None and not isinstance(owner, types.ModuleType):
                return f"{self.text(owner)}.{value.__name__}"
            return self.named(value)
        return None

    def named(self, value: Any) -> str:
        """For code that is not looked into."""
        name = origins.full_name(value)
        return name if origin(value) in (Origin.TRITON, Origin.PURE) else self.unresolved(name)

    def _data(self, value: Any) -> str | None:
        kind = type(value)
        if isinstance(value, (tl.constexpr, tl.dtype, tl.tuple)):
            return self._of_language(value) + self.additions(value)
        if isinstance(value, enum.Enum):
            added = added_to(value)
            self._watch_contents(vars(value), rarely=not added)
            self.unseen |= bool(added)
            suffix = self._fields("", added) if added else ""
            return f"{self.text(kind)}.{value.name}({self.text(value.value)}){suffix}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = dict(zip(value._fields, value, strict=True))
            return self._fields(self.text(kind, constructs=False), fields | getattr(value, "__dict__", {}))
        if dataclasses.is_dataclass(value):
            return self._dataclass(value)
        text = self._contents(value) if isinstance(value, _CONTAINERS) else self._scalar(value)
        if text is None or kind in _CONTAINERS or origins.module_of(kind) in ("builtins", "torch"):
            return text
        if origin(kind) is Origin.USER or isinstance(value, collections.defaultdict):
            self.unseen = True
            return text + self._object(value)
        self.doubtful = True
        suffix = self._fields("", vars(value)) if getattr(value, "__dict__", None) else ""
        return f"{kind.__name__.rstrip('_')}({text}){suffix}"  # a library's type has its own arithmetic

    def _of_language(self, value: Any) -> str:
        if isinstance(value, tl.constexpr):
            self.doubtful = True
            self.watch(value, "value", rarely=self._in_tritons)
            return self.text(value.value)
        if isinstance(value, tl.dtype):
            is_const = isinstance(value, tl.pointer_type) and value.const
            self.unseen |= is_const
            return f"tl.{value}{' const' * is_const}"
        self._watch_contents(value.values, rarely=True)
        names = value.type.fields
        items = self.text(tuple(value.values))
        return items + str(list(names)) if names and any(names) else items

    def additions(self, value: Any) -> str:
        """What the user has added to a function or to an object of Triton's, or to its class."""
        added = added_to(value)
        for name in added:
            self.watch(value, name)
        if origins.is_jitted(value) or isinstance(value, tl.constexpr):
            self.checks[id(value), None] = Guard(vars(value), None, len(vars(value)))
        if origin(type(value)) is Origin.USER:
            added["<class>"] = type(value)
        self.unseen |= bool(added)
        return self._fields("", added) if added else ""

    def _contents(self, value: Any) -> str:
        if isinstance(value, (list, set, dict)):
            self._watch_contents(value)
        if isinstance(value, dict):
            return self._fields("dict", {self.text(name): item for name, item in value.items()})
        if isinstance(value, (set, frozenset)):
            return "{" + ", ".join(sorted(map(self.text, value))) + "}"
        items = ", ".join(map(self.text, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _scalar(self, value: Any) -> str | None:
        kind = type(value)
        if isinstance(value, numbers.Integral):
            return repr(int(value))
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
            return repr(float(value))
        if isinstance(value, str):
            return str.__repr__(value)
        if kind in (range, complex, types.EllipsisType):
            return repr(value)
        of_arrays = origins.module_of(kind).partition(".")[0] in ("torch", "numpy")
        return str(value) if of_arrays and kind.__name__ in ("dtype", "device", "bool", "bool_") else None

    def _dataclass(self, value: Any) -> str:
        kind, outer = type(value), self._in_tritons
        self._in_tritons = outer or origin(kind) is Origin.TRITON
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if origin(kind) is not Origin.TRITON:
            fields = self._attributes(value, rarely=kind.__dataclass_params__.frozen) | fields
        text = self._fields(self.text(kind, constructs=False), fields)
        self._in_tritons = outer
        return text

    def _attributes(self, value: Any, *, rarely: bool = False) -> dict[str, Any]:
        found = {str(name): item for name, item in getattr(value, "__dict__", {}).items()}
        if hasattr(value, "__dict__"):
            self._watch_contents(vars(value), rarely=rarely)
        for base in type(value).__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if type(member) is types.MemberDescriptorType:
                    self.mutable |= not rarely
                    self.watch(value, name, rarely=rarely)
                    found[name] = getattr(value, name, None)
        return found

    def _object(self, value: Any) -> str:
        kind = type(value)
        if hasattr(kind, "data_ptr") and hasattr(value, "shape"):
            return self.unresolved(f"{value.dtype}{list(value.shape)}")
        if isinstance(value, type(os.environ)):
            return self.unresolved("environ")
        if origin(kind) is Origin.USER or kind in NAMESPACES:
            has_text = inspect.getattr_static(kind, "__repr__") is not vars(object)["__repr__"]
            self.unseen |= callable(value) or not has_text
            fields = dict(sorted(self._attributes(value).items()))
            text = self._fields(self.text(kind, constructs=False), fields)
            # An extension's class has state that only its text shows.
            shown = self._shown(value) if has_text and not fields else ""
            return self.unresolved(f"{kind.__name__}@{digest_of([text, shown])[:32]}")
        self._watch_inside(value)
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        return self.unresolved(self.text(factory) if factory else self._shown(value))

    def _watch_inside(self, value: Any) -> None:
        """For a library's object: its attributes, and the containers among them. Not what lies deeper."""
        if isinstance(value, types.MappingProxyType):
            self.guards[id(value), None] = Guard(value.values(), None, tuple(value.values()))
        state = getattr(value, "__dict__", None)
        held = [value, state, *state.values()] if type(state) is dict else [value]
        for each in held:
            if issubclass(type(each), _EDITABLE):
                self._watch_contents(each)

    def _shown(self, value: Any) -> str:
        """Only a short text without an address can be trusted to repeat and to hold no secrets."""
        shown = repr(value)
        trusted = len(shown) < 200 and not shows_address(value, shown) and "environ(" not in shown
        return shown if trusted else type(value).__name__

    def _class(self, kind: type, constructs: bool) -> str:
        if "__stored_as__" in vars(kind):
            return vars(kind)["__stored_as__"]
        if getattr(kind, "__triton_aggregate__", False):
            self.complete = False  # its fields and constructor are hidden in a closure
        elif origin(kind) is not Origin.USER:
            return self.named(kind)
        self.doubtful = True
        members: dict[str, Any] = {}
        for base in kind.__mro__:
            for name, member in self._members(base, is_own=base is kind).items():
                while name in members:  # one that is overridden can still be reached through `super`
                    self.unseen = True
                    name += "'"
                members[name] = member
                if base is not kind:  # the class itself may come to shadow it
                    self.watch(kind, name)
        if not (constructs or any(isinstance(member, classmethod) for member in members.values())):
            members = {name: each for name, each in members.items() if name.rstrip("'") not in CONSTRUCTORS}
        elif defaults := defaults_of(kind):
            self.unseen |= any(members.get(name, self) is not each for name, each in defaults.items())
            members["<defaults>"] = tuple(defaults.items())
        for name, member in members.items():
            if SPECIAL.fullmatch(name) and name not in _FORMERLY_SEEN:
                self.unseen |= not origins.is_jitted(member)
        if issubclass(kind, enum.Enum):
            members |= {name: member.value for name, member in kind.__members__.items()}
        if origin(type(kind)) is Origin.USER:
            self.unseen = True
            members["<metaclass>"] = type(kind)
        names = [*getattr(kind, "_fields", ()), *getattr(kind, "__dataclass_fields__", ())]
        names += kind.__members__ if issubclass(kind, enum.Enum) else ()
        return f"{kind.__name__}@{digest_of(self._fields(repr(names), dict(sorted(members.items()))))[:32]}"

    def _members(self, base: type, *, is_own: bool) -> dict[str, Any]:
        if origins.module_of(base) in _INERT_MODULES:
            return {}
        if not is_own and origin(base) is not Origin.USER:
            return {f"<base {base.__name__}>": base}
        members = written_in(base)
        self.checks[id(base), None] = Guard(vars(base).values(), None, tuple(vars(base).values()))
        for name in members:
            self.watch(base, name)
        if "hash_attrs" in members:  # an aggregate's methods, with its constructor
            members["hash_attrs"] = tuple(members["hash_attrs"])
        return members
