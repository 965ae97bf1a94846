"""Time and memory for each new key in every mode, over the first and the last tenth of 10,000 keys.

python -m benchmarks.new_keys --json new_keys.json

One kernel has 6 configs, and all its keys share their 6 binaries. Each key is called once. The cases run
side by side, each in a process and a store of its own. One that runs out of time reports how far it got.
"""

import argparse
import concurrent.futures
import dataclasses
import gc
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import cachetune
from benchmarks import harness
from cachetune.core import Key
from cachetune.store import entries, manage, open_store

Launch = Callable[[int], object]

CASES = {
    "tune": ("tune", 0.0),
    "background": ("background", 0.0),
    "frozen, few stored": ("frozen", 0.0512),
    "frozen, many stored": ("frozen", 1.0),
    "strict, all stored": ("strict", 1.0),
}
"""Each one's mode, and its stored winners as a share of `--keys`."""


@triton.jit(do_not_specialize=["n"])
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), n)


def launcher(out: torch.Tensor) -> Launch:
    configs = [triton.Config({"BLOCK": 2**power}) for power in range(4, 10)]
    launch = cachetune.autotune(configs, key=["n"])(fill)[(1,)]
    return lambda n: launch(out, n)


def store_winners(sizes: list[int]) -> None:
    """Copies of the one winner that is stored."""
    store = open_store()
    [tuning] = [each.record for each in manage.list_entries(store, binaries=False)]
    settled = dataclasses.replace(tuning, provisional=False)
    for n in sizes:
        copy = dataclasses.replace(settled, key=Key({**tuning.key.parts, "key.n": str(n)}))
        store.local.write(entries.name_of(copy), entries.encode(copy), copy.key.kernel, flush=False)


def memory() -> tuple[int, int]:
    """Resident bytes, and the blocks that Python has allocated."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()


def run_stretch(launch: Launch, sizes: list[int], deadline: float) -> dict[str, Any]:
    times, before = [], memory()
    for n in sizes:
        started = time.perf_counter()
        launch(n)
        times.append(time.perf_counter() - started)
        if time.monotonic() > deadline:
            break
    count, median, mean = len(times), statistics.median(times), statistics.fmean(times)
    del times
    resident, blocks = (late - early for early, late in zip(before, memory(), strict=True))
    return {
        "keys": count,
        "median_ms": round(median * 1e3, 3),
        "mean_ms": round(mean * 1e3, 3),
        "resident_bytes_per_key": round(resident / count),
        "python_blocks_per_key": round(blocks / count, 1),
    }


def measure(case: str, keys: int, seconds: float, device: str) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    mode, share = CASES[case]
    shuffled = random.Random(0).sample(range(2, 100 * keys), 2 * keys + 2)
    stored = shuffled[: round(share * keys) + 1] if mode == "strict" else shuffled[: round(share * keys)]
    first, *sizes = stored if mode == "strict" else shuffled[keys + 1 :]
    out = torch.zeros(512, dtype=torch.int32, device=device)
    if stored:
        launcher(out)(0)
        store_winners(stored)
    with cachetune.configure(mode=mode, log="error"):
        launch, started = launcher(out), time.perf_counter()
        launch(first)
        first_ms = round((time.perf_counter() - started) * 1e3, 1)
        gc.freeze()  # so that the collections between stretches are short
        stretches, step = [], keys // 10
        for start in range(0, keys, step):
            stretches.append(run_stretch(launch, sizes[start : start + step], deadline))
            if time.monotonic() > deadline:
                break
    done = sum(stretch["keys"] for stretch in stretches)
    assert out[0].item() == sizes[done - 1]
    figures = {"stored": len(stored), "keys": done, "first_key_ms": first_ms}
    return {**figures, "first": stretches[0], "last": stretches[-1]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--keys", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=600.0, help="the time that each case may take")
    parser.add_argument("--case", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.keys < 100:
        parser.error("--keys must be at least 100")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; tests/tuning/test_growth.py counts the work without one")
    if options.case:
        harness.answer(**measure(options.case, options.keys, options.seconds, "cuda"))
        return
    limits = ["--keys", str(options.keys), "--seconds", str(options.seconds)]

    def in_child(case: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as caches:
            figures = harness.in_child("benchmarks.new_keys", ["--case", case, *limits], Path(caches))
        print(f"{case}: {figures}", flush=True)  # `tune` takes minutes longer than the others
        return figures

    with concurrent.futures.ThreadPoolExecutor(len(CASES)) as threads:
        harness.finish(options.json, dict(zip(CASES, threads.map(in_child, CASES), strict=True)))


if __name__ == "__main__":
    main()
