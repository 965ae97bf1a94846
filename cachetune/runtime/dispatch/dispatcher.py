"""Makes a kernel's dispatcher: in C, or, where the extension was not built, one that always asks Python."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from cachetune._triton.fingerprint import UNRESOLVED, describe
from cachetune._triton.kernel import Parameter
from cachetune._triton.loaded import CompiledKernel
from cachetune.core import Guard
from cachetune.runtime.binder import Binder
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import native

# Mirrored in dispatch.h.
_RUNTIME, _VALUE, _ONE, _ALIGNMENT = 1, 2, 4, 8
_MAX_PARAMETERS = 192


class Route(NamedTuple):
    """What to do with every later call that has the same key."""

    target: object
    """The extension's `Function`, or a callable that takes `(args, kwargs, grid)` and launches."""
    result: CompiledKernel | None
    config: Config
    constants: dict[str, Any]
    """What a callable grid is given beside the call's own arguments."""
    guards: tuple[Guard, ...]


Reply = tuple[CompiledKernel | None, Route | None]
"""What the call returns, and the route for later ones like it."""
OnMiss = Callable[[tuple[Any, ...], dict[str, Any], object], Reply]


class Dispatcher(Protocol):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def bind(self, grid: Any, /) -> Callable[..., Any]: ...
    def reset(self, guards: tuple[Guard, ...], /) -> None: ...


class _PythonDispatcher:
    def __init__(self, on_miss: OnMiss) -> None:
        self._on_miss = on_miss

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_miss(args, kwargs, None)[0]

    def bind(self, grid: Any, /) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._on_miss(args, kwargs, grid)[0]

    def reset(self, guards: tuple[Guard, ...], /) -> None:
        """There is no table to drop."""

    def __deepcopy__(self, memo: object) -> "_PythonDispatcher":
        return self


def _key_text(value: Any, by_value: bool) -> str | None:
    """For a value that the extension cannot read: what about it selects a winner or a binary."""
    if by_value:
        text = describe(value)
        return None if UNRESOLVED in text else f"{type(value).__name__} {text}"
    if isinstance(value, tuple):
        return repr([_key_text(item, by_value) for item in value])
    # Such a call is launched from Python, which specialises it again. Only the winner's key matters here.
    holder = value if hasattr(value, "dtype") else getattr(value, "base", None)
    return f"{type(value).__name__} {getattr(holder, 'dtype', '')} {getattr(holder, 'device', '')}"


def _role(parameter: Parameter, by_value: bool, always_specialized: bool) -> int:
    if parameter.constexpr:
        return _VALUE
    role = _RUNTIME
    if by_value:
        role |= _VALUE
    if always_specialized or parameter.specialized:
        role |= _ONE
    if always_specialized or parameter.aligned:
        role |= _ALIGNMENT
    return role


def make_dispatcher(binder: Binder, on_miss: OnMiss, by_value: Collection[str], owner: object) -> Dispatcher:
    """Calls share a route if they agree in Triton's specialization, constexprs, options and `by_value`.

    Unless `owner` is `None`, each route that is taken sets its `best_config`.
    """
    parameters = binder.kernel.parameters
    if native.extension is None or len(parameters) > _MAX_PARAMETERS:
        return _PythonDispatcher(on_miss)
    names, has_meta = tuple(parameters), binder.promised is not None
    exact = {*by_value, *(binder.promised or ())}
    roles = bytes(_role(parameters[name], name in exact, has_meta) for name in names)
    order = bytes(map(names.index, binder.positional()))
    defaults = dict(binder.defaults)
    return native.extension.Dispatcher(on_miss, _key_text, owner, names, roles, order, defaults)
