"""What users hear of searches: a bar or two lines for a slow one, and a warning when they keep coming."""

import collections
import contextlib
import logging
import sys
import threading
from collections.abc import Collection
from typing import Any

from cachetune.core import FailureKind, Key, events, log, process
from cachetune.core.log import printable

QUIET_SECONDS = 1.0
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
    time = "" if finished.winner_ms is None else f", {finished.winner_ms * 1000:.1f} us"
    return f"tuned {title(finished.started)} in {finished.seconds:.1f} s: {printable(finished.winner)}{time}"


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


class _Display:
    """Every search under way. One bar serves them all, as a terminal can show only one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._timers: dict[events.SearchStarted, threading.Timer] = {}
        self._latest: dict[events.SearchStarted, events.SearchAdvanced] = {}
        self._shown: dict[events.SearchStarted, Any] = {}
        self._bar: Any = None

    def start(self, search: events.SearchStarted) -> None:
        if narrators or not log.enabled(logging.INFO):
            return
        with self._lock:
            if log.enabled(logging.DEBUG):
                self._announce(search)
                return
            self._timers[search] = timer = threading.Timer(QUIET_SECONDS, self._show, [search])
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # the process may have no more threads
                timer.start()

    def _announce(self, search: events.SearchStarted) -> None:
        self._shown[search] = None
        log.say(logging.INFO, f"tuning {title(search)}: {search.candidates} configs")

    def _show(self, search: events.SearchStarted) -> None:
        with self._lock:
            if search not in self._timers:
                return
            if sys.stderr is None or getattr(sys.stderr, "closed", False) or not sys.stderr.isatty():
                self._announce(search)
                return
            self._bar = self._bar or _new_bar()
            task = self._bar.add_task(title(search), total=search.candidates, phase="compiling")
            self._shown[search] = task
            if search in self._latest:
                self.advance(self._latest[search])

    def advance(self, step: events.SearchAdvanced) -> None:
        with self._lock:
            self._latest[step.started] = step
            task = self._shown.get(step.started)
            if task is not None:
                done = step.total if step.phase == "timing" else step.done
                self._bar.update(task, completed=done, total=step.total, phase=step.phase)

    def finish(self, finished: events.SearchFinished) -> None:
        with self._lock:
            self._latest.pop(finished.started, None)
            timer = self._timers.pop(finished.started, None)
            if timer is not None:
                timer.cancel()
            if finished.started in self._shown:
                task = self._shown.pop(finished.started)
                if task is not None:
                    self._bar.remove_task(task)
                    if not self._bar.tasks:
                        self._bar.stop()
                        self._bar = None
                log.say(logging.INFO, _outcome(finished))
        _report_failures(finished)


def _new_bar() -> Any:
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("cachetune: {task.description}: {task.fields[phase]}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.start()
    return bar


_display = process.Part(_Display)


def listen(event: events.Event) -> None:
    if isinstance(event, events.SearchStarted):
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
