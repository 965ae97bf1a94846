"""How a call of a generated kernel binds: by its `meta`, in either spelling, and without tuned parameters."""

import dataclasses
import numbers
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachetune._triton.fingerprint import describe
from cachetune._triton.kernel import (
    Kernel,
    Specialization,
    Variant,
    is_type,
    mock_tensor,
    options_of,
    pointer_type,
)
from cachetune.core import Target
from cachetune.decorators.conventions import Conventions, options_in
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, Resolved
from cachetune.runtime.configs import Config

_INTEGER = re.compile(r"([iu])(8|16|32|64)")


def _holds(kind: str, number: int) -> bool:
    match = _INTEGER.fullmatch(kind)
    if match is None:
        return kind.startswith(("fp", "bf"))
    span = 2 ** int(match[2])
    return 0 <= number < span if match[1] == "u" else -span // 2 <= number < span // 2


def _same_pointer(declared: str, actual: str) -> bool:
    """Whether the two differ at most in `const`, or in the spelling of a boolean."""
    plain = [kind.replace("*k", "*") for kind in (declared, actual)]
    return plain[0] == plain[1] or set(plain) == {"*i1", "*u1"}


def _is_of_type(value: Any, declared: str) -> bool:
    if declared.startswith("*"):
        return hasattr(value, "data_ptr") and _same_pointer(declared, pointer_type(value.dtype))
    return type(value) in (bool, int) or (type(value) is float and declared.startswith(("fp", "bf")))


@dataclasses.dataclass(frozen=True)
class Meta:
    types: Mapping[str, Any]
    """By run-time parameter."""
    constants: Mapping[str, Any]
    ones: Collection[str]
    aligned: Collection[str]
    device: int | None
    mutated: tuple[str, ...]
    options: Mapping[str, Any]

    def _fit(self, name: str, value: Any, actual: tuple[Any, Any]) -> tuple[Any, Any]:
        promised = {**dict.fromkeys(self.ones, 1), **self.constants}
        same_type = name in promised and type(value) is type(promised[name])
        if same_type and describe(value) == describe(promised[name]):
            return "constexpr", value
        declared = self.types.get(name)
        if not isinstance(declared, str):
            return actual
        if hasattr(value, "data_ptr") and isinstance(actual[0], str) and actual[0].startswith("*"):
            kind = declared if _same_pointer(declared, actual[0]) else actual[0]
            return kind, "D" * (name in self.aligned and value.data_ptr() % 16 == 0)
        if type(value) is int:
            kind = next(kind for kind in (declared, "i32", "i64", "u64") if _holds(kind, value))
            return kind, "D" * (name in self.aligned and value % 16 == 0 and kind[0] in "iu")
        if isinstance(value, float) and declared.startswith(("fp", "bf")):
            return declared, None
        return (declared, None) if type(value) is bool and declared in ("i1", "u1") else actual

    def fit(self, kernel: Kernel, values: Mapping[str, Any], actual: Specialization) -> Specialization:
        """What `meta` promises, less whatever these values break."""
        return [
            found if kernel.parameters[name].constexpr else self._fit(name, value, found)
            for (name, value), found in zip(values.items(), actual, strict=True)
        ]

    def has_the_types_of(self, values: Mapping[str, Any]) -> bool:
        return all(_is_of_type(values.get(name), kind) for name, kind in self.types.items())

    def example_arguments(self) -> dict[str, Any]:
        """Made-up run-time arguments that keep every promise."""
        free = [name for name in self.types if name not in self.constants]
        examples = {name: _example(name, self.types[name]) for name in free}
        return {**examples, **dict.fromkeys(self.ones, 1)}


def _example(name: str, kind: Any) -> Any:
    if not isinstance(kind, str) or kind.startswith("tensordesc"):
        raise ValueError(
            f"precompile cannot make up argument {name!r} of type {kind}; it compiles on the first call"
        )
    if kind.startswith("*"):
        return mock_tensor(kind)
    return False if kind in ("i1", "u1") else 0.0 if kind.startswith(("fp", "bf")) else 0


def _name(kernel: Kernel, where: str, label: Any) -> str:
    names = list(kernel.parameters)
    index = label[0] if isinstance(label, tuple) and len(label) == 1 else label
    if type(index) is int and 0 <= index < len(names):
        return names[index]
    if isinstance(label, str) and label in names:
        return label
    raise ValueError(
        f"meta[{where!r}] names {label!r}, but the parameters of {kernel.name} are {', '.join(names)}"
    )


def _by_name(kernel: Kernel, meta: Mapping[str, Any], where: str) -> dict[str, Any]:
    table = meta.get(where) or {}
    if not isinstance(table, Mapping):
        raise TypeError(f"meta[{where!r}] must be a dict, not {table!r}")
    return {_name(kernel, where, label): value for label, value in table.items()}


def _promises(meta: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    given = meta.get("configs") or ()
    for promise in given if isinstance(given, (list, tuple)) and not hasattr(given, "_fields") else [given]:
        if isinstance(promise, Mapping):
            for path, attributes in promise.items():
                whole = not isinstance(path, tuple) or len(path) == 1
                divisors = (number for name, number in attributes or () if name == "tt.divisibility")
                if whole and any(number % 16 == 0 for number in divisors):
                    yield "divisible_by_16", path
        elif hasattr(promise, "divisible_by_16") or hasattr(promise, "equal_to_1"):
            for what in ("divisible_by_16", "equal_to_1"):
                yield from ((what, index) for index in getattr(promise, what, ()))
        elif promise is not None:
            raise TypeError(
                f"meta['configs'] must hold a dict of attributes or a descriptor, not {promise!r}"
            )


def _device(meta: Mapping[str, Any]) -> int | None:
    device = meta.get("device")
    index = getattr(device, "index", device)
    if index is not None and (type(index) is not int or index < 0):
        raise ValueError(f"meta['device'] must be a device index, or have one as .index, not {device!r}")
    return index


def names_in(kernel: Kernel, where: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names or (), Collection):
        raise TypeError(f"{where} must be a list of argument names, not {names!r}")
    if strays := [name for name in names or () if name not in kernel.parameters]:
        raise ValueError(f"{where} names {strays[0]!r}, which is no argument of {kernel.name}")
    return tuple(names or ())


def parse(kernel: Kernel, meta: Mapping[str, Any], tuned: Collection[str]) -> Meta:
    """`tuned` are the parameters that configs or heuristics supply."""
    if not isinstance(meta, Mapping):
        raise TypeError(f"meta must be a dict, not {meta!r}")
    if "signature" not in meta:
        raise ValueError("meta needs a 'signature'")
    signature, constants = _by_name(kernel, meta, "signature"), _by_name(kernel, meta, "constants")
    promises = [(what, _name(kernel, "configs", label)) for what, label in _promises(meta)]
    ones = {name for what, name in promises if what == "equal_to_1"}
    types = {}
    for name, parameter in kernel.parameters.items():
        kind = signature.get(name)
        if parameter.constexpr or name in tuned:
            continue
        if kind is None or kind == "constexpr":
            if name not in constants and name not in ones and name not in kernel.defaults:
                raise ValueError(
                    f"meta gives neither a type nor a constant for argument {name!r} of {kernel.name}"
                )
        elif not is_type(kind):
            raise ValueError(f"meta['signature'] gives argument {name!r} the unknown type {kind!r}")
        else:
            types[name] = kind
    aligned = {name for what, name in promises if what == "divisible_by_16"}
    mutated = names_in(kernel, "meta['mutated_arg_names']", meta.get("mutated_arg_names"))
    return Meta(types, constants, ones, aligned, _device(meta), mutated, options_in(meta))


def _is_specialized_anyway(value: object) -> bool:
    return value is None or (type(value) is int and value == 1)


class GeneratedBinder(Binder):
    def __init__(
        self,
        kernel: Kernel,
        configs: Iterable[Config],
        meta: Mapping[str, Any] | None,
        conventions: Conventions,
    ) -> None:
        super().__init__(kernel)
        tuned = {name for config in configs for name in config.all_kwargs()} | kernel.derived
        self.meta = None if meta is None else parse(kernel, meta, tuned)
        constants = {} if self.meta is None else self.meta.constants
        self.defaults = {**self.defaults, **constants}
        if self.meta is not None:
            self.promised = [name for name, value in constants.items() if not _is_specialized_anyway(value)]
        self._order = [name for name in kernel.parameters if name not in tuned]
        self._order_without_constants = [name for name in self._order if name not in constants]
        self.conventions = conventions

    def positional(self, count: int | None = None) -> Sequence[str]:
        """Callers may pass all of `meta`'s constants, or none."""
        if count != len(self._order_without_constants):
            return self._order
        rest_have_defaults = all(name in self.defaults for name in self._order[count:])
        return self._order if rest_have_defaults else self._order_without_constants

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: object) -> Call:
        if grid is None and self.conventions.grid is not None and kwargs.get("grid") is None:
            kwargs = {**kwargs, "grid": self.conventions.grid}
        call = super().bind(args, kwargs, grid)
        for name, limit in self.conventions.row_limits.items():
            length = call.given.get(name)
            if isinstance(length, numbers.Integral) and int(length) > limit:
                raise ValueError(
                    f"{self.kernel.name} got {name}={length}, but its size_hints give a block of {limit}, "
                    "which must hold a whole row"
                )
        return call

    def specialize(self, target: Target, values: Mapping[str, Any]) -> Specialization:
        actual = super().specialize(target, values)
        return actual if self.meta is None else self.meta.fit(self.kernel, values, actual)

    def grid_values(self, resolved: Resolved) -> dict[str, Any]:
        return {**self.conventions.for_grids, **resolved.options, **resolved.values}

    def variant(
        self, target: Target, resolved: Resolved, specialization: Specialization | None = None
    ) -> Variant:
        of_meta = {} if self.meta is None else self.meta.options
        wanted = self.conventions.compile_options(self.kernel, target, of_meta)
        # Like Inductor, it leaves out those of another vendor's compiler.
        options = {name: value for name, value in wanted.items() if name in options_of(target)}
        options |= resolved.options
        return super().variant(target, dataclasses.replace(resolved, options=options), specialization)
