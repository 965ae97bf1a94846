"""Times a manifest's calls again, and holds them against a table. It stores no winner."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from cachetune._triton.fingerprint import describe
from cachetune.core import ConfigFailure, Key, NoViableConfigError, Tuning
from cachetune.core.keys import VALUE_PREFIX
from cachetune.runner.candidate import survivors
from cachetune.runner.crash_log import CrashLog
from cachetune.store.tables.entry import Entry, as_text
from cachetune.tools.manifest.calls import Calls, MadeUp
from cachetune.tools.manifest.manifest import TUNED, Line, Unusable
from cachetune.tuning import lookup, tables
from cachetune.tuning.problem import Problem
from cachetune.tuning.search import Search

ROUNDS = 5
"""A call fails only if it does in this many races. Interference adds time, and seldom lasts."""
_PAUSE_SECONDS = 0.1
_RIVALS = 2
_TICK_US = 0.5
"""The clock cannot tell smaller differences."""

OK, UNLISTED, UNTIMED = "ok", "unlisted", "untimed"
SLOWER, BEATEN, UNUSABLE, SKIPPED = "slower", "beaten", "unusable", "skipped"


@dataclasses.dataclass(frozen=True)
class Finding:
    call: str
    """The manifest's line."""
    kernel: str
    status: str
    reason: str = ""
    key: dict[str, str] = dataclasses.field(default_factory=dict)
    config: str | None = None
    table_us: float | None = None
    us: float | None = None
    rival: str | None = None
    rival_us: float | None = None

    @property
    def fails(self) -> bool:
        return self.status not in (OK, UNLISTED, UNTIMED)


def _exceeds(us: float, limit: float | None, tolerance: float) -> bool:
    return limit is not None and us > limit * (1 + tolerance) + _TICK_US


def _race(problem: Problem, names: Sequence[str]) -> dict[str, float]:
    """In microseconds, by the kernel's own rules for timing. The first must run."""
    with problem.backend.beside_captures(), problem.runner() as runner:
        candidates = [runner.load(name, problem.candidates[name]) for name in names]
        runner.judge(runner.run(candidates, CrashLog(None, problem.key)))
    if candidates[0].failure is not None:
        raise ConfigFailure.of(candidates[0].failure)
    return {each.name: each.timing.ms * 1000 for each in survivors(candidates) if each.timing}


def _search(problem: Problem) -> Tuning:
    problem.backend.drain()
    with problem.store.lock(problem.key, problem.settings.lock_timeout):  # for its crash log
        return Search(problem, None).run()


def _judge(problem: Problem, found: Finding, tolerance: float) -> Finding:
    """Each race is the table's config against the best others of a new search."""
    name, tuning = str(found.config), _search(problem)
    for trial in tuning.trials:
        if trial.config == name and trial.failure is not None:
            raise ConfigFailure.of(trial.failure)
    rivals = [other for other in lookup.fastest_first(tuning.trials, problem) if other != name][:_RIVALS]
    least, always_beaten = math.inf, True
    for done in range(ROUNDS):
        time.sleep(_PAUSE_SECONDS * done)
        times = _race(problem, [name, *rivals])
        us = times.pop(name)
        least, rival = min(least, us), min(times, key=times.__getitem__, default=None)
        found = dataclasses.replace(found, us=least, rival=rival, rival_us=times.get(rival or ""))
        always_beaten &= _exceeds(us, found.rival_us, tolerance)
        if not (always_beaten or _exceeds(least, found.table_us, tolerance)):
            return found
    if found.table_us is not None and _exceeds(least, found.table_us, tolerance):
        reason = f"it takes {least / found.table_us - 1:.0%} longer than the table says"
        return dataclasses.replace(found, status=SLOWER, reason=reason)
    reason = f"it takes {us / (found.rival_us or us) - 1:.0%} longer than [{found.rival}]"
    return dataclasses.replace(found, status=BEATEN, reason=reason)


class Checker:
    """Use it in `tune` mode."""

    def __init__(self, calls: Calls, table: Path, tolerance: float) -> None:
        self._calls, self._table, self._tolerance = calls, table, tolerance

    def _entry(self, problem: Problem) -> tuple[Entry | None, str | None]:
        """With its candidate, if it has one. A list may have been cut to one config, which has no key."""
        policy, given = problem.policy, problem.call.given
        values = policy.named_values(given, bucketed=True)
        key = Key(
            {**problem.key.parts, **{VALUE_PREFIX + name: describe(each) for name, each in values.items()}}
        )
        serving = list(policy.question([self._table], key, given).serving())
        unmatched = (serving[0] if serving else None, None)
        return next(tables.matched(serving, problem.candidates), unmatched)

    def _check(self, line: Line, made: MadeUp) -> Finding:
        problem = made.problem
        entry, name = self._entry(problem)
        found = Finding(line.label, problem.key.kernel, OK, key=problem.key.values, config=name)
        if entry is None:
            reason = f"the table has no entry for this call on {problem.backend.name}"
            return dataclasses.replace(found, status=UNLISTED, reason=reason)
        if name is None:
            reason = f"[{as_text(entry.config)}] of {entry.place} is not among its configs"
            return dataclasses.replace(found, status=UNUSABLE, reason=reason)
        made.require_integers()
        if entry.us is None or entry.shapes in ("", problem.shapes):
            found = dataclasses.replace(found, table_us=entry.us)
        else:
            found = dataclasses.replace(found, status=UNTIMED, reason="the table's time is for other sizes")
        try:
            return _judge(problem, found, self._tolerance)
        except (ConfigFailure, NoViableConfigError) as error:
            cause = (
                error.failure.summary if isinstance(error, ConfigFailure) else " ".join(str(error).split())
            )
            return dataclasses.replace(found, status=UNUSABLE, reason=f"it cannot run: {cause:.300}")

    def _is_timed_call(self, made: MadeUp) -> bool:
        entry, _ = self._entry(made.problem)
        return entry is not None and entry.shapes in ("", made.problem.shapes)

    def _representatives(self, lines: Sequence[Line]) -> list[Line]:
        """Of calls that share a winner, the one that the table has timed. Without that, the first."""
        chosen: dict[object, tuple[bool, Line]] = {}
        for line in lines:
            slot: object = None  # of those that cannot be made, the first is reported
            is_timed = False
            with contextlib.suppress(Exception):
                made = self._calls.make_up(line)
                slot, is_timed = (
                    (made.problem.key.digest, made.problem.list_digest),
                    self._is_timed_call(made),
                )
            if slot not in chosen or is_timed > chosen[slot][0]:
                chosen[slot] = (is_timed, line)
        return [line for _, line in chosen.values()]

    def check(self, group: Sequence[Line]) -> Iterator[Finding]:
        """The calls of one recorded key. Those with nothing to choose are passed over."""
        lines = [line for line in group if line.kind == TUNED and len(line.fields["configs"]) > 1]
        for line in self._representatives(lines) if len(lines) > 1 else lines:
            try:
                yield self._check(line, self._calls.make_up(line))
            except Exception as error:  # also from the user's hooks or factory, or from the device
                reason = str(error) if isinstance(error, Unusable) else f"{type(error).__name__}: {error}"
                yield Finding(line.label, line.fields["name"], SKIPPED, reason)
