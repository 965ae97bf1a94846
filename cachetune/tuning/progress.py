"""What users hear of searches: one display for the whole program, and a warning when they keep coming."""

import collections
import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Collection
from typing import Any

from cachetune.compiler import capacity
from cachetune.core import FailureKind, Key, events, log, process, settings
from cachetune.core.log import printable

QUIET_SECONDS = 1.0
_FLICKER_SECONDS = 0.1
_GAP_SECONDS = 10.0
"""A spell ends after this long without a search, unless more are expected."""
_LISTED_FAILURES = 8
CHURN_LIMIT = 16
"""Searches for this many values of one unbucketed argument bring a warning."""

narrators: list[object] = []
"""While something else reports searches, such as the compile log, it puts itself here."""


def title(search: events.SearchStarted) -> str:
    values = ", ".join(f"{name}={text}" for name, text in search.key_values.items())
    return printable(f"{search.kernel} ({values})" if values else search.kernel)


def _outcome(finished: events.SearchFinished) -> str:
    if finished.winner is None:
        return f"tuning {title(finished.started)} stopped after {finished.seconds:.1f} s: {finished.error}"
    took = "" if finished.winner_ms is None else f", {finished.winner_ms * 1000:.1f} us"
    return f"tuned {title(finished.started)} in {finished.seconds:.1f} s: {printable(finished.winner)}{took}"


def _report_failures(finished: events.SearchFinished) -> None:
    lines = []
    for name, failure in finished.failures.items():
        reason = printable(failure.summary)
        if failure.kind is FailureKind.MISMATCH:
            log.say(logging.WARNING, f"{title(finished.started)}: rejected [{printable(name)}]: {reason}")
        else:
            lines.append(f"\n  [{printable(name)}] {failure.kind}: {reason}")
    if lines:
        more = f"\n  and {len(lines) - _LISTED_FAILURES} more: see `cachetune show`"
        listed = "".join(lines[:_LISTED_FAILURES]) + (more if len(lines) > _LISTED_FAILURES else "")
        kernel = printable(finished.started.kernel)
        log.once(
            (kernel, hash(listed)), f"{kernel}: {len(lines)} config(s) cannot run:{listed}", logging.INFO
        )


def is_terminal() -> bool:
    """Whether a bar can be drawn. A daemon may have no stderr, or a closed one."""
    return sys.stderr is not None and not getattr(sys.stderr, "closed", False) and sys.stderr.isatty()


class _Display:
    """One for all kernels. Searches that follow one another closely make a spell, whose kernels it counts.

    Its bar is drawn only during a search, so that it never erases what the program prints.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.expected: set[str] = set()
        self._timers: dict[events.SearchStarted, threading.Timer | None] = {}
        self._announced: set[events.SearchStarted] = set()
        self._done = 0
        self._doing = ""
        self._spell_seconds = 0.0
        self._last_end = self._last_drawn = -math.inf
        self._bar: Any = None

    def _total(self) -> int:
        return self._done + len(self.expected | {search.digest for search in self._timers})

    def _status(self) -> str:
        # Imported here because it loads Triton, which the compile log can do without.
        from cachetune.compiler.compiles import compiles

        left, seconds = compiles().backlog(capacity.worker_count(settings.current()))
        rest = f", {left} compile(s) left, about {math.ceil(seconds)} s" if left else ""
        return f"{self._done} of {self._total()} kernels done{rest}"

    def start(self, search: events.SearchStarted) -> None:
        if narrators or not log.enabled(logging.INFO):
            return
        with self._lock:
            if not (self._timers or self.expected) and time.monotonic() > self._last_end + _GAP_SECONDS:
                self._done, self._spell_seconds = 0, 0.0
            self._timers[search] = None
            if log.enabled(logging.DEBUG):
                self._announce(search)
                return
            quiet = QUIET_SECONDS - self._spell_seconds * is_terminal()
            self._timers[search] = timer = threading.Timer(max(quiet, _FLICKER_SECONDS), self._show, [search])
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # the process may have no more threads
                timer.start()

    def _announce(self, search: events.SearchStarted) -> None:
        self._announced.add(search)
        log.say(logging.INFO, f"tuning {title(search)}: {search.candidates} configs{self._postscript()}")

    def _postscript(self) -> str:
        return f" ({self._status()})" if self._total() > 1 else ""

    def _show(self, search: events.SearchStarted) -> None:
        with self._lock:
            if search not in self._timers:
                return
            if not is_terminal():
                self._announce(search)
                return
            self._bar = self._bar or _new_bar()
            self._draw()
            self._bar.start()

    def _draw(self) -> None:
        self._last_drawn = time.monotonic()
        [task] = self._bar.task_ids
        self._bar.update(
            task, description=self._status(), completed=self._done, total=self._total(), doing=self._doing
        )

    def advance(self, step: events.SearchAdvanced) -> None:
        with self._lock:
            doing, self._doing = self._doing, f"{step.phase} {title(step.started)}"
            is_due = doing != self._doing or time.monotonic() > self._last_drawn + _FLICKER_SECONDS
            if self._bar is not None and is_due:
                self._draw()

    def finish(self, finished: events.SearchFinished) -> None:
        with self._lock:
            if finished.started in self._timers:
                self._end(finished)
        _report_failures(finished)

    def _end(self, finished: events.SearchFinished) -> None:
        search = finished.started
        timer = self._timers.pop(search)
        if timer is not None:
            timer.cancel()
        if finished.winner is not None:
            self._done += 1
            self.expected.discard(search.digest)
        self._spell_seconds += finished.seconds
        self._last_end = time.monotonic()
        was_shown = search in self._announced or (self._bar is not None and finished.seconds > QUIET_SECONDS)
        self._announced.discard(search)
        if self._bar is not None and not self._timers:
            self._bar.stop()
            self._bar = None
        if was_shown:
            log.say(logging.INFO, _outcome(finished))


def _new_bar() -> Any:
    from rich import console, progress, table

    bar = progress.Progress(
        progress.TextColumn("cachetune: {task.description}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.TextColumn(
            "{task.fields[doing]}", markup=False, table_column=table.Column(no_wrap=True, ratio=1)
        ),
        console=console.Console(stderr=True),
        transient=True,
        expand=True,
        redirect_stdout=False,
    )
    bar.add_task("", doing="")
    return bar


_display = process.Part(_Display)


def expect_no_search(digest: str) -> None:
    _display().expected.discard(digest)


def listen(event: events.Event) -> None:
    if isinstance(event, events.SearchExpected):
        _display().expected.add(event.digest)
    elif isinstance(event, events.SearchStarted):
        _display().start(event)
    elif isinstance(event, events.SearchAdvanced):
        _display().advance(event)
    elif isinstance(event, events.SearchFinished):
        _display().finish(event)


class ChurnWatch:
    def __init__(self, kernel: str, names: Collection[str]) -> None:
        self._kernel, self._names = kernel, names
        self._seen: dict[str, set[str]] = collections.defaultdict(set)

    def note(self, key: Key) -> None:
        """Count a search."""
        for name, text in key.values.items():
            if name in self._names:
                self._seen[name].add(text)
                if len(self._seen[name]) >= CHURN_LIMIT:
                    self._names = ()
                    log.once(
                        self,
                        f"{self._kernel} has been tuned for {CHURN_LIMIT} values of {name!r}, and each new "
                        f"one costs a search. Let nearby sizes share a winner with "
                        f"buckets={{{name!r}: 'pow2'}}",
                    )
