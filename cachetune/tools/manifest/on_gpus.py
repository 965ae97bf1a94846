"""Spreads `tune` over this machine's GPUs, with a process on each. A crash costs only its own key."""

from __future__ import annotations

import collections
import dataclasses
import multiprocessing.connection
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cachetune.compiler import builds as compiler
from cachetune.core import settings
from cachetune.core.settings import Settings
from cachetune.tools.manifest.manifest import Line
from cachetune.tools.manifest.tune import ATTEMPTS, Outcome, Plan, Searcher


def _serve(connection: Any, gpu: int | None, plan: Plan, wanted: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings.configure(**dataclasses.asdict(wanted))
    if gpu is not None:
        torch.cuda.set_device(gpu)
    searcher = Searcher(plan)
    try:
        while True:
            connection.send(list(searcher.search(connection.recv())))
    except (EOFError, BrokenPipeError):
        return


class _Worker:
    def __init__(self, gpu: int | None, plan: Plan, wanted: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.gpu = gpu
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, gpu, plan, wanted))
        self._process.start()
        theirs.close()

    def stop(self, patience: float = 0.0) -> int | None:
        self.connection.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join(10)
        return self._process.exitcode

    def start(self, group: list[Line]) -> None:
        try:
            self.connection.send(group)
        except OSError:  # it has died, which `outcomes` reports
            return

    def outcomes(self, group: list[Line]) -> list[Outcome]:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            reason = f"its process ended with status {self.stop(5)}"
            return [Outcome(line.label, "skipped", reason, spoils_worker=True) for line in group]


def _gpus(now: Settings) -> list[int | None]:
    count = torch.cuda.device_count() if now.backend != "interpreter" and torch.cuda.is_available() else 0
    return [*range(count)] or [None]


def tune(groups: Sequence[list[Line]], plan: Plan, now: Settings) -> Iterator[Outcome]:
    gpus, waiting = _gpus(now)[: len(groups)], collections.deque((group, 1) for group in groups)
    jobs = max(1, compiler.worker_count(now) // max(1, len(gpus)))
    wanted = dataclasses.replace(now, mode="tune", jobs=jobs)
    idle: list[_Worker] = []
    busy: dict[Any, tuple[_Worker, list[Line], int]] = {}
    try:
        while waiting or busy:
            while waiting and (idle or gpus):
                worker = idle.pop() if idle else _Worker(gpus.pop(), plan, wanted)
                busy[worker.connection] = (worker, *waiting.popleft())
                worker.start(busy[worker.connection][1])
            for connection in multiprocessing.connection.wait(list(busy)):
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
