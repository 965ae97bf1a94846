"""An arena whose candidates run in a child process.

Hooks, a `verify` and a `do_bench` are the caller's Python and cannot go there. With any of them the
child only screens each candidate once, and those that survive go on to the usual trials.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cachetune._triton import frontend
from cachetune._triton.failures import no_viable_config
from cachetune.core import log
from cachetune.runner.candidate import Entrant, Trial, has_hooks
from cachetune.runner.crash_log import Journal
from cachetune.runner.isolated import snapshot as scene
from cachetune.runner.isolated.sandbox import Lost, Sandbox
from cachetune.runner.isolated.snapshot import CannotIsolate
from cachetune.runner.runner import Arena, CannotTime

UNEXPLAINED_LOSSES = 2
"""How often a race starts again after the child was lost and no candidate could be blamed."""

_PROBE_LAUNCHES = 64
_MADE_POINTERS = ("tt.int_to_ptr", "!tt.ptr<!tt.ptr")


class IsolatedArena(Arena):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._sandbox = Sandbox(self._backend, self._problem.settings.trial_timeout)
        self._times_in_child = False

    def close(self) -> None:
        self._sandbox.close()

    def _check(self, entrants: Sequence[Entrant]) -> None:
        if self._team.shared:
            raise CannotIsolate("its ranks time it together")
        for entrant in entrants:
            assert entrant.program is not None
            if not entrant.program.binary.code:
                raise CannotIsolate("the interpreter has no binaries")
            if any(word in frontend.lower(entrant.program.variant).text for word in _MADE_POINTERS):
                raise CannotIsolate("it follows addresses that mean nothing in another process")

    def _show(self, entrants: Sequence[Entrant]) -> list[Trial]:
        launches, trials = {}, [self.trial(entrant) for entrant in entrants]
        for entrant, trial in zip(entrants, trials, strict=True):
            assert entrant.program is not None
            trial.before()
            launches[entrant.name] = scene.describe(entrant.program, trial.grid, trial.values)
        self._sandbox.show(launches)
        return trials

    def _condemn(self, entrant: Entrant, lost: Lost) -> None:
        """The journal keeps stand-ins away from the config, even if this search stores nothing."""
        entrant.failure = lost.failure
        self._journal.condemn(entrant.name, lost.failure)

    def _screen(self, entrants: Sequence[Entrant], *, hooked: bool) -> None:
        if not hooked:
            self._show(entrants)
        for entrant in entrants:
            if hooked:  # each config's hooks may leave other data
                self._show([entrant])[0].after()
            try:
                entrant.failure = self._sandbox.run(entrant.name)
                self._journal.acquit(entrant.name)
            except Lost as lost:
                self._condemn(entrant, lost)

    def qualify(self, entrants: Sequence[Entrant], journal: Journal) -> None:
        self._journal, rules, kernel = journal, self._rules, self._problem.key.kernel
        hooked = has_hooks(self._problem, rules, entrants)
        try:
            self._check(entrants)
            self._screen(entrants, hooked=hooked)
            self._times_in_child = not (hooked or rules.timer or self._problem.verify)
        except CannotIsolate as obstacle:
            log.once((kernel, "isolate"), f"{kernel} is timed without isolation: {obstacle}")
        if not self._times_in_child:
            self._sandbox.close()
            super().qualify([entrant for entrant in entrants if entrant.failure is None], journal)

    def measure(self, entrants: Sequence[Entrant]) -> list[float]:
        if not self._times_in_child:
            return super().measure(entrants)
        return self._sandbox.measure([entrant.name for entrant in entrants])

    def _survivors(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        """Launch each on its own many times, to find one that fails only now and then."""
        for entrant in entrants:
            try:
                self._sandbox.measure([entrant.name] * _PROBE_LAUNCHES)
            except Lost as lost:
                self._condemn(entrant, lost)
        if survivors := [entrant for entrant in entrants if entrant.failure is None]:
            return survivors
        raise no_viable_config(self._problem.key.kernel, {e.name: e.failure for e in entrants if e.failure})

    def _race_to_the_end(self, entrants: Sequence[Entrant]) -> tuple[Entrant, bool]:
        unexplained = 0
        while True:
            try:
                return super().race(entrants)
            except Lost as lost:
                survivors = self._survivors(entrants)
                unexplained += len(survivors) == len(entrants)
                if unexplained > UNEXPLAINED_LOSSES:
                    raise CannotTime(f"its trials keep failing: {lost.failure.reason}") from None
                entrants = survivors

    def race(self, entrants: Sequence[Entrant]) -> tuple[Entrant, bool]:
        try:
            return self._race_to_the_end(entrants)
        except CannotIsolate as obstacle:
            raise CannotTime(str(obstacle)) from None
