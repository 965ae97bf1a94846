"""One of two ranks that meet over gloo. In each scene something differs on rank 1 alone.

It prints a line of JSON for each scene: the lengths of its gathers, the blocks that ran, and its searches.
"""

import contextlib
import datetime
import json
import sys
from unittest import mock

import torch
import torch.distributed as dist

import cachetune
from cachetune.core import CannotTime, ConfigFailure, FailureKind
from cachetune.runner.runner import Runner
from cachetune.runner.samples import ProtectedSample
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend
from tests import kernels
from tests.doubles.simulated import SimulatedGpu

CALLS = 6


def backend():
    return selection.select(None, "auto") if DEVICE == "cpu" else selection.current_gpu()


def failing(owner, name, error):
    return mock.patch.object(owner, name, side_effect=error)


def scenes():
    """Each gives what holds on rank 1 during the first calls, and how many calls those are."""
    kind: type[Backend] = type(backend())
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    return {
        "profiler": (profiler, 2),
        "capture": (mock.patch.object(kind, "capturing", return_value=True), 2),
        "background": (cachetune.configure, 2),
        "no memory to load": (failing(kind, "load", trials_only(kind.load, MemoryError)), 3),
        "no memory for the clock": (failing(kind, "clock", MemoryError), 3),
        "no memory in a trial": (failing(ProtectedSample, "before", MemoryError), 1),
        "cannot time": (failing(Runner, "_race", CannotTime("it is scripted")), 2),
        "error": (failing(Runner, "_race", ZeroDivisionError), 1),
        "lost compile": (failing(kind, "load", trials_only(kind.load, lose_block_2)), 1),
        "empty grid": (contextlib.nullcontext(), 0),
    }


def lose_block_2(build):
    return ConfigFailure(FailureKind.MACHINE, "lost") if build.variant.named_constants["BLOCK"] == 2 else None


def trials_only(load, error_for):
    def faulty(build, *, trial=False):
        error = error_for(build) if trial else None
        if error is not None:
            raise error
        return load(backend(), build, trial=trial)

    return faulty


def play(rank, name, oddity, odd_calls):
    gathers, ran, searches = [], [], cachetune.stats().searches

    def gather(numbers):
        gathers.append(len(numbers))
        everyone = [torch.zeros(len(numbers), dtype=torch.float64) for _ in range(2)]
        dist.all_gather(everyone, torch.tensor(numbers, dtype=torch.float64))
        return [row.tolist() for row in everyone]

    tuner = cachetune.cached_autotune(kernels.blocks(1, 2, 3, 4, 5), scope=name)(kernels.mark)
    cachetune.declare(tuner, gather=gather)
    grid = (0,) if rank and name == "empty grid" else (1,)
    with contextlib.ExitStack() as stack:
        if rank:
            stack.enter_context(oddity(mode="background") if name == "background" else oddity)
        for number in range(CALLS):
            if number == odd_calls:
                stack.close()
            if rank and number == 1:
                cachetune.configure()  # which makes a tuner forget its stand-ins
            try:
                tuner[grid](torch.zeros(1, device=DEVICE), 5)
                ran.append(tuner.best_config.kwargs["BLOCK"])
            except (ZeroDivisionError, cachetune.CachetuneError):
                ran.append("raised")
    searches = cachetune.stats().searches - searches
    print(json.dumps({"scene": name, "gathers": gathers, "ran": ran, "searches": searches}), flush=True)


if __name__ == "__main__":
    RANK, MEETING, DEVICE = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    patience = datetime.timedelta(seconds=90)
    dist.init_process_group(
        "gloo", store=dist.FileStore(MEETING, 2), rank=RANK, world_size=2, timeout=patience
    )
    if DEVICE == "cpu":
        SimulatedGpu(lambda settings: 1 + abs(settings["BLOCK"] - 2.1), executes=False).plug_in()
    for scene, (held, count) in scenes().items():
        play(RANK, scene, held, count)
    dist.destroy_process_group()
