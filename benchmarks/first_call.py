"""The first call of an fp16 matmul (4096^3, 48 configs): with empty caches, then in a new process.

The clock runs from decorating the kernel until its result is ready. It includes starting the compile
workers. Imports and CUDA's start-up are over before it starts, on both sides. One of the configs is
also called as a plain kernel.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

WARM_STARTS = 3


def first_call(side: str) -> None:
    import torch
    import triton

    import cachetune
    from benchmarks import kernels

    decorator = {"cachetune": cachetune.autotune, "triton": triton.autotune}[side]
    work = kernels.matmul(4096)
    torch.cuda.synchronize()
    harness.await_turn()
    started = time.perf_counter()
    tuned = decorator(work.configs, work.key, cache_results=True)(work.kernel)
    tuned[work.grid](*work.args)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    work.check()
    harness.answer(seconds=seconds, winner=str(tuned.best_config), stats=vars(cachetune.stats()))


def first_plain_call(side: str) -> None:
    """Here the clock also has the import of cachetune, and `install()`."""
    import torch

    from benchmarks import kernels

    work = kernels.matmul(4096)
    config = work.configs[0].all_kwargs()
    torch.cuda.synchronize()
    harness.await_turn()
    started = time.perf_counter()
    if side == "cachetune":
        import cachetune

        cachetune.install()
    work.kernel[work.grid](*work.args, **config)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    work.check()
    harness.answer(seconds=seconds)


def starts(arguments: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cold, *warm = harness.in_turn(__spec__.name, [(arguments, Path(folder))] * (1 + WARM_STARTS))
    return {"cold": cold, "warm seconds": statistics.median(run["seconds"] for run in warm)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sides", nargs="+", default=["cachetune", "triton"])
    parser.add_argument("--plain", action="store_true", help="only one config, with no tuner")
    parser.add_argument("--child")
    options = parser.parse_args()
    if options.child:
        return (first_plain_call if options.plain else first_call)(options.child)
    figures = {f"{side}, plain": starts(["--child", side, "--plain"]) for side in options.sides}
    if not options.plain:
        figures |= {side: starts(["--child", side]) for side in options.sides}
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
