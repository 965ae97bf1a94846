"""Launches candidates on protected arguments: once to see that they work, then against the clock."""

import contextlib
import math
import numbers
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from cachetune._triton import timers
from cachetune._triton.failures import as_tritons
from cachetune.core import Failure, FailureKind, counters, log
from cachetune.core.errors import CachetuneError, CannotTime, first_line, is_out_of_memory
from cachetune.runner import addresses, verdicts, verification
from cachetune.runner.candidate import Candidate, survivors
from cachetune.runner.crash_log import CrashLog, fate_of_launch
from cachetune.runner.protection import Protection, plan
from cachetune.runner.race import Timing
from cachetune.runner.ranks import ALONE, Ranks
from cachetune.runner.rules import Rules
from cachetune.runner.samples import ProtectedSample
from cachetune.runner.verdicts import Verdict
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import Call
from cachetune.runtime.configs import Config
from cachetune.runtime.launcher import Launcher

_QUANTILES = (0.5, 0.2, 0.8)
_BENCH_MS, _BENCH_SAMPLES = 100.0, 100


def _as_timing(result: Any, samples: int) -> Timing:
    """From what a `do_bench` gives: a time, or the quantiles that it was asked for."""
    times = [float(result)] if isinstance(result, numbers.Real) else [float(ms) for ms in result]
    median, low, high = (times * 3)[:3]  # a lone time stands for all three
    return Timing(math.inf if math.isnan(median) else median, low, high, samples)


class Runner:
    """Times candidates on one call's arguments, and leaves those as they were.

    Inside `with runner:` all batches share one protection, and the arguments are restored at the end.
    """

    def __init__(
        self, launcher: Launcher, call: Call, backend: Backend, rules: Rules, ranks: Ranks = ALONE
    ) -> None:
        self._launcher, self._call, self._backend = launcher, call, backend
        self._rules, self._ranks = ranks.adapt(rules), ranks
        self._name = launcher.kernel.name
        self._protection: Protection | None = None
        self._entered = 0

    def __enter__(self) -> "Runner":
        self._entered += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._entered -= 1
        if self._entered or self._protection is None:
            return
        with self._backend.beside_captures(), self._backend.on_stream(self._call.stream):
            self._restore()
        if kind is None:
            self._ranks.barrier()  # no rank may launch for real while another is still restoring

    def load(self, name: str, config: Config) -> Candidate:
        """Compile and load one config by itself. Raises `ConfigFailure`."""
        resolved = self._launcher.binder.preview(self._call, config)
        candidate = Candidate(name, config, program=self._launcher.program(name, resolved, self._backend))
        candidate.note_supplied(self._call, resolved)
        return candidate

    def bench(self, candidate: Candidate) -> float:
        """Milliseconds, measured at length."""
        with self._set_up([candidate]):
            sample = self._prepared(candidate)
            sample.launch()
            sample.after()
            for steering in (True, False):
                self._protected.survey(steering=steering)
            [estimate] = self._measure([candidate])
            count = min(_BENCH_SAMPLES, _BENCH_MS / max(estimate, 1e-6))
            return statistics.median(self._measure([candidate] * max(3, int(count))))

    def run(
        self, batch: Sequence[Candidate], crash_log: CrashLog, leaders: Sequence[Candidate] = ()
    ) -> Verdict:
        """Set the timing or the failure of each loaded candidate. `leaders` come from earlier batches.

        Raises `CannotTime` or `MemoryError`.
        """
        groups: dict[Hashable, list[Candidate]] = {}
        for candidate in survivors([*leaders, *batch]):
            groups.setdefault(self._ranks.likeness(candidate), []).append(candidate)
        distinct = [group[0] for group in groups.values()]
        verdict = Verdict()
        if not distinct:
            return verdict
        with self._set_up(distinct):
            unloaded = [candidate for candidate in batch if candidate.failure is not None]
            self._qualify(distinct, crash_log)
            self._show_failures_to_hooks(unloaded)
            qualified = survivors(distinct)
            if qualified:
                verdict = self._race(qualified)
            self._tidy(verdict)
        counters.add("configs_timed", sum(candidate not in leaders for candidate in qualified))
        for timed, *alike in groups.values():
            for candidate in alike:
                candidate.timing, candidate.failure = timed.timing, timed.failure
                candidate.verified = timed.verified
        return verdict

    def judge(self, verdict: Verdict) -> Verdict:
        """After the last batch, the kernel's own timer chooses among the finalists."""
        timer = self._rules.timer
        if timer is None or len(verdict.finalists) < 2:
            return verdict
        with self._set_up(verdict.finalists):
            try:
                with timers.from_races:
                    verdict = self._ask_timer(verdict.finalists, timer)._replace(noisy=verdict.noisy)
            except Exception as error:
                self._backend.drain()
                log.once("timer", f"{self._name}: its do_bench failed ({error!r}); the race decides")
            self._tidy(verdict)
        return verdict

    @property
    def takes_parts(self) -> bool:
        """Whether a batch may race in parts. An output check goes by the majority, so it needs them all."""
        return self._ranks.alone and not (self._rules.verify or self.judged)

    @property
    def judged(self) -> bool:
        """Whether the kernel's own timer times every candidate, in place of races."""
        return self._rules.timer is not None and self._rules.timer_judges_all

    def _tidy(self, verdict: Verdict) -> None:
        if verdict.winner is not None and self._rules.pre_hook is not None:
            self._rules.pre_hook(self._sample(verdict.winner).hook_values(), reset_only=True)
        self._protected.reset()  # grids and heuristics see the caller's tensors before the next batch

    def _has_hooks(self, candidates: Sequence[Candidate]) -> bool:
        hooks = [self._rules.pre_hook, self._rules.post_hook, *self._launcher.kernel.pre_run_hooks]
        return any(hooks) or any(candidate.config.pre_hook for candidate in candidates)

    @property
    def _protected(self) -> Protection:
        assert self._protection is not None
        return self._protection

    def _protect(self, candidates: Sequence[Candidate]) -> None:
        planned = plan(self._call, self._rules, candidates, hooked=self._has_hooks(candidates))
        if self._protection is None or not self._protection.plan.covers(planned):
            self._restore()
            self._protection = Protection(planned, self._call, self._backend)

    def _restore(self) -> None:
        protection, self._protection = self._protection, None
        if protection is None:
            return
        try:
            protection.close(restore=not self._backend.stuck)
        finally:
            if not self._backend.stuck:
                self._backend.drain()

    @contextlib.contextmanager
    def _set_up(self, candidates: Sequence[Candidate]) -> Iterator[None]:
        """Take the clock and protect the arguments."""
        with self, contextlib.ExitStack() as stack:
            stack.enter_context(self._backend.beside_captures())
            stack.enter_context(self._backend.on_stream(self._call.stream))
            self._clock = stack.enter_context(self._ranks.clock(self._backend))
            self._protect(candidates)
            yield

    def _sample(self, candidate: Candidate) -> ProtectedSample:
        return ProtectedSample(self._launcher.binder, self._call, self._rules, self._protected, candidate)

    def _prepared(self, candidate: Candidate) -> ProtectedSample:
        """Ready for its first launch. Raises `CannotTime` if that would write what cannot be put back."""
        sample = self._sample(candidate)
        if self._rules.verify:  # a byte that another config left would fail the check
            self._protected.reset_all()
        sample.before()
        if not self._rules.repeatable:
            protected = self._protected.plan.values
            addresses.check(candidate.loaded, sample.values, protected, self._rules, self._backend.device)
        return sample

    def _error(self, candidate: Candidate) -> Exception | None:
        return (
            None if candidate.failure is None else as_tritons(self._name, candidate.name, candidate.failure)
        )

    def _show_failures_to_hooks(self, candidates: Sequence[Candidate]) -> None:
        """Let the user's hooks see a config that could not be launched, as they would under Triton."""
        for candidate in candidates:
            if self._rules.post_hook is not None:
                sample = self._sample(candidate)
                if self._rules.pre_hook is not None:
                    self._rules.pre_hook(sample.hook_values())
                sample.after(self._error(candidate))

    def _await_first_launch(self, candidate: Candidate, crash_log: CrashLog) -> None:
        """A crash or a hang has cost the process its device, so it is an error."""
        failure = fate_of_launch(self._backend, self._rules.timeout)
        if failure is None:
            return
        crash_log.condemn(candidate.name, failure)
        raise CachetuneError(
            f"{self._name}: the config [{candidate.name}] took the GPU down: {failure.reason}. "
            "If this call's data was at fault, mend it: the next start tries the config in a process of its "
            "own, and skips it only if it fails there. With the isolate setting a process survives this."
        )

    def _launch_first(self, candidate: Candidate, crash_log: CrashLog) -> ProtectedSample:
        sample = self._prepared(candidate)
        self._ranks.meet(self._backend)
        crash_log.begin(candidate.name)
        try:
            sample.launch()
        except (CachetuneError, MemoryError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError(first_line(error)) from None
            candidate.failure = Failure(FailureKind.LAUNCH, f"{type(error).__name__}: {error}"[:2000])
        self._await_first_launch(candidate, crash_log)
        crash_log.acquit(candidate.name)
        self._ranks.meet(self._backend)
        candidate.has_run = True
        return sample

    def _output_check(self, written: set[str]) -> verification.OutputCheck | None:
        verify = self._rules.verify
        if not callable(verify):
            return verification.OutputCheck(None) if verify else None
        values = {**self._launcher.binder.defaults, **self._call.given}
        for name in values.keys() & self._rules.zeroed:
            values[name] = arguments.map_tensors(values[name], torch.zeros_like)
        return verification.OutputCheck(verification.expected_outputs(verify, values, written))

    def _qualify(self, candidates: Sequence[Candidate], crash_log: CrashLog) -> None:
        """Launch each candidate once, and under `verify` check what it wrote. Sets their failures."""
        written = {name for candidate in candidates for name in candidate.loaded.binary.access.writes}
        written |= set(self._rules.written)
        check = self._output_check(written)
        launched = 0
        for candidate in candidates:
            if candidate.has_run and check is None:
                continue
            sample = self._launch_first(candidate, crash_log)
            if candidate.failure is None and check is not None:
                outputs = verification.outputs_of(self._protected.values, written)
                check.add(candidate.name, outputs, trusted=candidate.verified)
            sample.after(self._error(candidate))
            self._protected.survey(steering=True)
            launched += candidate.failure is None
            if launched == 1 and candidate.failure is None:
                self._protected.survey(steering=False)
        crash_log.end_first_launches()
        if launched > 1:  # the other configs may write to other places
            self._protected.survey(steering=False)
        rejected = {} if check is None else check.rejected()
        tied_somewhere = self._ranks.any(rejected is None)
        if rejected is None or tied_somewhere:
            raise CannotTime("its configs give different results, and no group of them is the largest")
        for candidate in candidates:
            if candidate.name in rejected:
                candidate.failure = Failure(FailureKind.MISMATCH, rejected[candidate.name])
            candidate.verified = check is not None and candidate.failure is None
        self._ranks.share_failures(candidates)

    def _measure(self, candidates: Sequence[Candidate]) -> list[float]:
        return self._ranks.measure(self._backend, self._clock, list(map(self._sample, candidates)))

    def _time_with(self, timer: Callable[..., Any], candidate: Candidate) -> Timing:
        """It counts the race's samples or, without a race, the timer's launches."""
        sample, raced = self._sample(candidate), candidate.timing
        if raced is None or self._rules.timer_judges_all:
            result = timer(sample, quantiles=_QUANTILES)
            return _as_timing(result, max(1, sample.launches))
        known = timers.Raced(sample, (raced.low_ms, raced.ms, raced.high_ms))
        return _as_timing(timer(known, quantiles=_QUANTILES), raced.samples)

    def _ask_timer(self, candidates: Sequence[Candidate], timer: Callable[..., Any]) -> Verdict:
        timings = {candidate: self._time_with(timer, candidate) for candidate in candidates}
        for candidate, timing in timings.items():
            candidate.timing = timing
        winner = min(candidates, key=lambda candidate: timings[candidate].ms)
        return Verdict([winner], noisy=not math.isfinite(timings[winner].ms))

    def _race(self, candidates: Sequence[Candidate]) -> Verdict:
        timer = self._rules.timer
        if timer is not None and self._rules.timer_judges_all:
            return self._ask_timer(candidates, timer)

        def measure(order: Sequence[int]) -> list[float]:
            return self._measure([candidates[index] for index in order])

        return verdicts.of_race(candidates, measure, steady=self._backend.steady)
