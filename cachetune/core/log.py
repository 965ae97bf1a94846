"""What cachetune says on stderr, through the `cachetune` logger.

Warnings are log records and not `warnings.warn`, so that `-W error` cannot turn a cache fault
into a failed call.
"""

import contextlib
import logging
import sys
from collections.abc import Hashable, Sequence

from cachetune.core import settings

logger = logging.getLogger("cachetune")
_said: dict[Hashable, object] = {}
_MOST_TOPICS = 1024


def enabled(level: int) -> bool:
    """Whether the `log` setting lets messages of this level through."""
    return bool(level >= getattr(logging, settings.current().log.upper()))


def to_stderr(text: str) -> None:
    """A stderr that is closed, full or no longer read is no reason to fail."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()


def say(level: int, message: str) -> None:
    """Hand a message to the program's logging handlers, or to stderr where it has none."""
    if not enabled(level) or (logger.level and level < logger.level):
        return
    if logger.hasHandlers():
        logger.handle(logger.makeRecord(logger.name, level, "", 0, "cachetune: %s", (message,), None))
    else:
        to_stderr(f"cachetune: {message}\n")


def once(topic: Hashable, message: str, level: int = logging.WARNING) -> None:
    """Say something the first time that `topic` comes up in this process. Old topics are forgotten."""
    first = object()
    if len(_said) >= _MOST_TOPICS and topic not in _said:
        for old in list(_said)[: _MOST_TOPICS // 2]:
            _said.pop(old, None)
    if _said.setdefault(topic, first) is first:
        say(level, message)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot steer a terminal or break a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def columns(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """The rows as lines, with their cells aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
