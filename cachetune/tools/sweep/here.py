"""Sweeps keys on this process's GPU. A key that the store has is not searched again."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from cachetune.core import Failure, FailureKind, Key, Tuning, counters, settings
from cachetune.runner.candidate import Candidate
from cachetune.runner.crash_log import CrashLog
from cachetune.runtime.backends import selection
from cachetune.store import manage, open_store
from cachetune.tools.sweep import launches
from cachetune.tools.sweep.launches import Launch, Watch
from cachetune.tools.sweep.plan import Plan
from cachetune.tools.sweep.runner import FunctionRunner
from cachetune.tools.sweep.search import Known, Search, Share
from cachetune.tuning import tables
from cachetune.tuning.search import under_profiler, warn_profiled


class Sweeper:
    def __init__(self, plan: Plan, watch: Watch) -> None:
        self._plan, self._watch, self._settings = plan, watch, settings.current()
        self._store = open_store(self._settings)
        self.backend = selection.select(None, self._settings.backend)
        self._done: list[Tuning] = []

    def _answers(self, tuning: Tuning) -> bool:
        plan = self._plan
        if tuning.provisional or tuning.decisions.get(plan.list_digest) != tuning.winner:
            return False
        trials = [trial for trial in tuning.trials if trial.config == tuning.winner]
        return not plan.verify or any(
            each.verified and plan.reference in (None, each.reference) for each in trials
        )

    def _still_holds(
        self, tuning: Tuning, runner: FunctionRunner, crash_log: CrashLog
    ) -> list[Launch] | None:
        """The winner's launches, if they are as they were. `setup`'s code need not show all its kernels."""
        if tuning.winner in crash_log.accused:
            return None
        winner = Candidate(tuning.winner, self._plan.configs[tuning.winner])
        while not (winner.has_run or winner.failure):
            runner.attempt(winner, crash_log, checked=False)
            crash_log.end_first_launches()
            if winner.build is not None:
                winner.build.wait()
        made = runner.launches.get(winner)
        if made is None or launches.kernels_of(made) != tuning.kernels:
            return None
        return made if launches.shapes_of(made) == tuning.shapes else None

    def _hints(self, key: Key, others: Sequence[Tuning]) -> list[str]:
        plan, store = self._plan, self._store
        question = tables.Question(self._settings.tables, plan.name, key)
        nearest = sorted(others, key=lambda each: key.distance(each.key))
        found = [name for _, name in tables.matched(question.serving(), plan.configs)]
        found += [each.winner for each in store.related_tunings(key, plan.name, only_versions=True)]
        found += [each.winner for each in [*nearest, *store.related_tunings(key, plan.name)]]
        found += [name for _, name in tables.matched(question.nearby(fitting=True), plan.configs)]
        return [name for name in dict.fromkeys(found) if name in plan.configs]

    def _known(self, key: Key) -> Known:
        """A config that has run for another key mostly has its binaries for this one."""
        others = [*self._done, *self._store.nearby_tunings(key)]
        has_run = {trial.config for each in others for trial in each.trials if trial.ms}
        return Known(self._hints(key, others), has_run & self._plan.configs.keys(), self._barred(key))

    def _barred(self, key: Key) -> dict[str, Failure]:
        """The configs that have taken the GPU down with any key. A mere suspect is not barred."""
        logs = [
            each for each in manage.incidents_of(self._store, key.kernel) if each.key.family == key.family
        ]
        accused = [pair for incidents in logs for pair in incidents.failures.items()]
        return {name: failure for name, failure in accused if failure.kind is not FailureKind.SUSPECT}

    def _decide(self, key: Key, runner: FunctionRunner, share: Share) -> tuple[Tuning, Sequence[Launch]]:
        with contextlib.closing(CrashLog(self._store, key)) as crash_log:
            stored = self._store.get_tuning(key, self._answers)
            if stored is not None and self._answers(stored):
                made = self._still_holds(stored, runner, crash_log)
                if made is not None:
                    counters.add("store_hits")
                    return stored, made
            search = Search(self._plan, key, runner, crash_log, self._known(key), share)
            tuning, launched = search.run()
        if under_profiler():
            warn_profiled()
        else:
            self._store.put_tuning(tuning)
        return tuning, launched

    def sweep(self, values: Mapping[str, Any], share: Share) -> Tuning:
        key = self._plan.key_for(self.backend, values)
        with FunctionRunner(self._plan, values, self.backend, self._watch, self._settings) as runner:
            self.backend.drain()
            with self._store.lock(key, self._settings.lock_timeout):
                tuning, made = self._decide(key, runner, share)
        for launch in made:
            if launch.binary is not None:
                self._store.keep(launch.binary)
        self._done.append(tuning)
        return tuning
