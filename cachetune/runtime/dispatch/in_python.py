"""The dispatcher for AMD's GPUs, and for where the extension is not loaded. It follows the one in C."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from cachetune._torch import hide_from_dynamo
from cachetune.core import ConfigFailure, Guard
from cachetune.runtime.call import launch_grid
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.python_keys import IGNORED, Reader, reader_of
from cachetune.runtime.dispatch.routes import OnMiss, Route
from cachetune.runtime.dispatch.values import VALUE, Hold

_MOST_ROUTES = 16384

_Key = tuple[Reader, int, Hashable]
"""The reader, the current device, and what was read."""


class _Kept(NamedTuple):
    route: Route
    hold: Hold


class PythonDispatcher:
    """`roles` has every parameter's. Unless the kernel is `plain`, each route sets `owner.best_config`.

    `reason` says why it serves in place of the one in C.
    """

    def __init__(
        self,
        on_miss: OnMiss,
        owner: Any,
        plain: bool,
        roles: Mapping[str, int],
        positional: Sequence[str],
        reason: str,
    ) -> None:
        self.owner, self._on_miss, self.reason = owner, on_miss, reason
        self._has_config = owner is not None and not plain
        self._roles, self._positional = roles, positional
        self._readers: dict[Hashable, Reader] = {}
        self._table: dict[_Key, _Kept] = {}
        self._guards: tuple[Guard, ...] = ()

    def _reader(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: bool) -> Reader:
        of_keywords = {"stream": IGNORED, **self._roles} | ({} if bound else {"grid": IGNORED})
        roles = [self._roles[self._positional[place]] for place in range(len(args))]
        roles += [of_keywords.get(name, VALUE) for name in kwargs]
        return reader_of((*args, *kwargs.values()), roles)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object
    ) -> tuple[_Key | None, _Kept | None]:
        values = (*args, *kwargs.values())
        shape = (grid is None, *kwargs, *map(type, values))
        try:
            reader = self._readers.get(shape)
            if reader is None:
                reader = self._readers[shape] = self._reader(args, kwargs, grid is not None)
            key = (reader, native.current_device(), reader(*values))
            return key, self._table.get(key)
        except Exception:  # the slow way will meet the same, and can explain it
            return None, None

    @hide_from_dynamo
    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Any:
        """`grid` is `None` unless it came from `kernel[grid]`."""
        key, kept = self._find(args, kwargs, grid)
        if kept is not None and kept.hold():
            if self._has_config:
                self.owner.best_config = kept.route.config
            result = kept.route.target(args, kwargs, grid)
            if result is not NotImplemented:
                return result
        result, route = self._on_miss(args, kwargs, grid)
        # The process's first launch is keyed before the current device can be read.
        if route is not None and key is not None and key[1] == native.current_device():
            if len(self._table) >= _MOST_ROUTES:
                self._table.clear()
                self._readers.clear()
            self._table[key] = _Kept(route, native.checker((*self._guards, *route.guards)))
        return result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(args, kwargs, None)

    def bind(self, grid: Any, /) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.dispatch(args, kwargs, grid)

    def rehearse(self, /, **kwargs: Any) -> Any:
        kept = self._find((), kwargs, None)[1]
        if kept is not None and kept.hold():
            try:
                launch_grid(kwargs["grid"], kept.route.constants | kwargs)
            except ConfigFailure:
                return NotImplemented
            return kept.route.result
        return self._on_miss((), {**kwargs, "warmup": True}, None)[0]

    def reset(self, guards: tuple[Guard, ...], /) -> None:
        self._guards = guards
        self._table = {}

    def __deepcopy__(self, memo: object) -> "PythonDispatcher":
        return self
