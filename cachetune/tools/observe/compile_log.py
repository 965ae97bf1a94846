"""Says what is compiling and what is being tuned, for every Triton kernel in the process."""

import contextlib
import dataclasses
import functools
import logging
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from cachetune.core import events
from cachetune.core.log import printable
from cachetune.tuning import progress

logger = logging.getLogger("cachetune.compile")

_SIZE_NAME = re.compile(r"(?i:.*(block|size|tile|group|split|dim).*)|B?[A-Z][A-Z0-9]?")

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Stderr(logging.Handler):
    """Writes to the present stderr, unless a handler of the program's is going to."""

    def _is_covered(self, record: logging.LogRecord) -> bool:
        source: logging.Logger | None = logger
        while source is not None:
            hearing = [handler for handler in source.handlers if handler.level <= record.levelno]
            if any(getattr(handler, "stream", None) is sys.stderr for handler in hearing):
                return True
            source = source.parent if source.propagate else None
        return False

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not fail a compile
            if sys.stderr is not None and not self._is_covered(record):
                sys.stderr.write(self.format(record) + "\n")
                sys.stderr.flush()


def _say(message: str, level: int = logging.INFO) -> None:
    if _installed:
        logger.log(level, "cachetune: %s", printable(message))


def _pointer_dtypes(kind: Any) -> Iterator[str]:
    if isinstance(kind, tuple):
        for item in kind:
            yield from _pointer_dtypes(item)
    elif found := re.match(r"(?:\*k?|tensordesc\w*<)(\w+)", str(kind)):
        yield found[1]


def _typed_name(compile_: events.CompileStarted) -> str:
    return f"{compile_.kernel}({', '.join(_pointer_dtypes(tuple(compile_.signature.values())))})"


def _variant_text(compile_: events.CompileStarted) -> str:
    constants = {name: getattr(value, "value", value) for name, value in compile_.constants.items()}
    sizes = {name: value for name, value in constants.items() if _SIZE_NAME.fullmatch(name)}
    shown = {name: value for name, value in sizes.items() if type(value) is int}
    options = compile_.options
    shown |= {name: options[name] for name in ("num_warps", "num_stages") if name in options}
    return " ".join([_typed_name(compile_), *(f"{name}={value}" for name, value in shown.items())])


@dataclasses.dataclass
class _Search:
    """Gives one start line and one finish line. The compiles between them are only counted."""

    title: str
    event: events.SearchStarted | None = None
    """`None` for a search of the user's own."""
    announced: bool = False
    compiles: list[str] = dataclasses.field(default_factory=list)

    def announce(self, kernel: str | None = None) -> None:
        if not self.announced:
            self.announced, self.title = True, kernel or self.title
            _say(f"tuning {self.title}" + (f": {self.event.candidates} configs" if self.event else ""))

    def finish(self, seconds: float, winner: str | None, error: str | None) -> None:
        self.announce()
        spent = f"{seconds * 1000:.0f} ms"
        if self.compiles:
            spent += f" with {len(self.compiles)} compile(s) of {', '.join(dict.fromkeys(self.compiles))}"
        if error is not None:
            _say(f"tuning {self.title} failed after {spent}: {error}", logging.WARNING)
        else:
            _say(f"tuned {self.title} in {spent}" + ("" if winner is None else f": winner {winner}"))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.searches: list[_Search] = []


_thread = _Thread()
_in_searches: weakref.WeakSet[events.CompileStarted] = weakref.WeakSet()
_installed: list[contextlib.ExitStack] = []
_lock = threading.Lock()


def _compile_started(started: events.CompileStarted) -> None:
    for search in _thread.searches:
        search.announce(started.kernel)
        search.compiles.append(_typed_name(started))
        _in_searches.add(started)
    _say(f"compiling {started.kernel}", logging.DEBUG if _thread.searches else logging.INFO)


def _compile_finished(finished: events.CompileFinished) -> None:
    level = logging.DEBUG if finished.started in _in_searches else logging.INFO
    variant = _variant_text(finished.started)
    if finished.failure is None:
        _say(f"compiled {variant} in {finished.ms:.0f} ms", level)
    else:
        _say(f"{variant} failed to compile: {finished.failure.summary}", level)


def _search_finished(finished: events.SearchFinished) -> None:
    for search in [search for search in _thread.searches if search.event is finished.started]:
        _forget(search)
        took = "" if finished.winner_ms is None else f" ({finished.winner_ms * 1000:.1f} us)"
        search.finish(finished.seconds, f"{finished.winner}{took}", finished.error)


def _forget(search: _Search) -> None:
    _thread.searches = [other for other in _thread.searches if other is not search]


def _listen(event: events.Event) -> None:
    if isinstance(event, events.CompileStarted):
        _compile_started(event)
    elif isinstance(event, events.CompileFinished):
        _compile_finished(event)
    elif isinstance(event, events.SearchStarted):
        _thread.searches.append(search := _Search(progress.title(event), event))
        search.announce()
    elif isinstance(event, events.SearchFinished):
        _search_finished(event)


def _attach(stack: contextlib.ExitStack) -> None:
    from cachetune._triton import watching

    stack.enter_context(watching.compiles)
    stack.enter_context(watching.searches)
    stack.callback(events.subscribe(_listen))
    progress.narrators.append(logger)
    stack.callback(progress.narrators.remove, logger)
    logger.addHandler(handler := _Stderr())
    stack.callback(logger.removeHandler, handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        stack.callback(logger.setLevel, logging.NOTSET)


def install_triton_compilation_logger() -> bool:
    """Log compiles and searches to stderr. Gives `False` where Triton or its hooks are missing.

    It is safe to repeat, and a listener that Triton already has is still called. A cache hit gives no line. A
    kernel that is left to Triton and fails after the front end gives only the first of its two lines.
    """
    with _lock, contextlib.ExitStack() as stack:
        if not _installed:
            try:
                _attach(stack)
            except (ImportError, AttributeError):
                return False
            _installed.append(stack.pop_all())
    return True


def uninstall_triton_compilation_logger() -> None:
    """Stop the compile log, and give Triton's listener slot back to whoever had it."""
    with _lock:
        if _installed:
            _installed.pop().close()
            _thread.searches = [search for search in _thread.searches if search.event is None]


@dataclasses.dataclass
class OwnSearch:
    """What `compilation_tuning` gives."""

    winner: Any = None
    """A `triton.Config`, a dict or anything else that the finish line should show."""


def _winner_text(winner: Any) -> str | None:
    settings = winner.all_kwargs() if hasattr(winner, "all_kwargs") else winner
    if isinstance(settings, dict):
        return ", ".join(f"{name}={value}" for name, value in settings.items())
    return None if winner is None else str(winner)


@contextlib.contextmanager
def compilation_tuning(name: str | None = None) -> Iterator[OwnSearch]:
    """Log a block as one search. Without `name` it is called after the first kernel that it compiles."""
    search, own, clock = _Search(name or "kernel"), OwnSearch(), time.perf_counter()
    if name:
        search.announce()
    _thread.searches.append(search)
    try:
        yield own
    except BaseException as error:
        cause = str(error).strip().rpartition("\n")[2]
        search.finish(time.perf_counter() - clock, None, f"{type(error).__name__}: {cause}")
        raise
    else:
        search.finish(time.perf_counter() - clock, _winner_text(own.winner), None)
    finally:
        _forget(search)


def log_compilation_tuning(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Log each call of `function` as one search, whose winner is what it returns."""
    if not callable(function):
        raise TypeError(f"log_compilation_tuning decorates a function, not {function!r}")

    @functools.wraps(function)
    def logged(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with compilation_tuning(getattr(function, "__name__", None)) as search:
            search.winner = result = function(*args, **kwargs)
        return result

    return logged


def in_own_search() -> bool:
    """Whether this thread is inside `compilation_tuning`."""
    return any(search.event is None for search in _thread.searches)
