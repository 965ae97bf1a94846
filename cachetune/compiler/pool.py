"""The process-wide pool of compile workers, each driven by a thread of its own."""

import dataclasses
import enum
import functools
import threading
from collections.abc import Callable

from cachetune._triton import stages
from cachetune._triton.stages import Outcome
from cachetune.compiler.processes import Template, Worker
from cachetune.core import ConfigFailure, Failure, FailureKind, Target, log, process

IDLE_SECONDS = 20.0
"""A worker with nothing to do ends after this. The template ends with the last one."""

CANCELLED = Failure(FailureKind.MACHINE, "cancelled")
_TWINS_REMEMBERED = 128


class Priority(enum.IntEnum):
    """The highest goes first. Equals go in the order in which they were submitted."""

    NORMAL = 0
    URGENT = 1
    """A call waits for this one alone, so it may have a worker beyond the limit."""


@dataclasses.dataclass(eq=False)
class Task:
    job: stages.Job
    timeout: float
    finish: Callable[[Outcome, float], None]
    """Called once, from a thread of the pool, with the outcome and its milliseconds."""
    priority: Priority = Priority.NORMAL
    twins: list["Task"] = dataclasses.field(default_factory=list)
    outcome: Outcome | None = None
    cancelled: bool = False
    retried: bool = False


class Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[Task] = []
        self._running: dict[Task, Worker | None] = {}
        self._by_ttgir: dict[str, Task] = {}
        self._workers: set[Worker] = set()
        self._threads = 0
        self._limit = 1
        self._template: Template | None = None

    def submit(self, task: Task, priority: Priority, limit: int) -> None:
        """Raises `ConfigFailure` if there is no thread to serve it."""
        with self._changed:
            task.priority = priority
            self._limit = limit
            self._queue.append(task)
            self._staff()
            if not self._threads:
                self._queue.remove(task)
                raise ConfigFailure(FailureKind.MACHINE, "no thread could be started for the compile")

    def start(self, target: Target) -> None:
        """Let the template import Triton while the caller is still running the front end."""
        with self._changed:
            if self._template is None:
                try:
                    self._template = Template(target)
                except OSError:
                    return
                self._add_thread()  # which ends the template again if no job comes

    def has_workers(self) -> bool:
        """Whether a task would start without waiting for the template."""
        with self._changed:
            return self._template is not None and bool(self._workers)

    def hurry(self, task: Task, priority: Priority) -> None:
        with self._changed:
            if priority > task.priority:
                task.priority = priority
                self._staff()

    def cancel(self, tasks: list[Task]) -> None:
        """Drop these tasks, and kill the workers that are on them."""
        with self._changed:
            dropped = [task for task in tasks if task in self._queue]
            self._queue = [task for task in self._queue if task not in dropped]
            for task in tasks:
                task.cancelled = True
                worker = self._running.get(task)
                if worker is not None:
                    worker.kill()
        for task in dropped:
            task.finish(CANCELLED, 0.0)

    def _add_thread(self) -> bool:
        try:
            threading.Thread(target=self._serve, name="cachetune-compile", daemon=True).start()
        except RuntimeError:  # the process may have no more
            return False
        self._threads += 1
        return True

    def _staff(self) -> None:
        urgent = sum(task.priority is Priority.URGENT for task in self._queue)
        busy = len(self._running)
        for_all = min(busy + len(self._queue), self._limit)
        for_urgent = min(busy + urgent, self._limit + 1)
        while self._threads < max(for_all, for_urgent):
            if not self._add_thread():
                break
        self._changed.notify_all()

    def _next(self) -> Task | None:
        first = max(self._queue, key=lambda task: task.priority, default=None)
        if first is None or first.priority is Priority.URGENT:
            return first
        return first if len(self._running) < self._limit else None

    def _take(self) -> Task | None:
        with self._changed:
            task = self._changed.wait_for(self._next, IDLE_SECONDS)
            if task is None:
                self._threads -= 1
            else:
                self._queue.remove(task)
                self._running[task] = None
            return task

    def _serve(self) -> None:
        worker = None
        while task := self._take():
            try:
                if worker is None or not worker.usable:
                    self._release(worker)
                    worker = self._hire(task.job.target)
                outcome, milliseconds = self._run(task, worker)
            except Exception as error:  # whatever went wrong, somebody is waiting for this task
                outcome = Failure(FailureKind.MACHINE, f"it could not be sent to a worker: {error!r}")
                milliseconds = 0.0
                if worker is not None:
                    worker.kill()
            self._settle(task, outcome, milliseconds)
        self._release(worker)
        with self._changed:
            template = self._template if self._threads == 0 else None
            if template is not None:
                self._template = None
                self._by_ttgir.clear()
        if template is not None:
            template.close()

    def _hire(self, target: Target) -> Worker | None:
        try:
            with self._changed:
                if self._template is None or not self._template.alive():
                    self._template = Template(target)
                template = self._template
            worker = Worker(template)
        except (OSError, EOFError) as error:
            log.once("no workers", f"cannot start compile workers ({error!r}); compiling in this process")
            return None
        with self._changed:
            self._workers.add(worker)
        return worker

    def _release(self, worker: Worker | None) -> None:
        if worker is not None:
            worker.close()
            with self._changed:
                self._workers.discard(worker)

    def _run(self, task: Task, worker: Worker | None) -> tuple[Outcome | None, float]:
        with self._changed:
            if task.cancelled:
                return CANCELLED, 0.0
            self._running[task] = worker
        if worker is not None:
            return worker.run(task.job, task.timeout, functools.partial(self._join_twin, task))
        return stages.run(task.job)

    def _join_twin(self, task: Task, digest: str) -> bool:
        with self._changed:
            first = self._by_ttgir.get(digest)
            if first is None or first is task or first.cancelled or isinstance(first.outcome, Failure):
                self._by_ttgir[digest] = task
                if len(self._by_ttgir) > _TWINS_REMEMBERED:
                    del self._by_ttgir[next(iter(self._by_ttgir))]
                return False
            if first.outcome is None:
                first.twins.append(task)
            else:
                task.outcome = first.outcome
            return True

    def _settle(self, task: Task, outcome: Outcome | None, milliseconds: float) -> None:
        with self._changed:
            del self._running[task]
            if outcome is None:  # a twin: either its outcome is known by now, or the first will pass it on
                outcome = task.outcome
            elif task.cancelled:
                outcome = CANCELLED
                self._queue += task.twins
                task.twins = []
            elif (
                isinstance(outcome, Failure)
                and outcome.kind is FailureKind.COMPILER_CRASH
                and not task.retried
            ):
                # The worker may have been killed from outside, for want of memory perhaps.
                task.retried, outcome = True, None
                self._queue.append(task)
            twins = []
            if outcome is not None:
                task.outcome = outcome
                twins, task.twins = task.twins, []
            self._staff()
        if outcome is not None:
            for each in (task, *twins):
                each.finish(outcome, milliseconds)

    def close(self) -> None:
        """End every process now."""
        with self._changed:
            tasks = [*self._queue, *self._running]
            template, self._template = self._template, None
            for worker in self._workers:
                worker.kill()
        self.cancel(tasks)
        if template is not None:
            template.close()

    def idle(self) -> bool:
        with self._changed:
            return not self._queue and all(task.cancelled for task in self._running)

    def disown(self) -> None:
        """In a forked child: let go of the parent's processes."""
        if self._template is not None:
            self._template.disown()
        for worker in self._workers:
            worker.close()


pool = process.Part(Pool, at_fork=Pool.disown, at_exit=Pool.close)
