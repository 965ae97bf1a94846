"""Launching candidates on protected arguments: once to see that they work, then against the clock."""

from __future__ import annotations

import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cachetune._triton.failures import no_viable_config
from cachetune.core import log
from cachetune.core.errors import CachetuneError
from cachetune.core.records import Failure, FailureKind
from cachetune.runner import protection as arguments
from cachetune.runner import race as timing
from cachetune.runner import verification
from cachetune.runner.candidate import Entrant, Team, Trial
from cachetune.runner.crash_log import Journal
from cachetune.runtime.backends.base import Clock
from cachetune.tuning.problem import Problem, TrialRules

TIMER_FINALISTS = 3


class CannotTime(CachetuneError):
    """The kernel cannot be timed, and trying again would change nothing."""


def _as_timing(result: Any) -> timing.Timing:
    times = [float(result)] * 3 if isinstance(result, numbers.Real) else [float(ms) for ms in result]
    median, low, high = (times * 3)[:3]
    return timing.Timing(math.inf if math.isnan(median) else median, low, high, 1)


class Arena:
    """One set of protected arguments and one clock."""

    def __init__(
        self, problem: Problem, rules: TrialRules, protection: arguments.Protection, clock: Clock, team: Team
    ):
        self._problem, self._rules, self._protection = problem, rules, protection
        self._backend, self._clock, self._team = problem.backend, clock, team

    def trial(self, entrant: Entrant) -> Trial:
        return Trial(self._problem, self._rules, self._protection, entrant)

    def _meet(self) -> None:
        if self._team.shared:
            self._backend.drain()
            self._team.highest([0.0])

    def _settle(self, deadline: float) -> bool:
        """Ctrl-C takes effect once the kernel is over, as nothing can be restored or freed before."""
        try:
            return self._backend.settle(deadline - time.monotonic())
        except KeyboardInterrupt:
            if self._settle(deadline):
                raise
            return False

    def _survives(self, entrant: Entrant, journal: Journal) -> None:
        """Wait for a first launch. A crash or a hang has cost the process its device, so it is an error."""
        timeout = self._problem.settings.trial_timeout
        try:
            if self._settle(time.monotonic() + timeout):
                return
            failure = Failure(FailureKind.HANG, f"it had not finished after {timeout:g} s (trial_timeout)")
        except RuntimeError as error:
            failure = Failure(FailureKind.CRASH, str(error).strip().partition("\n")[0])
        self._backend.stuck = True
        journal.condemn(entrant.name, failure)
        raise CachetuneError(
            f"{self._problem.key.kernel}: the config [{entrant.name}] took the GPU down: {failure.reason}. "
            "The next start skips it. With the isolate setting a process survives such a config."
        )

    def _run_first(self, entrant: Entrant, journal: Journal) -> Trial:
        trial = self.trial(entrant)
        self._protection.reset(everything=bool(self._problem.verify))
        trial.before()
        self._meet()
        with journal.running(entrant.name):
            try:
                trial.launch()
            except (CachetuneError, MemoryError):
                raise
            except Exception as raised:
                if "out of memory" in str(raised):
                    raise MemoryError(str(raised).partition("\n")[0]) from None
                entrant.failure = Failure(FailureKind.LAUNCH, f"{type(raised).__name__}: {raised}"[:2000])
            self._survives(entrant, journal)
        self._meet()
        entrant.has_run = True
        return trial

    def _error(self, entrant: Entrant) -> Exception | None:
        if entrant.failure is None:
            return None
        return no_viable_config(self._problem.key.kernel, {entrant.name: entrant.failure})

    def _jury(self, written: set[str]) -> verification.Jury | None:
        verify = self._problem.verify
        if not callable(verify):
            return verification.Jury(None) if verify else None
        values = {**self._problem.policy.defaults, **self._problem.call.given}
        for name in values.keys() & self._rules.zeroed:
            values[name] = arguments.map_tensors(values[name], torch.zeros_like)
        return verification.Jury(verification.expected_outputs(verify, values, written))

    def qualify(self, entrants: Sequence[Entrant], journal: Journal) -> None:
        """Launch each entrant once, and under `verify` check what it wrote. Sets their failures."""
        written = {name for e in entrants if e.program is not None for name in e.program.binary.access.writes}
        written |= set(self._rules.written)
        jury = self._jury(written)
        for entrant in entrants:
            if entrant.has_run and jury is None:
                continue
            trial = self._run_first(entrant, journal)
            if entrant.failure is None and jury is not None:
                outputs = verification.outputs_of(self._protection.values, written)
                jury.hear(entrant.name, outputs, trusted=entrant.verified)
            trial.after(self._error(entrant))
        journal.rest()
        rejected = {} if jury is None else jury.verdict()
        if self._team.highest([rejected is None])[0] or rejected is None:
            raise CannotTime("its configs give different results, and no group of them is the largest")
        for entrant in entrants:
            entrant.verified = jury is not None and entrant.failure is None and entrant.name not in rejected
            if entrant.name in rejected:
                entrant.failure = Failure(FailureKind.MISMATCH, rejected[entrant.name])
        self._team.share_failures(entrants)

    def report(self, entrant: Entrant) -> None:
        """Let the user's hooks see a config that could not be launched, as they would under Triton."""
        if self._rules.post_hook is not None and entrant.failure is not None:
            trial = self.trial(entrant)
            if self._rules.pre_hook is not None:
                self._rules.pre_hook(trial.hook_values())
            trial.after(self._error(entrant))

    def measure(self, entrants: Sequence[Entrant]) -> list[float]:
        if not self._team.shared:
            return self._clock.measure([self.trial(entrant) for entrant in entrants])
        samples = [_InStep(self.trial(entrant), self._meet) for entrant in entrants]
        return self._team.highest(self._clock.measure(samples, may_repeat=False))

    def _judge(self, entrants: Sequence[Entrant], timer: Callable[..., Any]) -> list[Entrant]:
        timings = [_as_timing(timer(self.trial(entrant), quantiles=(0.5, 0.2, 0.8))) for entrant in entrants]
        for entrant, found in zip(entrants, timings, strict=True):
            entrant.timing = found
        return [
            entrant for _, entrant in sorted(zip(timings, entrants, strict=True), key=lambda pair: pair[0].ms)
        ]

    def race(self, entrants: Sequence[Entrant]) -> tuple[Entrant, bool]:
        """Set the entrants' timings. Gives the winner, and whether the measurement was too noisy."""
        timer = None if self._team.shared else self._rules.timer
        if timer is not None and self._rules.timer_judges_all:
            best = self._judge(entrants, timer)[0]
            return best, best.timing is None or not math.isfinite(best.timing.ms)
        for _ in range(2):
            standings = timing.race(len(entrants), lambda order: self.measure([entrants[i] for i in order]))
            if not (noisy := self._backend.steady and standings.timings[standings.finalists[0]].noisy):
                break
        for entrant, found in zip(entrants, standings.timings, strict=True):
            entrant.timing = found
        finalists = [entrants[index] for index in standings.finalists[:TIMER_FINALISTS]]
        if timer is not None and len(finalists) > 1:
            try:
                finalists = self._judge(finalists, timer)
            except Exception as error:
                self._backend.drain()
                log.once(
                    "timer", f"{self._problem.key.kernel}: its do_bench failed ({error!r}); the race decides"
                )
        return finalists[0], noisy

    def finish(self, winner: Entrant) -> None:
        if self._rules.pre_hook is not None:
            self._rules.pre_hook(self.trial(winner).hook_values(), reset_only=True)


@dataclasses.dataclass
class _InStep:
    """A trial that every rank starts together, and that all finish before any resets its memory."""

    trial: Trial
    meet: Callable[[], None]

    def before(self) -> None:
        self.trial.before()
        self.meet()

    def launch(self) -> None:
        self.trial.launch()

    def after(self) -> None:
        self.meet()
        self.trial.after()
