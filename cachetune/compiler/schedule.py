"""The order in which the compiles of all kernels start."""

import bisect
import dataclasses
import enum
import itertools
import time
from collections.abc import Callable, Iterator

from cachetune._triton.stages import Job, Outcome

LONG_SECONDS = 1.0
"""Of the compiles ahead of their calls, those that are expected to take longer than this start first."""


class Priority(enum.IntEnum):
    """The highest goes first."""

    SPECULATIVE = 0
    """It may never be needed, so it gives up its worker to any other."""
    AHEAD = 1
    """A later call will need it."""
    NORMAL = 2
    """A call waits for it, and for others."""
    URGENT = 3
    """A call waits for this one alone, so it may have a worker beyond the limit."""


@dataclasses.dataclass(eq=False)
class Task:
    job: Job
    timeout: float
    finish: Callable[[Outcome, float], None]
    """Called once, from a thread of the pool, with the outcome and its milliseconds."""
    expected_seconds: float = 0.0
    priority: Priority = Priority.NORMAL
    rank: int = 0
    """Among speculative tasks the lowest goes first."""
    started: float | None = None
    """By the monotonic clock."""
    first: "Task | None" = None
    """The task that it has turned out to be a twin of."""
    twins: list["Task"] = dataclasses.field(default_factory=list)
    outcome: Outcome | None = None
    cancelled: bool = False
    retried: bool = False
    may_yield: bool = False
    """It has been speculative ever since it started."""
    yielded: bool = False

    @property
    def seconds(self) -> float:
        """How long it has been running."""
        return 0.0 if self.started is None else time.monotonic() - self.started


_Place = tuple[int, float, int]


def _precedence(task: Task) -> float:
    if task.priority is Priority.SPECULATIVE:
        return task.rank
    if task.priority is Priority.AHEAD and task.expected_seconds > LONG_SECONDS:
        return -task.expected_seconds
    return 0


class Schedule:
    """The tasks that have not started, in order. Equals keep the order in which they were added."""

    def __init__(self) -> None:
        self._line: list[tuple[_Place, Task]] = []
        self._places: dict[Task, _Place] = {}
        self._tickets = itertools.count()

    def add(self, task: Task) -> None:
        place = self._places[task] = (-task.priority, _precedence(task), next(self._tickets))
        bisect.insort(self._line, (place, task))

    def discard(self, task: Task) -> bool:
        """Says whether it was there."""
        place = self._places.pop(task, None)
        if place is not None:
            del self._line[bisect.bisect_left(self._line, (place,))]
        return place is not None

    def count_from(self, priority: Priority) -> int:
        """How many have this priority or a higher one."""
        return bisect.bisect_left(self._line, ((1 - priority,),))

    def __iter__(self) -> Iterator[Task]:
        return (task for _, task in self._line)

    def __len__(self) -> int:
        return len(self._line)
