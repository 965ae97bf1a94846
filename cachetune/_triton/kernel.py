"""A jitted function with its heuristics layers, and the variants that calls make of it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import triton.language as tl
from triton._utils import type_canonicalisation_dict
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, MockTensor, create_function_from_signature, mangle_type

from cachetune._triton import hooks, targets, toolchain
from cachetune._triton.autotuner import Heuristics, Layer, innermost
from cachetune._triton.fingerprint import (
    UNRESOLVED,
    Fingerprint,
    Listing,
    describe,
    fingerprint,
    is_interpreted,
    listing,
)
from cachetune.core import ConfigFailure, FailureKind, Target, guards, names
from cachetune.core.keys import NAMELESS

Specialization = list[tuple[Any, Any]]
"""Per parameter, as Triton's binder gives it: a type with its attributes, or `constexpr` with a value."""

Kind = str | tuple["Kind", ...]
"""An argument's type as Triton spells it, such as `*fp32`, or those of a tuple's items."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    constexpr: bool
    specialized: bool
    """Whether a value of 1 gets a binary of its own."""
    aligned: bool
    """Whether a multiple of 16 does."""


def _parameter(declared: Any) -> Parameter:
    specialized = not declared.do_not_specialize
    aligned = specialized and not declared.do_not_specialize_on_alignment
    return Parameter(declared.name, declared.is_constexpr, specialized, aligned)


@functools.cache
def compiler_backend(target: Target) -> Any:
    """Raises `ValueError` if this Triton cannot compile for `target`."""
    targets.require(target)
    return make_backend(GPUTarget(target.backend, target.arch, target.warp_size))


@functools.cache
def options_of(target: Target) -> frozenset[str]:
    """The names of its backend's compile options."""
    return frozenset(vars(compiler_backend(target).parse_options({})))


@functools.cache
def option_names() -> frozenset[str]:
    """The compile options of both vendors' backends."""
    return options_of(Target("cuda", 90)) | options_of(Target("hip", "gfx942", 64))


def pointer_type(dtype: Any) -> str:
    """Triton's spelling of a pointer to a torch or Triton dtype, such as `*fp32`."""
    name = str(dtype).rpartition(".")[2]
    return "*" + type_canonicalisation_dict.get(name, name)


def leaves(kind: Kind) -> list[str]:
    """The types in a signature's entry, with tuples flattened."""
    return [leaf for item in kind for leaf in leaves(item)] if isinstance(kind, tuple) else [kind]


def is_type(kind: Any) -> bool:
    """Whether this is one of Triton's spellings of an argument's type."""
    if isinstance(kind, tuple):
        return all(map(is_type, kind))
    known = {*type_canonicalisation_dict.values(), "i1", "constexpr"}
    if not isinstance(kind, str):
        return False
    return kind.startswith("tensordesc") or kind.removeprefix("*k").lstrip("*") in known


def mock_tensor(kind: str) -> Any:
    """An aligned placeholder for a tensor of a pointer type such as `*fp32`."""
    return MockTensor(tl.str_to_ty(kind, None).element_ty)


def is_supported(function: Any) -> bool:
    """Whether `function` is a jitted function, under any number of `triton.heuristics`."""
    inner = innermost(function)
    return isinstance(inner, JITFunction) or is_interpreted(inner)


class Kernel:
    """What a tuner wraps or, if it is `plain`, what is called without one.

    Kernels that are `nameless` share their binaries if nothing but their names tells them apart.
    """

    def __init__(self, function: Any, *, plain: bool = False, nameless: bool = False) -> None:
        if not is_supported(function):
            raise TypeError(f"fn must be a @triton.jit function, not {function!r}")
        self.plain, self.nameless = plain, nameless
        self.heuristics: list[Layer] = []
        while type(function) is Heuristics:
            self.heuristics.append(function.values)
            function = function.fn
        self.compilable = not is_interpreted(function)
        self.jit = function if self.compilable else JITFunction(function.fn, **function.kwargs)
        self.name: str = self.jit.__name__
        self.function: Callable[..., Any] = self.jit.fn
        self.qualified_name = names.qualified(self.function)
        self.gluon: bool = self.jit.is_gluon()
        self.parameters = {declared.name: _parameter(declared) for declared in self.jit.params}
        self.runtime_names = tuple(p.name for p in self.parameters.values() if not p.constexpr)
        self.defaults = {p.name: p.default for p in self.jit.params if p.has_default}
        self.derived = frozenset(name for layer in self.heuristics for name in layer)
        self._binders: dict[Target, Callable[..., Any]] = {}
        self._fingerprint: Fingerprint | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        """Taken on first use, when the callees exist, and again after a global changes."""
        if self._fingerprint is None or not self._fingerprint.holds():
            self._fingerprint = fingerprint(self.jit)
        return self._fingerprint

    @property
    def pre_run_hooks(self) -> list[Callable[..., object]]:
        """Those that `add_pre_run_hook` gave the jitted function."""
        return self.jit.pre_run_hooks

    def launch_guards(self) -> list[guards.Guard]:
        """These hold until a global, one of Triton's hooks or a switch that it reads at launch changes."""
        return [*hooks.launch_guards(self.jit), *self.fingerprint.guards]

    def key_parts(self) -> dict[str, str]:
        """The parts that winners' and binaries' keys share."""
        return {
            "kernel": self.name,
            "source": self.fingerprint.digest,
            "toolchain": toolchain.toolchain(),
            "environment": toolchain.environment(),
        }

    def binder(self, target: Target) -> Callable[..., Any]:
        """Triton's own."""
        if target not in self._binders:
            jit, backend = self.jit, compiler_backend(target)
            self._binders[target] = create_function_from_signature(jit.signature, jit.params, backend)
        return self._binders[target]

    def specialize(self, target: Target, values: Mapping[str, Any]) -> Specialization:
        """A tensor can be anything with `dtype` and `data_ptr()`."""
        try:
            return list(self.binder(target)(**values)[1])
        except (TypeError, OverflowError, KeyError) as error:
            culprit = self._culprit(values)
            raise TypeError(f"{self.name}: {culprit} cannot be passed to a kernel: {error}") from None

    def _culprit(self, values: Mapping[str, Any]) -> str:
        for name, value in values.items():
            try:
                if not self.parameters[name].constexpr:
                    mangle_type(value)
            except (TypeError, OverflowError, KeyError):
                return f"argument {name!r} ({type(value).__name__})"
        return "an argument"

    def variant(
        self,
        target: Target,
        specialization: Specialization,
        values: Mapping[str, Any],
        options: Mapping[str, Any],
        warmup: bool = False,
    ) -> "Variant":
        """`values` holds every parameter in order. Raises `ConfigFailure` for options that Triton refuses."""
        given = hooks.injected_options(self.jit, dict(options))
        try:
            packed = self.jit._pack_args(compiler_backend(target), given, values, specialization, given)
            parsed, signature, constants, attributes = packed
        except (AssertionError, ValueError, KeyError, TypeError) as error:
            raise ConfigFailure(FailureKind.COMPILE, f"bad compile option: {error}") from error
        request = Request(specialization, given, attributes, warmup)
        return self.packed_variant(target, signature, constants, parsed, request)

    def packed_variant(
        self, target: Target, signature: Any, constants: Any, options: Any, request: "Request"
    ) -> "Variant":
        """From what Triton's `_pack_args` gives."""
        # Triton's releases differ in which empty entries they list, and none of those changes code.
        listed = sorted(request.attributes.items())
        kept = {path: found for path, found in listed if found and path not in constants}
        return Variant(self, target, signature, constants, kept, options, request)

    def source_type(self) -> Any:
        if self.gluon:
            from triton.experimental.gluon._runtime import GluonASTSource

            return GluonASTSource
        return ASTSource


def _token(value: Any) -> Hashable:
    if value is None or type(value) in (int, str):
        return value
    text = describe(value)
    return (text, _Same(value)) if UNRESOLVED in text and not hasattr(value, "data_ptr") else (text,)


class _Same:
    """Compares a value that has no text as a dict would, or by identity if it cannot be hashed."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = value
        except TypeError:
            self._key = id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and bool(self._key == other._key)


def by_name(parameters: Sequence[str], by_path: Mapping[tuple[int, ...], Any]) -> dict[str, Any]:
    """Constants or attributes, which Triton keeps by their parameters' positions."""
    return {parameters[path[0]] + "".join(f"[{i}]" for i in path[1:]): item for path, item in by_path.items()}


def memory_key(items: Sequence[tuple[Any, Any]]) -> Hashable:
    """A key for this process alone, from labelled values such as a specialization."""
    return tuple([(label, _token(value)) for label, value in items])


class _Named(NamedTuple):
    """What a `repr` function is given."""

    constants: dict[str, Any]
    signature: dict[str, Kind]


@dataclasses.dataclass(frozen=True)
class KeyedState:
    """The parts of a variant's key, with what they rest on."""

    parts: dict[str, str]
    fingerprint: Fingerprint
    constants: Listing

    def holds(self) -> bool:
        return self.fingerprint.holds() and guards.hold(self.constants.guards)

    @property
    def resolved(self) -> bool:
        """Whether `parts` pin the code down."""
        return self.fingerprint.complete and self.constants.complete


@dataclasses.dataclass(frozen=True)
class Request:
    """How a variant was asked for, in the terms that Triton gives its hooks."""

    specialization: Specialization
    options: Mapping[str, Any]
    attributes: Mapping[tuple[int, ...], Any]
    warmup: bool
    key: str | None = None
    """Triton's, where it does not follow from the above."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """Everything that one compile needs."""

    kernel: Kernel
    target: Target
    signature: Mapping[str, Kind]
    constants: Mapping[tuple[int, ...], Any]
    attributes: Mapping[tuple[int, ...], Any]
    options: Any
    """The backend's options object, complete with defaults."""
    request: Request
    _states: list[KeyedState] = dataclasses.field(default_factory=list, init=False, repr=False)

    @property
    def named_constants(self) -> dict[str, Any]:
        return by_name(list(self.signature), self.constants)

    def _portable_options(self) -> dict[str, Any]:
        options = dict(sorted(vars(self.options).items()))
        libraries = sorted(dict(options.get("extern_libs") or ()).items())
        options["extern_libs"] = [(name, toolchain.library_identity(path)) for name, path in libraries]
        override = options.get("ir_override")
        if override:
            options["ir_override"] = (override.rpartition(".")[2], toolchain.file_digest(override))
        return options

    def _own_name(self) -> str | None:
        """What the `repr` argument of `triton.jit` calls the binary's function, if it renames that."""
        jit = self.kernel.jit
        constants = {
            jit.arg_names[path[0]]: value for path, value in self.constants.items() if len(path) == 1
        }
        try:
            name = jit.repr(_Named(constants, dict(self.signature)))
        except Exception:  # the front end meets the same error, and reports it
            return UNRESOLVED
        return None if name == jit._fn_name else str(name)

    def _take_state(self) -> KeyedState:
        taken, constants = self.kernel.fingerprint, listing(self.named_constants)
        parts = {
            **self.kernel.key_parts(),
            "source": taken.digest,
            "target": self.target.name,
            "signature": ", ".join(f"{name}: {kind}" for name, kind in self.signature.items()),
            "constants": constants.text,
            "attributes": listing(by_name(list(self.signature), self.attributes)).text,
            "options": listing(self._portable_options()).text,
        }
        name = self._own_name()
        if name is not None:
            parts["repr"] = name
        elif self.kernel.nameless:
            parts[NAMELESS] = taken.nameless_digest
        return KeyedState(parts, taken, constants)

    @property
    def last_state(self) -> KeyedState | None:
        """What the latest key of this variant was made from."""
        return self._states[-1] if self._states else None

    @property
    def state(self) -> KeyedState:
        state = self.last_state
        if state is None or not state.holds():
            state = self._take_state()
            self._states[:] = [state]
        return state

    @property
    def key_parts(self) -> dict[str, str]:
        return self.state.parts

    def with_options(self, changes: Mapping[str, Any]) -> "Variant":
        """Raises `ConfigFailure` for options that Triton refuses."""
        given = {**self.request.options, **changes}
        try:
            parsed = compiler_backend(self.target).parse_options(dict(given))
        except (AssertionError, ValueError, KeyError, TypeError) as error:
            raise ConfigFailure(FailureKind.COMPILE, f"bad compile option: {error}") from error
        return dataclasses.replace(
            self, options=parsed, request=dataclasses.replace(self.request, options=given)
        )

    def source(self) -> Any:
        """Triton's `ASTSource`."""
        make = self.kernel.source_type()
        return make(self.kernel.jit, dict(self.signature), dict(self.constants), dict(self.attributes))


# The native binder imports the Gluon modules on its first call. That belongs with the other imports.
mangle_type(0)
