"""Spreads `tune` over this machine's GPUs, with a process on each. A crash costs only its own key."""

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
from cachetune.tools.manifest.manifest import Line
from cachetune.tools.manifest.tune import ATTEMPTS, Outcome, Plan, Searcher


def main(channel: int) -> None:
    """The child: it is told its GPU, and then searches one group of calls after another."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr  # which is not buffered, so that a crash loses no line
    connection = Connection(channel)
    with contextlib.suppress(EOFError, BrokenPipeError):
        gpu, plan, wanted = connection.recv()
        settings.configure(**dataclasses.asdict(wanted))
        if gpu is not None:
            torch.cuda.set_device(gpu)
        searcher = Searcher(plan)
        while True:
            connection.send(list(searcher.search(connection.recv())))


class _Worker(children.Child):
    def __init__(self, gpu: int | None, plan: Plan, wanted: Settings) -> None:
        super().__init__(__name__, quiet=False)
        self.gpu = gpu
        self.send((gpu, plan, wanted))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it has died, which `outcomes` reports
            self.connection.send(message)

    def outcomes(self, group: list[Line]) -> list[Outcome]:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            reason = f"its process ended with status {self.stop(patience=5)}"
            return [Outcome(line.label, "skipped", reason, spoils_worker=True) for line in group]


def _gpus(now: Settings) -> list[int | None]:
    count = torch.cuda.device_count() if now.backend != "interpreter" and torch.cuda.is_available() else 0
    return [*range(count)] or [None]


def tune(groups: Sequence[list[Line]], plan: Plan, now: Settings) -> Iterator[Outcome]:
    gpus = _gpus(now)[: len(groups)]
    waiting = collections.deque((group, 1) for group in groups)
    jobs = max(1, capacity.worker_count(now) // max(1, len(gpus)))
    wanted = dataclasses.replace(now, mode="tune", jobs=jobs)
    idle: list[_Worker] = []
    busy: dict[object, tuple[_Worker, list[Line], int]] = {}
    try:
        while waiting or busy:
            while waiting and (idle or gpus):
                worker = idle.pop() if idle else _Worker(gpus.pop(), plan, wanted)
                group, attempt = waiting.popleft()
                busy[worker.connection] = (worker, group, attempt)
                worker.send(group)
            for connection in wait([worker.connection for worker, _, _ in busy.values()]):
                worker, group, attempt = busy[connection]
                outcomes = worker.outcomes(group)
                del busy[connection]
                if any(outcome.spoils_worker for outcome in outcomes):
                    worker.stop()
                    gpus.append(worker.gpu)
                    if worker.gpu is not None and attempt < ATTEMPTS:
                        waiting.append((group, attempt + 1))
                        continue
                else:
                    idle.append(worker)
                yield from outcomes
    finally:
        for worker in idle:
            worker.stop(patience=5)
        for worker, _, _ in busy.values():
            worker.stop()
