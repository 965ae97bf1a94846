"""One stream of typed events, for progress, logs, dumps and recording.

Listeners are called in the thread where the event happens, which for `CompileFinished` may be a
thread of the compile pool.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cachetune.core import log
from cachetune.core.records import Failure


@dataclasses.dataclass(frozen=True, eq=False)
class CompileStarted:
    """No cache had this variant, and its compile is about to start."""

    kernel: str
    signature: Mapping[str, Any]
    constants: Mapping[str, Any]
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class CompileFinished:
    started: CompileStarted
    ms: float
    failure: Failure | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class SearchStarted:
    kernel: str
    key_values: Mapping[str, str]
    candidates: int


@dataclasses.dataclass(frozen=True)
class SearchAdvanced:
    started: SearchStarted
    phase: str
    """`compiling` or `timing`."""
    done: int
    total: int


@dataclasses.dataclass(frozen=True)
class SearchFinished:
    """Exactly one follows each `SearchStarted`, with either a winner or an error."""

    started: SearchStarted
    seconds: float
    winner: str | None = None
    winner_ms: float | None = None
    error: str | None = None
    failures: Mapping[str, Failure] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Called:
    """A tuned kernel was called. Sent only to listeners that asked for launches."""

    tuner: Any
    call: Any
    candidates: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Launched:
    """A variant is being launched. Sent only to listeners that asked for launches."""

    program: Any
    values: Mapping[str, Any]
    trial: bool


@dataclasses.dataclass(frozen=True)
class TritonLaunched:
    """Triton itself is launching a `CompiledKernel`. Sent, while Triton is watched, like `Launched`."""

    compiled: Any
    values: Sequence[Any]
    trial: bool


LaunchEvent = Called | Launched | TritonLaunched
Event = CompileStarted | CompileFinished | SearchStarted | SearchAdvanced | SearchFinished | LaunchEvent
Listener = Callable[[Event], None]

listeners: list[Listener] = []
launch_listeners: list[Listener] = []
"""While this is not empty, every launch leaves the C dispatcher and goes through Python."""


def subscribe(listener: Listener, *, launches: bool = False) -> Callable[[], None]:
    """Start calling `listener`, and return the function that stops it."""
    lists = [listeners, launch_listeners] if launches else [listeners]
    for audience in lists:
        audience.append(listener)

    def unsubscribe() -> None:
        for audience in lists:
            with contextlib.suppress(ValueError):
                audience.remove(listener)

    return unsubscribe


def emit(event: Event) -> None:
    for listener in tuple(launch_listeners if isinstance(event, LaunchEvent) else listeners):
        try:
            listener(event)
        except Exception as error:  # an observer must not fail the call that it observes
            log.once(("listener", id(listener)), f"the listener {listener!r} failed: {error!r}")
