"""What `precompile`, `tune` and `check` did, as it happens."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator

from cachetune.core import log
from cachetune.tuning.progress import is_terminal

_FAILURES_KEPT = 1000
_LINE_SECONDS = 10.0


@dataclasses.dataclass
class Report:
    advance: Callable[[int], None] = lambda steps: None
    """Told of progress, in the unit that `reporting` was given."""
    warn: Callable[[str], None] = lambda message: None
    """Told of each problem."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    problems: list[str] = dataclasses.field(default_factory=list)
    """Work that was asked for and is not done."""
    failures: list[str] = dataclasses.field(default_factory=list)
    """The first configs that do not compile. A search leaves those out, so they are no problem."""

    def problem(self, label: str, reason: str) -> None:
        self.problems.append(message := f"{label}: {reason}")
        self.warn(message)

    def add(self, other: "Report") -> None:
        self.counts.update(other.counts)
        self.problems += other.problems
        self.failures += other.failures

    def failure(self, label: str, reason: str) -> None:
        if len(self.failures) < _FAILURES_KEPT:
            self.failures.append(f"{label}: {reason}")


@contextlib.contextmanager
def reporting(noun: str, steps: int, warn: Callable[[str], None]) -> Iterator[Report]:
    """A bar on a terminal, and elsewhere a line every few seconds."""
    if is_terminal() and log.enabled(logging.INFO):
        from rich import console, progress

        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), noun, progress.TimeElapsedColumn())
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task(noun, total=steps)
            yield Report(lambda count: bar.advance(task, count), warn)
        return
    done, said = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, said
        done += count
        if time.monotonic() - said >= _LINE_SECONDS:
            said = time.monotonic()
            log.say(logging.INFO, f"{done} {noun} done, of {steps}")

    yield Report(advance, warn)
