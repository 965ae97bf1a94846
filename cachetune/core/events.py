"""One stream of typed events, for progress, logs, dumps and recording.

Listeners are called in the thread where the event happens, which for `CompileFinished` may be a
thread of the compile pool.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from cachetune.core import log
from cachetune.core.records import Failure


class Event:
    """The base of all events."""


@dataclasses.dataclass(frozen=True, eq=False)
class CompileStarted(Event):
    """No cache had this variant, and its compile is about to start."""

    kernel: str
    signature: Mapping[str, object]
    constants: Mapping[str, object]
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class CompileFinished(Event):
    started: CompileStarted
    ms: float
    failure: Failure | None = None


@dataclasses.dataclass(frozen=True)
class SearchExpected(Event):
    """A prepared call will need a search of the key with this digest."""

    digest: str


@dataclasses.dataclass(frozen=True, eq=False)
class SearchStarted(Event):
    kernel: str
    key_values: Mapping[str, str]
    candidates: int
    digest: str = ""
    """Of the key."""


@dataclasses.dataclass(frozen=True)
class SearchAdvanced(Event):
    started: SearchStarted
    phase: Literal["compiling", "timing"]


@dataclasses.dataclass(frozen=True)
class SearchFinished(Event):
    """Exactly one follows each `SearchStarted`, with either a winner or an error."""

    started: SearchStarted
    seconds: float
    winner: str | None = None
    winner_ms: float | None = None
    error: str | None = None
    failures: Mapping[str, Failure] = dataclasses.field(default_factory=dict)
    """Those that the search found itself. The crash log has warned of the configs that it barred."""


class LaunchEvent(Event):
    """Sent only to listeners that asked for launches. Each layer defines those that carry its types."""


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
