"""The targets of routes that need more than the driver: Python's own launch, or a hook and heuristics."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from cachetune._torch import hide_from_dynamo
from cachetune._triton.autotuner import Layer, is_plain, run_heuristics
from cachetune._triton.loaded import CompiledKernel
from cachetune.core import ConfigFailure
from cachetune.runtime.backends.base import Repeater
from cachetune.runtime.call import checked_stream, launch_grid
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch.in_python import PythonDispatcher
from cachetune.runtime.dispatch.routes import Dispatcher

_UNCHANGING = frozenset({bool, int, str, type(None)})
_MOST_OUTCOMES = 64


@dataclasses.dataclass(frozen=True, slots=True)
class Repeat:
    """Launches a program again from Python. The dispatcher has seen that the call is like the first."""

    launch: Repeater
    result: CompiledKernel | None
    positional: tuple[str, ...]
    named: tuple[str, ...]
    values: dict[str, Any]
    """Every parameter, in order, with `None` for those that the call brings."""
    options: dict[str, Any]
    """What a callable grid is given beside them."""
    before: Callable[[dict[str, Any]], None] | None
    count: Callable[[], object]

    @hide_from_dynamo
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Any:
        values = self.values.copy()
        if args:
            values.update(zip(self.positional, args))  # noqa: B905
        for name in self.named:
            values[name] = kwargs[name]
        stream = checked_stream(kwargs["stream"]) if "stream" in kwargs and "stream" not in values else None
        if grid is None:
            grid = kwargs.get("grid")
        try:
            sizes = launch_grid(grid, self.options | values if self.options else values.copy())
        except (ConfigFailure, ValueError):  # the binder decides what such a grid means
            return NotImplemented
        try:
            if self.before is not None:
                self.before(values)
            self.launch(sizes, stream, values)
        except ConfigFailure:
            return NotImplemented
        self.count()
        return self.result


class Prepared(NamedTuple):
    """Runs a config's hook and the heuristics, and gives every value to `inner` by name.

    The dispatcher in C does not call `run`, but does the same with its fields: see heuristics.c.
    """

    positional: tuple[str, ...]
    config: Config
    supplied: dict[str, Any]
    """The config's values."""
    hook: Callable[[dict[str, Any]], object] | None
    rehearses: bool
    """Whether to make sure that the config can run before its hook has any effect."""
    layers: tuple[Layer, ...]
    inner: Dispatcher
    unedited: Callable[[], bool]
    """Whether `supplied` still has the config's values, which its hook may change."""
    defaults: dict[str, Any]
    fitting: set[Hashable]
    """The heuristics' values with which the config is known to have a binary that can run."""

    def _can_run(self, known: dict[str, Any]) -> bool:
        """The route's key and the heuristics' values settle the binary."""
        if self.layers:
            known = known.copy()
            derived: dict[str, Any] = {}
            for layer in self.layers:
                run_heuristics(layer, known, derived)
            kinds = tuple(map(type, derived.values()))
            outcome = (kinds, *derived.values()) if _UNCHANGING.issuperset(kinds) else None
            if outcome not in self.fitting:
                return self._rehearse(known, outcome)
        try:
            launch_grid(known["grid"], self.defaults | known)
        except ConfigFailure:
            return False
        return True

    def _rehearse(self, known: dict[str, Any], outcome: Hashable) -> bool:
        if self.inner.rehearse(**known) is NotImplemented:
            return False
        if outcome is not None and len(self.fitting) < _MOST_OUTCOMES:
            self.fitting.add(outcome)
        return True

    @hide_from_dynamo
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Any:
        positional, config, supplied, hook, rehearses, layers, inner, unedited, _, _ = self
        known = dict(zip(positional, args), grid=grid, warmup=False)  # noqa: B905
        known |= kwargs
        known |= supplied
        stream = known.pop("stream", None)
        if hook is not None:
            if rehearses and not self._can_run(known):
                return NotImplemented
            hook(known.copy())
            if not unedited():
                known.update(config.all_kwargs())
        for layer in layers:
            run_heuristics(layer, known, known)
        if stream is not None:
            known["stream"] = stream
        return inner.dispatch((), known, None) if type(inner) is PythonDispatcher else inner(**known)

    @property
    def target(self) -> Any:
        if not is_plain(self.config):
            return self._asking
        return self.run if type(self.inner) is PythonDispatcher else self

    def _asking(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Any:
        """The target for a config whose values no guard can watch."""
        supplied = self.config.all_kwargs()
        if supplied.keys() != self.supplied.keys():
            return NotImplemented
        return self._replace(supplied=supplied, fitting=set()).run(args, kwargs, grid)
