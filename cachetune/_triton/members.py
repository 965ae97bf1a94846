"""Tells what the user wrote into a class from what Python put there, which differs between its releases."""

import dataclasses
import dis
import enum
import functools
import inspect
import re
import types
from typing import Any

from triton.runtime.jit import JITCallable

from cachetune._triton import origins
from cachetune._triton.origins import Origin, origin

SPECIAL = re.compile(r"_.*_|_(fields|field_defaults|make|replace|asdict|abc_impl|is_\w*protocol)")
"""Names under which Python puts things into a class. Only the user's own functions count there."""
_SUNDER = re.compile(r"_[^_].*_")
_OF_ENUM_MEMBERS = ("_value_", "_name_", "_sort_order_", "_inverted_", "__objclass__")
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")


def _function_in(member: Any) -> Any:
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _is_written(base: type, name: str, member: Any) -> bool:
    """Whether the user put this member into the class."""
    if isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType)):
        return False
    if name in getattr(base, "_fields", ()) or name in getattr(base, "_member_map_", ()):
        return False
    function = _function_in(member)
    if origins.is_jitted(function) or not SPECIAL.fullmatch(name):
        return True
    if _SUNDER.fullmatch(name) and not issubclass(base, enum.Enum):
        return True
    if not callable(function) or isinstance(function, type) or name.startswith("__annotate"):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    generates = "_fields" in vars(base) or "__dataclass_fields__" in vars(base)
    if generates and code is not None and code.co_filename == "<string>":
        return False
    return not inspect.isroutine(function) or origin(function) is Origin.USER


def defaults_of(kind: type) -> dict[str, Any]:
    """What a generated constructor fills in."""
    found = dict(getattr(kind, "_field_defaults", {}))
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            found[field.name] = field.default
    generates = hasattr(kind, "_fields") or dataclasses.is_dataclass(kind)
    for name in ("__new__", "__init__") if generates else ():
        constructor = getattr(kind, name)
        if isinstance(constructor, types.FunctionType):  # its defaults can be replaced
            for parameter in inspect.signature(constructor).parameters.values():
                is_marker = origins.module_of(type(parameter.default)) == "dataclasses"
                if parameter.default is not parameter.empty and not is_marker:
                    found[parameter.name] = parameter.default
    return found


@functools.lru_cache(maxsize=64)
def _stock_attributes(kind: type) -> frozenset[str]:
    """Those of a class of Triton's, and those that its constructors or a first launch set."""
    names: set[str] = set()
    for base in kind.__mro__:
        if origin(base) is Origin.TRITON:
            names.update(vars(base))
            for method in ("__init__", "create_binder"):
                code = getattr(vars(base).get(method), "__code__", None)
                steps = dis.get_instructions(code) if code else ()
                names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return frozenset(names)


def added_to(value: Any) -> dict[str, Any]:
    """The attributes that the user has put on a function, an enum's member or an object of Triton's."""
    kind: type = type(value)
    stock = _OF_ENUM_MEMBERS if isinstance(value, enum.Enum) else _stock_attributes(kind)
    found = getattr(value, "__dict__", {})
    added = {name: item for name, item in found.items() if name not in stock}
    return {name: item for name, item in added.items() if not name.startswith(("__", "_cachetune"))}


@functools.lru_cache(maxsize=256)
def _written_names(base: type, contents: tuple[tuple[str, int], ...]) -> tuple[str, ...]:
    return tuple(name for name, member in vars(base).items() if _is_written(base, name, member))


def written_in(base: type) -> dict[str, Any]:
    """The members of this very class, without those that it inherits."""
    found = vars(base)
    contents = tuple(zip(found, map(id, found.values()), strict=True))
    return {name: found[name] for name in _written_names(base, contents)}


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading it runs no code of the user's."""
    missing = object()
    found = inspect.getattr_static(owner, name, missing)
    if found is missing or isinstance(
        inspect.getattr_static(type(owner), "__getattribute__"), types.FunctionType
    ):
        return False
    if isinstance(owner, type):
        is_function = isinstance(found, (staticmethod, types.FunctionType, JITCallable))
        return is_function or not hasattr(type(found), "__get__")
    is_own = getattr(owner, "__dict__", {}).get(name, missing) is found
    return is_own or not hasattr(type(found), "__get__")
