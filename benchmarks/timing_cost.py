"""What timing costs and what it picks: the race beside a `do_bench` sweep of the same binaries.

The race's time includes copying arguments and first launches. Regret is the pick's time over the
best config's, minus one, by the profiler: 25 samples of every config, then 301 of the best eight
and of every pick.
"""

from __future__ import annotations

import functools
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import triton.testing

import cachetune
from benchmarks import harness, kernels
from benchmarks.kernel_times import Judge, label

RACES = 5
MIB = 2**20


def memory_of_a_search(work: kernels.Workload) -> dict[str, float]:
    """By the driver's count of free memory, polled from a thread."""
    torch.cuda.synchronize()
    free = [torch.cuda.mem_get_info()[0]]
    done = threading.Event()

    def poll() -> None:
        while not done.wait(0.001):
            free.append(torch.cuda.mem_get_info()[0])

    poller = threading.Thread(target=poll)
    poller.start()
    cachetune.cached_autotune(work.configs, scope="memory")(work.kernel)[work.grid](*work.args)
    done.set()
    poller.join()
    return {
        "written MiB": work.output.nbytes / MIB,
        "L2 MiB": torch.cuda.get_device_properties(0).L2_cache_size / MIB,
        "peak MiB": (free[0] - min(free)) / MIB,
        "kept MiB": (free[0] - torch.cuda.mem_get_info()[0]) / MIB,
    }


def compare(name: str, work: kernels.Workload, judge: Judge) -> dict[str, Any]:
    picks, costs = [], []
    for number in range(RACES):
        before = cachetune.stats().timing_seconds
        tuned = cachetune.cached_autotune(work.configs, scope=f"{name} {number}")(work.kernel)
        tuned[work.grid](*work.args)
        work.check()
        picks.append(label(tuned.best_config))
        costs.append(cachetune.stats().timing_seconds - before)
    launches = {}
    for config in work.configs:
        launch = functools.partial(cachetune.cached_autotune([config])(work.kernel)[work.grid], *work.args)
        launch()
        launches[label(config)] = launch
    started = time.perf_counter()
    swept = {
        name: triton.testing.do_bench(launch, quantiles=(0.5, 0.2, 0.8)) for name, launch in launches.items()
    }
    sweep_seconds = time.perf_counter() - started
    sweep_pick = min(swept, key=swept.__getitem__)
    rough = judge.microseconds(launches, 25)
    close = {*sorted(rough, key=rough.__getitem__)[:8], *picks, sweep_pick}
    exact = judge.microseconds({name: launches[name] for name in sorted(close)}, 301)
    best = min(exact.values())
    return {
        "best us": best,
        "race seconds": statistics.mean(costs),
        "each race": [round(cost, 3) for cost in costs],
        "sweep seconds": sweep_seconds,
        "race regret": statistics.mean(exact[pick] / best - 1 for pick in picks),
        "sweep regret": exact[sweep_pick] / best - 1,
    }


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    works = {
        "matmul 4096": kernels.matmul(4096),
        "matmul 512": kernels.matmul(512),
        "RMS norm 4096 x 4096": kernels.rms_norm(4096, 4096),
        "add 16384": kernels.add(16384),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(harness.cache_variables(Path(folder)))
        judge = Judge()
        rows = {name: compare(name, work, judge) for name, work in works.items()}
        memory = memory_of_a_search(works["matmul 4096"])
    race, sweep = (sum(row[f"{side} seconds"] for row in rows.values()) for side in ("race", "sweep"))
    regrets = {
        f"mean {side} regret": statistics.mean(row[f"{side} regret"] for row in rows.values())
        for side in ("race", "sweep")
    }
    harness.finish(options.json, {**rows, "times cheaper": sweep / race, **regrets, "memory": memory})


if __name__ == "__main__":
    main()
