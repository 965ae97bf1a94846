"""Searches that other processes do, each with a GPU of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from cachetune.core import Tuning

ATTEMPTS = 3
"""A search notes the config that ended its process, and the next attempt leaves that one out."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    label: str
    status: str
    """`tuned`, `stored`, `unsearched` or `skipped`."""
    reason: str = ""
    spoils_worker: bool = False
    """An error was raised, after which the process's GPU may be unusable."""
    tuning: Tuning | None = None
    """The result of a sweep's job."""


class Work(Protocol):
    """It is sent to each worker, and so is each job."""

    def start(self) -> Callable[[Any], list[Outcome]]:
        """In the worker. Gives the function that does a job."""

    def labels(self, job: Any) -> list[str]:
        """Of the job's outcomes."""

    def kernels(self, job: Any) -> tuple[str, ...]:
        """Those whose stored entries a cluster's node needs for the job."""
