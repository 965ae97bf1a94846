"""What `precompile` and `tune` did, as it happens."""

import collections
import dataclasses
from collections.abc import Callable

_FAILURES_KEPT = 1000


@dataclasses.dataclass
class Report:
    advance: Callable[[int], None] = lambda steps: None
    """Told of progress, in configs for `precompile` and in calls for `tune`."""
    warn: Callable[[str], None] = lambda message: None
    """Told of each problem."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    problems: list[str] = dataclasses.field(default_factory=list)
    """Work that was asked for and is not done."""
    failures: list[str] = dataclasses.field(default_factory=list)
    """The first configs that do not compile. A search leaves those out, so they are no problem."""

    def problem(self, label: str, reason: str) -> None:
        self.problems.append(message := f"{label}: {reason}")
        self.warn(message)

    def failure(self, label: str, reason: str) -> None:
        if len(self.failures) < _FAILURES_KEPT:
            self.failures.append(f"{label}: {reason}")
