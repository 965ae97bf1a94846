"""Decides which of the configs that once crashed or hung a search may launch in this process.

One that survives there races with the others, but stays out once it has ended a second process of the user's.
One that fails there is tried by up to two more starts: after a crash, only if their sizes, integers or ranges
of indices differ. If every config crashes, the data is the likelier cause, so none is barred.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from cachetune.core import Failure, Tuning, log
from cachetune.runner import extents
from cachetune.runner.candidate import Candidate, survivors
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.extents import Extents
from cachetune.runner.isolated.runner import IsolatedRunner
from cachetune.tuning import lookup
from cachetune.tuning.problem import Problem


class Suspects:
    """Each is first launched in the isolated process, on this call's data, and is cleared if it survives.

    Where that cannot be done it is skipped, unless the data has been mended or its second chance is due.
    """

    def __init__(self, problem: Problem, previous: Tuning | None, crash_log: CrashLog, now: Extents) -> None:
        self._problem, self._crash_log = problem, crash_log
        self.accused: dict[str, Failure] = {}
        self._mended = crash_log.data_mended
        self._second_chance = False
        if previous is not None:
            failures = {trial.config: trial.failure for trial in previous.trials if trial.failure}
            self.accused = {name: failure for name, failure in failures.items() if failure.kind.fatal}
            self._mended |= extents.mended(previous.extents, now)
            self._second_chance = previous.provisional and lookup.expired(previous)
        self.accused |= crash_log.accused
        self._unsafe: dict[Hashable, Candidate] = {}
        self.skipped: set[str] = set()
        """Those that were not launched anywhere."""
        self._all_accused = problem.candidates.keys() <= self.accused.keys()
        if self._all_accused:  # then the arguments were at fault, not the configs
            crash_log.acquit(*problem.candidates)

    def _isolated_runner(self) -> IsolatedRunner:
        settings = dataclasses.replace(self._problem.settings, isolate=True)
        runner = dataclasses.replace(self._problem, settings=settings).runner()
        assert isinstance(runner, IsolatedRunner)
        return runner

    def _may_run_unscreened(self, name: str) -> bool:
        if self._mended or self._all_accused:
            return True
        return self._second_chance and name != self._crash_log.fresh

    def _skip(self, candidate: Candidate) -> None:
        candidate.failure = self.accused[candidate.name]
        self.skipped.add(candidate.name)

    def _bar_the_alike(self, batch: Sequence[Candidate]) -> None:
        """A config with the same code would crash in the same way."""
        for candidate in survivors(batch):
            unsafe = self._unsafe.get(candidate.likeness())
            if unsafe is not None:
                candidate.failure = unsafe.failure
                if unsafe.name in self.skipped:
                    self.skipped.add(candidate.name)

    def clear(self, batch: Sequence[Candidate]) -> None:
        """Set the failure of each loaded candidate that is not safe to launch."""
        suspects = [candidate for candidate in survivors(batch) if candidate.name in self.accused]
        for candidate in suspects:
            if candidate.name in self._crash_log.convicted:
                self._skip(candidate)
        if survivors(suspects):
            for candidate in self._isolated_runner().screen(survivors(suspects), self._crash_log):
                if not self._may_run_unscreened(candidate.name):
                    self._skip(candidate)
        key = self._problem.key
        for candidate in suspects:
            if candidate.failure is not None:
                message = f"{key.kernel}: skipping the config [{candidate.name}]: {candidate.failure.reason}"
                log.once((key, candidate.name), message)
                self._unsafe[candidate.likeness()] = candidate
        if self._unsafe:
            self._bar_the_alike(batch)
