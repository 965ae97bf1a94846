"""How `cachetune precompile` scales with workers, and how its memory follows the manifest's size.

Needs no GPU. Every run is a new process with an empty store. For the speed-up each worker gets the same
amount of work, and the clock starts once Triton and torch are imported. The peer is as many unrelated
processes, each with one worker and its own store: what the machine's cores give when nothing is shared.
"""

import argparse
import concurrent.futures
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

import cachetune
from cachetune.core import events
from cachetune.tools.cli.main import main as command

MATMUL_CONFIGS = [
    triton.Config({"BLOCK": block}, num_warps=warps, num_stages=stages)
    for block in (64, 128)
    for warps in (4, 8)
    for stages in (2, 3)
]
MATMUL_ARGUMENTS = [torch.float16, torch.float16, torch.float16, 4096]
FILL_CONFIGS = [triton.Config({}, num_warps=w, num_stages=s) for w in (1, 2, 4, 8) for s in (1, 2, 3, 4, 5)]


@cachetune.autotune(MATMUL_CONFIGS, key=[])
@triton.jit
def matmul(a, b, out, n, SALT: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, n, 64):
        inner = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * n + inner[None, :], mask=inner[None, :] < n, other=0.0)
        right = tl.load(b + inner[:, None] * n + columns[None, :], mask=inner[:, None] < n, other=0.0)
        total += tl.dot(left, right)
    tl.store(out + rows[:, None] * n + columns[None, :], total * tl.sigmoid(total + SALT))


@cachetune.autotune(FILL_CONFIGS, key=[])
@triton.jit
def fill(out, SALT: tl.constexpr):
    tl.store(out + tl.arange(0, 256), SALT)


def measure(manifest, jobs):
    """Runs in the new process."""
    compile_ms = []
    events.subscribe(lambda event: isinstance(event, events.CompileFinished) and compile_ms.append(event.ms))
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["precompile", manifest, "--target", "sm_90", "--jobs", jobs, "--json"])
    seconds = time.perf_counter() - started
    # Unlike `ru_maxrss`, this does not start from the peak of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    own = resource.getrusage(resource.RUSAGE_SELF)
    facts = {"seconds": seconds, "peak_mib": peak / 1024, "caller_cpu_seconds": own.ru_utime + own.ru_stime}
    facts["worker_seconds"] = sum(compile_ms) / 1000
    print(json.dumps({**json.loads(printed.getvalue()), **facts}))


def run(kernel, arguments, calls, jobs):
    with tempfile.TemporaryDirectory() as folder:
        manifest = cachetune.Manifest(path := Path(folder, "work.jsonl"))
        for salt in range(calls):
            manifest.add(kernel, *arguments, SALT=salt + 2)
        done = subprocess.run(
            [sys.executable, "-m", __spec__.name, "--measure", str(path), str(jobs)],
            env={**os.environ, "CACHETUNE_DIR": f"{folder}/store", "CACHETUNE_LOG": "warning"},
            stdout=subprocess.PIPE,
            check=True,
        )
    result = json.loads(done.stdout)
    assert result["compiled"] == calls * len(kernel.configs) and not result["problems"], result
    names = ("compiled", "seconds", "peak_mib", "caller_cpu_seconds", "worker_seconds")
    return {"jobs": jobs, **{name: result[name] for name in names}}


def unrelated_per_second(calls, count):
    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        rows = list(threads.map(lambda _: run(matmul, MATMUL_ARGUMENTS, calls, 1), range(count)))
    return sum(row["compiled"] / row["seconds"] for row in rows)


def physical_cores():
    paths = [Path(f"/sys/devices/system/cpu/cpu{n}/topology/core_cpus_list") for n in os.sched_getaffinity(0)]
    return len({path.read_text() if path.exists() else path for path in paths})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--jobs", type=int, nargs="+", help="default: the physical and the logical cores")
    parser.add_argument("--calls-per-job", type=int, default=2)
    parser.add_argument("--usual", type=int, default=200, help="a usual manifest's configs; 0 skips this")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure)
    counts = sorted({1, *(args.jobs or [physical_cores(), len(os.sched_getaffinity(0))])})
    results = {"physical_cores": physical_cores(), "speed": [], "memory": []}
    for jobs in counts:
        row = run(matmul, MATMUL_ARGUMENTS, args.calls_per_job * jobs, jobs)
        results["speed"].append(row)
        row["per_second"] = row["compiled"] / row["seconds"]
        row["speed_up"] = row["per_second"] / results["speed"][0]["per_second"]
        print(
            f"{jobs:3} jobs: {row['compiled']} configs in {row['seconds']:.1f} s, {row['speed_up']:.1f}x, "
            f"{row['speed_up'] / jobs:.0%} of linear; workers were busy "
            f"{row['worker_seconds'] / jobs / row['seconds']:.0%} of the time, and a compile took "
            f"{row['worker_seconds'] / row['compiled']:.2f} s",
            flush=True,
        )
    one_worker = results["speed"][0]["per_second"]
    results["unrelated_speed_up"] = unrelated_per_second(args.calls_per_job, counts[-1]) / one_worker
    print(f"{counts[-1]:3} unrelated processes: {results['unrelated_speed_up']:.1f}x", flush=True)
    for size in (args.usual, 10 * args.usual) if args.usual else ():
        row = run(fill, [torch.float32], max(1, size // len(FILL_CONFIGS)), counts[-1])
        results["memory"].append(row)
        print(
            f"{row['compiled']} configs: peak {row['peak_mib']:.0f} MiB, {row['seconds']:.1f} s", flush=True
        )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
