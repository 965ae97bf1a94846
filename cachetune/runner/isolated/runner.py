"""A runner whose candidates run in a child process.

Hooks, a `verify` and a `do_bench` are the caller's Python and cannot go there. With any of them the
child only screens each candidate once, and those that survive go on to the usual trials.
"""

import contextlib
from collections.abc import Iterator, Sequence

from cachetune._triton import frontend
from cachetune._triton.failures import no_viable_config
from cachetune.core import CannotTime, log
from cachetune.runner.candidate import Candidate, failures_of, survivors
from cachetune.runner.crash_log import CrashLog
from cachetune.runner.isolated import snapshot
from cachetune.runner.isolated.sandbox import Lost, Sandbox
from cachetune.runner.isolated.snapshot import CannotIsolate
from cachetune.runner.runner import Runner
from cachetune.runner.samples import ProtectedSample
from cachetune.runner.verdicts import Verdict

UNEXPLAINED_LOSSES = 2
"""How often a race starts again after the child was lost and no candidate could be blamed."""

_PROBE_LAUNCHES = 64
_MADE_POINTERS = ("tt.int_to_ptr", "!tt.ptr<!tt.ptr")


class IsolatedRunner(Runner):
    _survived: set[Candidate]

    @property
    def takes_parts(self) -> bool:
        """Each part would start a child of its own."""
        return False

    @contextlib.contextmanager
    def _set_up(self, candidates: Sequence[Candidate]) -> Iterator[None]:
        self._sandbox = Sandbox(self._backend, self._rules.timeout)
        self._times_in_child = False
        with super()._set_up(candidates), contextlib.closing(self._sandbox):
            yield

    def _check(self, candidates: Sequence[Candidate]) -> None:
        if not self._ranks.alone:
            raise CannotIsolate("its ranks time it together")
        for candidate in candidates:
            if not candidate.loaded.binary.code:
                raise CannotIsolate("the interpreter has no binaries")
            text = frontend.lower(candidate.loaded.variant).text
            if any(word in text for word in _MADE_POINTERS):
                raise CannotIsolate("it follows addresses that mean nothing in another process")

    def _show(self, candidates: Sequence[Candidate]) -> list[ProtectedSample]:
        samples, launches = list(map(self._sample, candidates)), {}
        for sample in samples:
            sample.before()
            launches[sample.candidate.name] = snapshot.describe(sample)
        self._sandbox.show(launches)
        return samples

    def _condemn(self, candidate: Candidate, lost: Lost) -> None:
        """The crash log keeps stand-ins away from the config, even if this search stores nothing."""
        candidate.failure = lost.failure
        self._crash_log.accuse(candidate.name, lost.failure)

    def _screen(self, candidates: Sequence[Candidate], *, hooked: bool) -> None:
        if not hooked:
            self._show(candidates)
        for candidate in candidates:
            if hooked:  # each config's hooks may leave other data
                self._show([candidate])[0].after()
            try:
                candidate.failure = self._sandbox.run(candidate.name)
                self._survived.add(candidate)
            except Lost as lost:
                self._condemn(candidate, lost)

    def screen(self, candidates: Sequence[Candidate], crash_log: CrashLog) -> list[Candidate]:
        """Launch each once in the child, and set their failures. Gives those that could not go there."""
        self._crash_log, self._survived = crash_log, set()
        with contextlib.suppress(CannotIsolate, MemoryError):
            self._check(candidates)
            with self._set_up(candidates):
                self._screen(candidates, hooked=self._has_hooks(candidates))
        return [candidate for candidate in survivors(candidates) if candidate not in self._survived]

    def _qualify(self, candidates: Sequence[Candidate], crash_log: CrashLog) -> None:
        self._crash_log, self._survived = crash_log, set()
        hooked = self._has_hooks(candidates)
        try:
            self._check(candidates)
            self._screen(candidates, hooked=hooked)
            self._times_in_child = not (hooked or self._rules.timer or self._rules.verify)
        except CannotIsolate as obstacle:
            log.once((self._name, "isolate"), f"{self._name} is timed without isolation: {obstacle}")
        if not self._times_in_child:
            self._sandbox.close()
            super()._qualify(survivors(candidates), crash_log)

    def _measure(self, candidates: Sequence[Candidate]) -> list[float]:
        if not self._times_in_child:
            return super()._measure(candidates)
        return self._sandbox.measure([candidate.name for candidate in candidates])

    def _probe(self, candidates: Sequence[Candidate]) -> None:
        """Launch each on its own many times, to find one that fails only now and then."""
        for candidate in candidates:
            try:
                self._sandbox.measure([candidate.name] * _PROBE_LAUNCHES)
            except Lost as lost:
                self._condemn(candidate, lost)
        if not survivors(candidates):
            raise no_viable_config(self._name, failures_of(candidates))

    def _race(self, candidates: Sequence[Candidate]) -> Verdict:
        unexplained = 0
        while True:
            try:
                return super()._race(candidates)
            except Lost as lost:
                self._probe(candidates)
                if not failures_of(candidates):
                    unexplained += 1
                if unexplained > UNEXPLAINED_LOSSES:
                    raise CannotTime(f"its trials keep failing: {lost.failure.reason}") from None
                candidates = survivors(candidates)
