"""Launching candidates on protected arguments: once to see that they work, then against the clock."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from cachetune import arguments, calls, declarations, events, notices, timing, verification
from cachetune._triton.kernel import Variant
from cachetune.backends.base import Clock, Program
from cachetune.compiling.compiler import Build
from cachetune.configs import Config
from cachetune.errors import CachetuneError
from cachetune.incidents import Journal
from cachetune.policy import Problem, TrialRules
from cachetune.records import Failure

TIMER_FINALISTS = 3


class CannotTime(CachetuneError):
    """The kernel cannot be timed, and trying again would change nothing."""


@dataclasses.dataclass(eq=False)
class Entrant:
    """A candidate, and what one search has learned of it so far."""

    name: str
    config: Config
    variant: Variant | None = None
    build: Build | None = None
    program: Program | None = None
    failure: Failure | None = None
    timing: timing.Timing | None = None
    verified: bool = False
    has_run: bool = False


class Team:
    """The ranks that time a kernel together. For an ordinary kernel it is this process alone."""

    def __init__(self, gather: declarations.Gather | None) -> None:
        self._gather = gather
        self.shared = gather is not None

    def highest(self, numbers: Sequence[float]) -> list[float]:
        """The largest that any rank has in each place. This is also a barrier."""
        rows = [numbers] if self._gather is None else self._gather([float(number) for number in numbers])
        return [max(column) for column in zip(*rows, strict=True)]

    def share_failures(self, entrants: Sequence[Entrant]) -> None:
        for entrant, failed in zip(
            entrants, self.highest([e.failure is not None for e in entrants]), strict=True
        ):
            if failed and entrant.failure is None:
                entrant.failure = Failure("launch", "it failed on another rank")


class Trial:
    """One entrant's launch, on the protected arguments."""

    def __init__(
        self, problem: Problem, rules: TrialRules, protection: arguments.Protection, entrant: Entrant
    ):
        self._policy, self._call, self._rules = problem.policy, problem.call, rules
        self._protection, self.entrant = protection, entrant
        self._values: dict[str, Any] = {}

    def hook_values(self) -> dict[str, Any]:
        return calls.hook_values(self._call.with_values(self._protection.values), self.entrant.config)

    def before(self) -> None:
        self._protection.reset()
        config, rules, given = self.entrant.config, self._rules, self._protection.values
        if config.pre_hook is not None:
            config.pre_hook(self.hook_values())
        if rules.pre_hook is not None:
            rules.pre_hook(self.hook_values())
        for name in rules.zeroed:
            for tensor in arguments.tensors_in(given.get(name)):
                tensor.detach().zero_()
        resolved = self._policy.resolve(self._call.with_values(given), config)
        self._grid = calls.launch_grid(self._call.grid, self._policy.grid_values(resolved))
        self._values = resolved.values

    def launch(self) -> None:
        assert self.entrant.program is not None
        values, self._values = self._values, {}
        if events.launch_listeners:
            events.emit(events.Launched(self.entrant.program, values, trial=True))
        self.entrant.program.launch(self._grid, None, values)

    def after(self, error: Exception | None = None) -> None:
        if self._rules.post_hook is not None:
            self._rules.post_hook(self.hook_values(), exception=error)

    def __call__(self) -> None:
        self.before()
        self.launch()
        self.after()


def _restores_the_rest(problem: Problem, rules: TrialRules, written: set[str]) -> bool:
    """Whether the user has seen to what a kernel writes through pointers that it loads.

    A tensor that the kernel itself writes, or that could be the table of pointers, is no sign of that.
    """
    named = {*rules.written, *rules.zeroed} - written
    tensors = [tensor for name in named for tensor in arguments.tensors_in(problem.call.given.get(name))]
    return rules.post_hook is not None or any(t.dtype not in (torch.int64, torch.uint64) for t in tensors)


def protect(problem: Problem, rules: TrialRules, entrants: Sequence[Entrant]) -> arguments.Protection:
    """Raises `CannotTime` if some write could not be undone."""
    given, backend = problem.call.given, problem.backend
    accesses = [entrant.program.binary.access for entrant in entrants if entrant.program is not None]
    written = {name for access in accesses for name in access.writes}
    read = {name for access in accesses for name in access.reads}
    foreign = any(access.indirect for access in accesses) or any(
        not isinstance(pointer, torch.Tensor)
        for name in written & given.keys()
        for pointer in list(arguments.pointers_in(given[name])) or [given[name]]
        if pointer is not None
    )
    declaration = declarations.declared(problem.policy.kernel.jit)
    if foreign and not (
        declaration.repeatable or declaration.gather or _restores_the_rest(problem, rules, written)
    ):
        raise CannotTime(
            "it writes to memory that is no tensor argument's, so trials could not be undone. Name those "
            "tensors in restore_value, or call cachetune.declare(kernel, repeatable=True) if repeats "
            "do no harm"
        )
    in_place = foreign or declaration.gather is not None
    written |= {*rules.written, *rules.zeroed}
    if in_place or rules.pre_hook or rules.post_hook or any(entrant.config.pre_hook for entrant in entrants):
        written = read = set(given)  # a hook, or a loaded pointer, can lead to any of them
    return arguments.Protection(
        given, written=written, read=read, device=backend.device, allocate=backend.allocate, in_place=in_place
    )


def _as_timing(result: Any) -> timing.Timing:
    times = [float(result)] * 3 if isinstance(result, numbers.Real) else [float(time) for time in result]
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

    def _survives(self, entrant: Entrant, journal: Journal) -> None:
        """Wait for a first launch. A crash or a hang has cost the process its device, so it is an error."""
        timeout = self._problem.settings.trial_timeout
        try:
            if self._backend.settle(timeout):
                return
            failure = Failure("hang", f"it had not finished after {timeout:g} s (trial_timeout)")
        except RuntimeError as error:
            failure = Failure("crash", str(error).strip().partition("\n")[0])
        self._backend.stuck = True
        journal.condemn(entrant.name, failure)
        raise CachetuneError(
            f"{self._problem.key.kernel}: the config [{entrant.name}] took the GPU down: {failure.reason}. "
            "The next start skips it. With the isolate setting a process survives such a config."
        )

    def _run_first(self, entrant: Entrant, journal: Journal) -> None:
        trial, error = self.trial(entrant), None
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
                error = raised
                entrant.failure = Failure("launch", f"{type(raised).__name__}: {raised}"[:2000])
            self._survives(entrant, journal)
        self._meet()
        entrant.has_run = True
        if error is not None:
            trial.after(error)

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
            self._run_first(entrant, journal)
            if entrant.failure is None:
                if jury is not None:
                    outputs = verification.outputs_of(self._protection.values, written)
                    jury.hear(entrant.name, outputs, trusted=entrant.verified)
                self.trial(entrant).after()
        rejected = {} if jury is None else jury.verdict()
        if self._team.highest([rejected is None])[0] or rejected is None:
            raise CannotTime("its configs give different results, and no group of them is the largest")
        for entrant in entrants:
            entrant.verified = jury is not None and entrant.failure is None and entrant.name not in rejected
            if entrant.name in rejected:
                entrant.failure = Failure("mismatch", rejected[entrant.name])
        self._team.share_failures(entrants)

    def report(self, entrant: Entrant) -> None:
        """Let the user's hooks see a config that could not be launched, as they would under Triton."""
        if self._rules.post_hook is not None and entrant.failure is not None:
            if self._rules.pre_hook is not None:
                self._rules.pre_hook(self.trial(entrant).hook_values())
            self.trial(entrant).after(CachetuneError(entrant.failure.reason))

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
            return self._judge(entrants, timer)[0], False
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
                notices.once(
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


@contextlib.contextmanager
def open_arena(problem: Problem, entrants: Sequence[Entrant], team: Team) -> Iterator[Arena]:
    """Afterwards the caller's tensors are as they were, and all memory is given back."""
    backend, rules = problem.backend, problem.policy.rules(problem.settings, on_gpu=problem.backend.steady)
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.on_stream(problem.call.stream))
        try:
            clock = stack.enter_context(backend.clock(take_turn=not team.shared))
            protection = protect(problem, rules, entrants)
        except MemoryError:
            team.highest([True])
            raise
        stack.callback(lambda: None if backend.stuck else backend.drain())
        stack.callback(lambda: protection.close(restore=not backend.stuck))
        if team.highest([False])[0]:
            raise MemoryError("another rank has no room")
        yield Arena(problem, rules, protection, clock, team)
    team.highest([0.0])  # no rank may launch for real while another is still restoring


def bench(problem: Problem, entrant: Entrant) -> float:
    """Milliseconds for one loaded entrant, on protected arguments."""
    backend, rules = problem.backend, problem.policy.rules(problem.settings, on_gpu=problem.backend.steady)
    with (
        backend.on_stream(problem.call.stream),
        contextlib.closing(protect(problem, rules, [entrant])) as protection,
    ):
        return backend.bench(Trial(problem, rules, protection, entrant))
