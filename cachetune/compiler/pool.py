"""The process-wide pool of compile workers, each driven by a thread of its own."""

import functools
import threading
import time

from cachetune._triton import stages
from cachetune._triton.stages import Outcome
from cachetune.compiler.processes import Template, Worker
from cachetune.compiler.schedule import Priority, Schedule, Task
from cachetune.core import ConfigFailure, Failure, FailureKind, Target, log, process

IDLE_SECONDS = 20.0
"""A worker with nothing to do ends after this. The template ends with the last one."""
FIRST_JOB_SECONDS = 120.0
"""How long a template that was started with the program waits for a job."""

CANCELLED = Failure(FailureKind.MACHINE, "cancelled")
_TWINS_REMEMBERED = 128


class Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue = Schedule()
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
            self._queue.add(task)
            self._staff()
            if not self._threads:
                self._queue.discard(task)
                raise ConfigFailure(FailureKind.MACHINE, "no thread could be started for the compile")

    def start(self, target: Target | None = None) -> None:
        """Let the template import Triton meanwhile. Without a target, no compile is in sight yet."""
        with self._changed:
            if self._template is None:
                try:
                    self._template = Template(target)
                except OSError:
                    return
                # The thread ends the template again if no job comes.
                self._add_thread(FIRST_JOB_SECONDS if target is None else IDLE_SECONDS)

    def has_workers(self) -> bool:
        """Whether a task would start without waiting for the template."""
        with self._changed:
            return self._template is not None and bool(self._workers)

    def reschedule(self, task: Task, priority: Priority, rank: int | None = None) -> None:
        with self._changed:
            rank = task.rank if rank is None else rank
            if (priority, rank) == (task.priority, task.rank):
                return
            task.priority, task.rank = priority, rank
            task.may_yield &= priority is Priority.SPECULATIVE
            if self._queue.discard(task):
                self._queue.add(task)
                self._staff()

    def cancel(self, tasks: list[Task]) -> None:
        """Drop these tasks, and kill the workers that are on them."""
        with self._changed:
            dropped = [task for task in tasks if self._queue.discard(task)]
            for task in tasks:
                task.cancelled = True
                worker = self._running.get(task)
                if worker is not None:
                    worker.kill()
        for task in dropped:
            task.finish(CANCELLED, 0.0)

    def _add_thread(self, patience: float) -> bool:
        try:
            threading.Thread(
                target=self._serve, args=[patience], name="cachetune-compile", daemon=True
            ).start()
        except RuntimeError:  # the process may have no more
            return False
        self._threads += 1
        return True

    def _staff(self) -> None:
        busy = len(self._running)
        for_all = min(busy + len(self._queue), self._limit)
        for_urgent = min(busy + self._queue.count_from(Priority.URGENT), self._limit + 1)
        while self._threads < max(for_all, for_urgent):
            if not self._add_thread(IDLE_SECONDS):
                break
        self._make_room()
        self._changed.notify_all()

    def _make_room(self) -> None:
        """Stop a speculative compile for each other one that lacks a worker. The youngest lose the least."""
        staying = {
            task: worker for task, worker in self._running.items() if not (task.yielded or task.cancelled)
        }
        waiting = self._queue.count_from(Priority.AHEAD)
        lacking = min(waiting, len(staying) + waiting - self._limit)
        for task, worker in reversed(staying.items()):
            awaited = any(twin.priority is not Priority.SPECULATIVE for twin in task.twins)
            if lacking > 0 and task.may_yield and worker is not None and not awaited:
                task.yielded = True
                worker.kill()
                lacking -= 1

    def _next(self) -> Task | None:
        """Speculation leaves a quarter of the workers free, so that it seldom has to be stopped."""
        first = next(iter(self._queue), None)
        if first is None or first.priority is Priority.URGENT:
            return first
        reserved = self._limit // 4 if first.priority is Priority.SPECULATIVE else 0
        return first if len(self._running) < self._limit - reserved else None

    def _take(self, patience: float) -> Task | None:
        with self._changed:
            task = self._changed.wait_for(self._next, patience)
            if task is None:
                self._threads -= 1
            else:
                self._queue.discard(task)
                self._running[task] = None
                task.may_yield = task.priority is Priority.SPECULATIVE
            return task

    def _serve(self, patience: float) -> None:
        worker = None
        while task := self._take(patience):
            patience = IDLE_SECONDS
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
            task.started = time.monotonic()
            self._make_room()
        if worker is not None:
            return worker.run(task.job, task.timeout, functools.partial(self._join_twin, task))
        return stages.run(task.job)

    def _can_pass_on(self, task: Task) -> bool:
        """Whether it has a binary, or is on its way to one."""
        if task.outcome is None:
            return task in self._running and not (task.cancelled or task.yielded)
        return not isinstance(task.outcome, Failure)

    def _join_twin(self, task: Task, digest: str) -> bool:
        with self._changed:
            first = self._by_ttgir.get(digest)
            if first is None or first is task or not self._can_pass_on(first):
                self._by_ttgir[digest] = task
                if len(self._by_ttgir) > _TWINS_REMEMBERED:
                    del self._by_ttgir[next(iter(self._by_ttgir))]
                return False
            task.first = first
            return True

    def _queue_again(self, tasks: list[Task]) -> None:
        for task in tasks:
            task.started, task.yielded = None, False
            self._queue.add(task)

    def _follow(self, twin: Task) -> Outcome | None:
        """Its first's binary, unless that is still to come or never will."""
        first = twin.first
        if first is None or not self._can_pass_on(first):
            self._queue_again([twin])
            return None
        if first.outcome is None:
            first.twins.append(twin)
        return first.outcome

    def _is_worth_another_try(self, task: Task, failure: Failure) -> bool:
        """After one crash it is, as the worker may have been killed from outside, for want of memory."""
        if task.yielded:
            return True
        crashed = failure.kind is FailureKind.COMPILER_CRASH and not task.retried
        task.retried |= crashed
        return crashed

    def _settle(self, task: Task, outcome: Outcome | None, milliseconds: float) -> None:
        """`outcome` is `None` for a twin. Only a running task has twins that wait for it."""
        with self._changed:
            del self._running[task]
            twins, task.twins = task.twins, []
            if task.cancelled:
                outcome = CANCELLED
            elif outcome is None:
                outcome = self._follow(task)
            elif isinstance(outcome, Failure) and self._is_worth_another_try(task, outcome):
                outcome = None
                self._queue_again([task])
            if outcome is None or task.cancelled:
                self._queue_again(twins)
                twins = []
            task.outcome, task.first = outcome, None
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
