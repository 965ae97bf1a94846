"""Puts what Triton does by itself on the event stream: its compiles, its tuner's searches, its launches.

Each of `compiles`, `searches` and `launches` is a context manager. Outside them Triton is untouched.
"""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from triton import knobs
from triton.compiler import compiler
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.autotuner import Autotuner, Config

from cachetune._triton import hooks, listeners, loaded
from cachetune._triton.kernel import by_name
from cachetune.core import Failure, FailureKind, events
from cachetune.core.errors import root_cause
from cachetune.core.patching import Method, Shared, wrapped


@dataclasses.dataclass(frozen=True)
class TritonLaunched(events.LaunchEvent):
    """Triton itself is launching a kernel."""

    compiled: compiler.CompiledKernel
    values: Sequence[object]
    trial: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.looked_up: Any = None
        """The source that `triton.compile` last looked for in its cache."""
        self.started: events.CompileStarted | None = None
        self.pruned: tuple[int, int] = (0, 0)
        """The tuner that pruned last, and how many configs that left."""
        self.searches: dict[int, _StockSearch] = {}
        self.trial_depth = 0


_thread = _Thread()


def _described(source: Any, options: Mapping[str, Any]) -> events.CompileStarted:
    constants = by_name(source.fn.arg_names, source.constants) if hasattr(source, "constants") else {}
    return events.CompileStarted(source.name, source.signature, constants, options)


def _cache_key(previous: Method, source: Any, *args: Any, **kwargs: Any) -> Any:
    _thread.looked_up, _thread.started = source, None
    return previous(source, *args, **kwargs)


def _make_ir(previous: Method, source: Any, target: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
    """The front end follows a look-up only on a miss. Others run it too, but compile nothing."""
    if _thread.looked_up is not source:
        return previous(source, target, options, *args, **kwargs)
    started, clock = _described(source, vars(options)), time.perf_counter()
    _thread.looked_up, _thread.started = None, started
    events.emit(started)
    try:
        return previous(source, target, options, *args, **kwargs)
    except Exception as error:
        failure = Failure(FailureKind.FRONT_END, summary(error))
        events.emit(events.CompileFinished(started, (time.perf_counter() - clock) * 1000, failure))
        raise


def _compiled(previous: Method, **report: Any) -> None:
    started, _thread.looked_up, _thread.started = _thread.started, None, None
    if not (report["cache_hit"] or getattr(listeners.relaying, "compile", False)):
        started = started or _described(report["src"], report["metadata"])
        events.emit(events.CompileFinished(started, report["times"].total / 1000))
    previous(**report)


def summary(error: BaseException) -> str:
    """An error in one line. Triton's compile errors quote source first and give the cause last."""
    error = root_cause(error)
    cause = str(error).strip().rpartition("\n")[2].strip()
    return f"{type(error).__name__}: {cause}".removesuffix(": ")


def _watch_compiles(stack: contextlib.ExitStack) -> None:
    stack.enter_context(wrapped(knobs.compilation, "listener", _compiled))
    stack.enter_context(wrapped(compiler, "get_cache_key", _cache_key))
    for source in (compiler.ASTSource, compiler.IRSource, GluonASTSource):
        stack.enter_context(wrapped(source, "make_ir", _make_ir))


class _StockSearch:
    """Triton's tuner has no method for a search, so one is pieced together from its trials."""

    def __init__(self, tuner: Autotuner, given: Mapping[str, Any]) -> None:
        self._slot, self._clock = id(tuner), time.perf_counter()
        pruner, left = _thread.pruned
        values = {name: str(given[name]) for name in tuner.keys or () if name in given}
        count = left if pruner == self._slot else len(tuner.configs)
        self._started = events.SearchStarted(tuner.base_fn.__name__, values, count)
        self._times: list[tuple[float, Any]] = []
        _thread.searches[self._slot] = self
        events.emit(self._started)

    def add(self, config: Config, timing: Any) -> None:
        self._times.append((float(timing[0] if isinstance(timing, Sequence) else timing), config))
        if len(self._times) >= self._started.candidates:
            self.finish()

    def finish(self, error: str | None = None) -> None:
        if _thread.searches.pop(self._slot, None) is None:
            return
        seconds = time.perf_counter() - self._clock
        ms, config = min(self._times, key=lambda pair: pair[0], default=(math.inf, None))
        if error is not None or ms == math.inf:
            events.emit(events.SearchFinished(self._started, seconds, error=error or "no config could run"))
        else:
            events.emit(events.SearchFinished(self._started, seconds, config_text(config), ms))


def config_text(config: Config) -> str:
    settings = config.all_kwargs().items()
    return ", ".join(f"{name}={value}" for name, value in settings if (name, value) != ("num_ctas", 1))


def _prune(previous: Method, tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
    if unfinished := _thread.searches.get(id(tuner)):
        unfinished.finish()
    left = previous(tuner, *args, **kwargs)
    _thread.pruned = (id(tuner), len(left)) if isinstance(left, Sequence) else (0, 0)
    return left


def _bench(previous: Method, tuner: Autotuner, /, *args: Any, config: Config, **kwargs: Any) -> Any:
    given = dict(zip(tuner.arg_names, args, strict=False), **kwargs)
    search = _thread.searches.get(id(tuner)) or _StockSearch(tuner, given)
    _thread.trial_depth += 1
    try:
        timing = previous(tuner, *args, config=config, **kwargs)
    except BaseException as error:
        search.finish(summary(error))
        raise
    finally:
        _thread.trial_depth -= 1
    search.add(config, timing)
    return timing


def in_trial() -> bool:
    """Whether Triton's tuner is timing a config in this thread. Known only within `searches`."""
    return _thread.trial_depth > 0


def _watch_searches(stack: contextlib.ExitStack) -> None:
    stack.enter_context(wrapped(Autotuner, "prune_configs", _prune))
    stack.enter_context(wrapped(Autotuner, "_bench", _bench))


def _launching(previous: Method, compiled: Any, grid: Any, stream: Any, *values: Any) -> Any:
    """Every launch through Triton asks for its metadata first, and passes all arguments to that."""
    metadata = previous(compiled, grid, stream, *values)
    announced = vars(loaded.announced).pop("kernel", None)
    if compiled is not announced or not hooks.launch_hooks_active():  # cachetune asks only for the hooks
        events.emit(TritonLaunched(compiled, values, trial=in_trial()))
    return metadata


def _end_searches(event: events.Event) -> None:
    """A real launch ends the search of a subclass that timed fewer configs than it pruned to."""
    if isinstance(event, events.LaunchEvent) and not in_trial():
        for search in list(_thread.searches.values()):
            search.finish()


def _watch_launches(stack: contextlib.ExitStack) -> None:
    stack.enter_context(searches)
    stack.callback(events.subscribe(_end_searches, launches=True))
    stack.enter_context(wrapped(compiler.CompiledKernel, "launch_metadata", _launching))


compiles = Shared(_watch_compiles)
searches = Shared(_watch_searches)
launches = Shared(_watch_launches)
