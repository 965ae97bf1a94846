"""The parties to a search: the candidates, their launches, and the ranks that time together."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import Build
from cachetune.core import events
from cachetune.core.records import Failure, FailureKind
from cachetune.runner import declarations
from cachetune.runner import protection as arguments
from cachetune.runner import race as timing
from cachetune.runtime import call as calls
from cachetune.runtime.backends.base import Grid, Program
from cachetune.runtime.configs import Config
from cachetune.tuning.problem import Problem, TrialRules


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
    supplied: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments with tensors that the config, a heuristic or a default gives, and not the caller."""

    def note_supplied(self, call: calls.Call, resolved: calls.Resolved) -> None:
        self.supplied = {
            name: value
            for name, value in resolved.values.items()
            if value is not call.given.get(name)
            and not (arguments.has_descriptor(value) and name in call.given and self.config.pre_hook)
            and any(True for _ in arguments.pointers_in(value))
        }


def has_hooks(problem: Problem, rules: TrialRules, entrants: Sequence[Entrant]) -> bool:
    own = problem.policy.kernel.jit.pre_run_hooks or any(entrant.config.pre_hook for entrant in entrants)
    return bool(own or rules.pre_hook or rules.post_hook)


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
                entrant.failure = Failure(FailureKind.LAUNCH, "it failed on another rank")


class Trial:
    """One entrant's launch, on the protected arguments."""

    def __init__(
        self, problem: Problem, rules: TrialRules, protection: arguments.Protection, entrant: Entrant
    ):
        self._policy, self._call, self._rules = problem.policy, problem.call, rules
        self._protection, self.entrant = protection, entrant
        self.grid: Grid = (0, 0, 0)
        self.values: dict[str, Any] = {}
        """Every parameter, from `before` until the launch."""
        self._for_hooks: dict[str, Any] = {}

    def hook_values(self) -> dict[str, Any]:
        """One dict from `before` to `after`, so that a hook can leave something in it for the next."""
        call = self._call.with_values(self._protection.values)
        self._for_hooks = self._for_hooks or calls.hook_values(call, self.entrant.config)
        return self._for_hooks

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
        self.grid = calls.launch_grid(self._call.grid, self._policy.grid_values(resolved))
        self.values = resolved.values
        calls.run_pre_run_hooks(self._policy.kernel, self._call, resolved)

    def launch(self) -> None:
        assert self.entrant.program is not None
        values, self.values = self.values, {}
        if events.launch_listeners:
            events.emit(events.Launched(self.entrant.program, values, trial=True))
        self.entrant.program.launch(self.grid, None, values)

    def after(self, error: Exception | None = None) -> None:
        if self._rules.post_hook is not None:
            self._rules.post_hook(self.hook_values(), exception=error)
        self._for_hooks = {}

    def __call__(self) -> None:
        self.before()
        self.launch()
        self.after()
