"""Makes a kernel's dispatcher: in C, or, where the extension was not built, one that always asks Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cachetune._triton.fingerprint import UNRESOLVED, describe
from cachetune._triton.kernel import Kernel
from cachetune.core.guards import Guard
from cachetune.runtime.dispatch import native

# Mirrored in dispatch.h.
_RUNTIME, _VALUE, _ONE, _ALIGNMENT = 1, 2, 4, 8
_MAX_PARAMETERS = 192


class Entry(NamedTuple):
    """What to do with every later call that has the same key."""

    target: Any
    """The extension's `Function`, or a callable that takes `(args, kwargs, grid)` and launches."""
    result: Any
    config: Any
    constants: dict[str, Any]
    """What a callable grid is given beside the call's own arguments."""
    guards: tuple[Guard, ...]


SlowPath = Callable[[tuple[Any, ...], dict[str, Any], Any], tuple[Any, Entry | None]]


class Dispatcher(Protocol):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def bind(self, grid: Any, /) -> Callable[..., Any]: ...
    def reset(self, guards: tuple[Guard, ...], /) -> None: ...


class _PythonDispatcher:
    def __init__(self, slow: SlowPath) -> None:
        self._slow = slow

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._slow(args, kwargs, grid)[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._slow(args, kwargs, None)[0]

    def bind(self, grid: Any, /) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def reset(self, guards: tuple[Guard, ...], /) -> None:
        """There is no table to drop."""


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


def _role(parameter: Any, by_value: bool, always_specialize: bool) -> int:
    if parameter.is_constexpr:
        return _VALUE
    role = _RUNTIME | (_VALUE if by_value else 0)
    if always_specialize or not parameter.do_not_specialize:
        role |= _ONE | (
            _ALIGNMENT if always_specialize or not parameter.do_not_specialize_on_alignment else 0
        )
    return role


def make_dispatcher(
    kernel: Kernel,
    slow: SlowPath,
    *,
    positional: Sequence[str],
    defaults: Mapping[str, Any],
    by_value: Collection[str],
    always_specialize: bool,
    published: dict[str, Any],
) -> Dispatcher:
    """Each launch writes its config to `published["best_config"]`.

    Calls share an entry if they agree in Triton's specialization, in their constexprs and options,
    and in the values of the parameters in `by_value`.
    """
    names = tuple(kernel.parameters)
    if native.extension is None or len(names) > _MAX_PARAMETERS:
        return _PythonDispatcher(slow)
    roles = bytes(_role(p, p.name in by_value, always_specialize) for p in kernel.jit.params)
    order = bytes(map(names.index, positional))
    return native.extension.Dispatcher(slow, _key_text, published, names, roles, order, dict(defaults))
