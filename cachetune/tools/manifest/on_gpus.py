"""Spreads searches over this machine's GPUs, with a process on each. A crash costs only its own key."""

import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

import torch

from cachetune.compiler import capacity
from cachetune.core import Settings, children, settings
from cachetune.tools.manifest.work import ATTEMPTS, Outcome, Work


def main(channel: int) -> None:
    """The child: it is told its GPU, and then does one job after another."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr  # which is not buffered, so that a crash loses no line
    connection = Connection(channel)
    with contextlib.suppress(EOFError, BrokenPipeError):
        gpu, work, wanted = connection.recv()
        settings.configure(**dataclasses.asdict(wanted))
        if gpu is not None:
            torch.cuda.set_device(gpu)
        do = work.start()
        while True:
            connection.send(do(connection.recv()))


class _Worker(children.Child):
    def __init__(self, gpu: int | None, work: Work, wanted: Settings) -> None:
        super().__init__(__name__, quiet=False)
        self.gpu = gpu
        self.send((gpu, work, wanted))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it has died, which `outcomes` reports
            self.connection.send(message)

    def outcomes(self, labels: list[str]) -> list[Outcome]:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            reason = f"its process ended with status {self.stop(patience=5)}"
            return [Outcome(label, "skipped", reason, spoils_worker=True) for label in labels]


def visible(now: Settings) -> list[int | None]:
    count = torch.cuda.device_count() if now.backend != "interpreter" and torch.cuda.is_available() else 0
    return [*range(count)] or [None]


def spread(jobs: Sequence[object], work: Work, now: Settings, gpus: list[int | None]) -> Iterator[Outcome]:
    gpus = gpus[: len(jobs)]
    waiting = collections.deque((job, 1) for job in jobs)
    compilers = max(1, capacity.worker_count(now) // max(1, len(gpus)))
    wanted = dataclasses.replace(now, mode="tune", jobs=compilers)
    idle: list[_Worker] = []
    busy: dict[object, tuple[_Worker, object, int]] = {}
    try:
        while waiting or busy:
            while waiting and (idle or gpus):
                worker = idle.pop() if idle else _Worker(gpus.pop(), work, wanted)
                job, attempt = waiting.popleft()
                busy[worker.connection] = (worker, job, attempt)
                worker.send(job)
            for connection in wait([worker.connection for worker, _, _ in busy.values()]):
                worker, job, attempt = busy[connection]
                outcomes = worker.outcomes(work.labels(job))
                del busy[connection]
                if any(outcome.spoils_worker for outcome in outcomes):
                    worker.stop()
                    gpus.append(worker.gpu)
                    if worker.gpu is not None and attempt < ATTEMPTS:
                        waiting.append((job, attempt + 1))
                        continue
                else:
                    idle.append(worker)
                yield from outcomes
    finally:
        for worker in idle:
            worker.stop(patience=5)
        for worker, _, _ in busy.values():
            worker.stop()
