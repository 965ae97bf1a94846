"""Runs one key's function with a config: once to see that it compiles and works, then against the clock."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cachetune.compiler.schedule import Priority
from cachetune.core import CachetuneError, ConfigFailure, Failure, FailureKind, Settings, events
from cachetune.core.errors import CompileVetoed, is_out_of_memory
from cachetune.runner import verdicts
from cachetune.runner.candidate import Candidate
from cachetune.runner.crash_log import CrashLog, fate_of_launch
from cachetune.runner.verdicts import Verdict
from cachetune.runner.verification import OutputCheck, Outputs
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.impatience import Unbuilt
from cachetune.tools.sweep import outputs
from cachetune.tools.sweep.launches import Launch, Watch
from cachetune.tools.sweep.plan import Plan
from cachetune.tools.sweep.timing import Timer

MAX_RESTARTS = 100


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """So that a reference and a resumed sweep get the same inputs. The program's random state stays."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        yield


class FunctionRunner(contextlib.ExitStack):
    """It holds the key's inputs until it is closed."""

    def __init__(
        self, plan: Plan, values: Mapping[str, Any], backend: Backend, watch: Watch, now: Settings
    ) -> None:
        super().__init__()
        self._plan, self._values, self._backend, self._watch = plan, values, backend, watch
        self._settings = now
        with _seeded(backend.device), outputs.Filling() if plan.verify else contextlib.nullcontext():
            self._run = plan.setup(**values)
        if not callable(self._run):
            raise TypeError(f"setup must return a function run(config), not {self._run!r:.60}")
        self.launches: dict[Candidate, list[Launch]] = {}
        self._timer = Timer(plan.name, self._work_of, watch)
        self._written = outputs.Written()
        self._restarts: collections.Counter[Candidate] = collections.Counter()
        self.callback(self._let_go)
        if plan.verify:
            self.callback(events.subscribe(self._written.listen, launches=True))

    def _let_go(self) -> None:
        """A workspace that outlives the key must not keep its results for the next."""
        try:
            if not self._backend.stuck:
                self._written.restore()
        finally:
            for name in ("_run", "_timer", "_written", "_check"):
                vars(self).pop(name, None)

    def _work_of(self, candidate: Candidate) -> Callable[[], Any]:
        return functools.partial(self._run, self._plan.given[candidate.name])

    def _expected(self) -> Outputs | None:
        if not callable(self._plan.verify):
            return None
        with _seeded(self._backend.device):
            expected = outputs.named(self._plan.verify(**self._values))
        if not expected:
            raise ValueError("the verify function must return the tensors that run(config) should give")
        return expected

    @functools.cached_property
    def _check(self) -> OutputCheck:
        return OutputCheck(self._expected())

    def _failure_of(self, error: Exception) -> Failure:
        failure = self._watch.impatience.failure
        if failure is not None:
            return failure
        is_short = is_out_of_memory(error) or isinstance(error, OSError)
        kind = FailureKind.MACHINE if is_short else FailureKind.LAUNCH
        return Failure(kind, f"{type(error).__name__}: {error}"[:2000])

    def _call(self, candidate: Candidate) -> object:
        with contextlib.ExitStack() as stack:
            if self._plan.verify:
                stack.enter_context(self._written.afresh())
            stack.enter_context(self._watch.impatience.in_this_thread(candidate.name))
            launches = stack.enter_context(self._watch.noting())
            result = self._work_of(candidate)()
        self.launches[candidate] = launches
        return result

    def attempt(self, candidate: Candidate, crash_log: CrashLog, *, checked: bool = True) -> None:
        """Afterwards it `has_run`, has a `failure`, or has the `build` that it needs next."""
        result = None
        crash_log.begin(candidate.name)
        try:
            result = self._call(candidate)
            candidate.has_run = True
        except Unbuilt as unbuilt:
            candidate.build = unbuilt.build
            self._restarts[candidate] += 1
            if self._restarts[candidate] > MAX_RESTARTS:
                reason = (
                    f"it has needed over {MAX_RESTARTS} binaries: does a constexpr change with each call?"
                )
                candidate.failure = Failure(FailureKind.LAUNCH, reason)
        except Exception as error:
            candidate.failure = self._failure_of(error)
        fatal = fate_of_launch(self._backend, self._settings.trial_timeout)
        if fatal is not None:
            crash_log.condemn(candidate.name, fatal)
            raise CachetuneError(
                f"{self._plan.name}: the config [{candidate.name}] took the GPU down: {fatal.reason}. "
                "Start the sweep again, and it goes on without that config."
            )
        crash_log.acquit(candidate.name)
        if candidate.has_run and checked and self._plan.verify:
            self._check_outputs(candidate, result)

    def _check_outputs(self, candidate: Candidate, result: object) -> None:
        if callable(self._plan.verify) and not outputs.named(result):
            raise ValueError("with a verify function, run(config) must return the tensors to compare")
        found = self._written.outputs(result)
        if outputs.are_all_nan(found):
            candidate.failure = Failure(FailureKind.MISMATCH, "its outputs are all NaN")
        else:
            self._check.add(candidate.name, found)

    def is_tied(self) -> bool:
        return self._check.rejected() is None

    def compile_ahead(self, candidate: Candidate) -> None:
        """Guess its binaries from a config with the same kwargs. An attempt finds only one at a time."""
        like = next(
            (other for other in self.launches if other.config.kwargs == candidate.config.kwargs), None
        )
        if like is None:
            return
        impatience, theirs = self._watch.impatience, like.config.all_kwargs()
        changes = {
            name: value for name, value in candidate.config.all_kwargs().items() if theirs.get(name) != value
        }
        for launch in self.launches[like]:
            variant = launch.binary and impatience.variants.get(launch.binary.key)
            if variant and all(variant.request.options.get(name) == theirs.get(name) for name in changes):
                with contextlib.suppress(ConfigFailure, CompileVetoed):
                    guess = variant.with_options(changes)
                    impatience.expect(
                        self._backend.submit(guess, candidate.name, self._settings, Priority.AHEAD)
                    )

    def reject_wrong(self, candidates: Sequence[Candidate]) -> None:
        """Set the failure of each whose outputs are wrong, going by all the outputs so far."""
        rejected = self._check.rejected()
        if rejected is None:
            reason = "its configs give different results, and no group of them is the largest"
            raise CachetuneError(f"{self._plan.name} cannot be verified: {reason}")
        for candidate in candidates:
            if candidate.name in rejected:
                candidate.failure = Failure(FailureKind.MISMATCH, rejected[candidate.name])
            candidate.verified = candidate.failure is None

    def screen(self, candidates: Sequence[Candidate]) -> Candidate:
        with self._backend.clock(take_turn=True) as clock:
            return verdicts.screen(candidates, self._timer.measure(clock, candidates))

    def race(self, candidates: Sequence[Candidate]) -> Verdict:
        with self._backend.clock(take_turn=True) as clock:
            measure = self._timer.measure(clock, candidates)
            return verdicts.of_race(candidates, measure, steady=self._backend.steady)
