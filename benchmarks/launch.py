"""Host time of a warm launch, beside a bare C launch, Triton's paths and Inductor's.

Each figure is the median over interleaved batches of 200 launches. The device is idle when a batch
starts, and the driver's queue never fills.
"""

from __future__ import annotations

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

import cachetune
from benchmarks import harness, kernels

BATCH, BATCHES, SIZE = 200, 101, 4096
CONFIGS = [triton.Config({"BLOCK": 1024}, num_warps=warps) for warps in (2, 4)]
Batch = Callable[[], object]


def looped(statement: str, **names: Any) -> Batch:
    timer = timeit.Timer(statement, globals=names)
    return lambda: timer.timeit(BATCH)


def microseconds(batch: Batch) -> float:
    """For each launch."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    batch()
    return (time.perf_counter() - started) / BATCH * 1e6


def bare(compiled: Any, args: tuple[Any, ...], folder: Path) -> Batch:
    built = folder / "floor.so"
    if not built.exists():
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", built, Path(__file__).with_name("floor.c")], check=True
        )
    values = [ctypes.c_uint64(arg if isinstance(arg, int) else arg.data_ptr()) for arg in (*args, 0, 0)]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    launch_many, driver = ctypes.CDLL(str(built)).launch_many, ctypes.CDLL("libcuda.so.1")
    function, stream = (
        ctypes.c_void_p(compiled.function),
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
    )
    threads = 32 * compiled.metadata.num_warps

    def batch(alive: object = values) -> None:
        if launch_many(driver.cuLaunchKernel, function, SIZE // 1024, threads, stream, pointers, BATCH):
            raise RuntimeError("cuLaunchKernel failed")

    return batch


def inductor(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> Batch:
    """The `CachingAutotuner.run` that `torch.compile` calls for the same sum, with its stream look-up."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    compiled = torch.compile(lambda a, b: a + b, options={"compile_threads": 1})
    compiled(x, y)
    with mock.patch.object(CachingAutotuner, "run", autospec=True) as run:
        compiled(x, y)
    tuner = run.call_args.args[0]
    if not getattr(tuner.launchers[0], "_is_static", False):
        raise RuntimeError("Inductor did not use its static launcher")
    names = {"tuner": tuner, "x": x, "y": y, "out": out, "raw_stream": torch._C._cuda_getCurrentRawStream}
    return looped(f"tuner.run(x, y, out, {SIZE}, stream=raw_stream(0))", **names)


def measure(count: int, folder: Path) -> dict[str, float]:
    """For a kernel of `count` arguments: tensors, then one integer."""
    kernel = kernels.add_kernel if count == 4 else kernels.wide_kernel(count - 1, folder)
    *inputs, out = (torch.randn(SIZE, device="cuda") for _ in range(count - 1))
    args = (*inputs, out, SIZE)
    names = {f"a{position}": arg for position, arg in enumerate(args)}
    listed = ", ".join(names)
    names |= {
        "cached": (cached := cachetune.cached_autotune(CONFIGS)(kernel)),
        "ours": cachetune.autotune(CONFIGS, ["n"])(kernel),
        "stock": triton.autotune(CONFIGS, ["n"])(kernel),
        "jit": kernel,
        "grid": lambda meta: ((SIZE + meta["BLOCK"] - 1) // meta["BLOCK"],),
    }
    batches = {
        "bare cuLaunchKernel": bare(cached.run(*args, grid=(SIZE // 1024,)), args, folder),
        "cachetune .run": looped(f"cached.run({listed}, grid=({SIZE // 1024},))", **names),
        "cachetune kernel[grid]": looped(f"ours[grid]({listed})", **names),
        "triton.jit": looped(f"jit[grid]({listed}, BLOCK=1024)", **names),
        "triton.autotune": looped(f"stock[grid]({listed})", **names),
    }
    if count == 4:
        batches["Inductor .run"] = inductor(*inputs, out)
        batches["torch.add"] = looped("add(a0, a1, out=a2)", add=torch.add, **names)
    for batch in batches.values():
        out.zero_()
        batch()
        torch.testing.assert_close(out, torch.stack(inputs).sum(0), rtol=1e-4, atol=1e-4)
    times: dict[str, list[float]] = {name: [] for name in batches}
    for _ in range(BATCHES):
        for name, batch in batches.items():
            times[name].append(microseconds(batch))
    return {name: round(statistics.median(samples), 2) for name, samples in times.items()}


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(harness.cache_variables(Path(name)))
        figures = {f"{count} arguments, us": measure(count, Path(name)) for count in (4, 20, 40)}
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
