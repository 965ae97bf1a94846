"""A warm step of fla-core's `chunk_gla`, forward and backward (1 x 512 x 4 x 128, bf16).

Outputs and gradients are checked against fla's reference in plain torch.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import harness
from benchmarks.fla_operators import largest_error, make_step


def timed(step: Callable[[], Any], count: int = 1) -> tuple[float, Any]:
    import torch

    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        results = step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count, results


def gpu_microseconds(step: Callable[[], Any], count: int = 100) -> float:
    """The sum of each kernel's median time."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, count)
    times: dict[str, list[int]] = {}
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times.setdefault(event.name(), []).append(event.duration_ns())
    return sum(statistics.median(each) * round(len(each) / count) for each in times.values()) / 1e3


def warm_steps(step: Callable[[], Any], error: Callable[[Any], float]) -> dict[str, Any]:
    """The sides take turns in one process. Stock Triton finds the same winners in each tuner's `cache`."""
    from triton.runtime.jit import KernelInterface

    import cachetune

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    times: dict[str, list[float]] = {"cachetune": [], "triton": [], "launches that cost nothing": []}

    def take_turn(side: str) -> Any:
        timed(step, 4)
        seconds, results = timed(step, 20)
        times[side].append(seconds * 1e6)
        return results

    for _ in range(31):
        cachetune.uninstall()
        theirs = take_turn("triton")
        with mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: nothing):
            take_turn("launches that cost nothing")
        cachetune.install()
        ours = take_turn("cachetune")
    before = cachetune.stats()
    step()
    counts = {name: count - getattr(before, name) for name, count in vars(cachetune.stats()).items()}
    return {
        "warm step us": {side: statistics.median(each) for side, each in times.items()},
        "warm errors": [error(ours), error(theirs)],
        "launches of a warm step": {name: count for name, count in counts.items() if count},
    }


def tune_and_time() -> dict[str, Any]:
    from fla.ops.gla.naive import naive_recurrent_gla

    import cachetune

    step = make_step("gla")
    cachetune.install()
    step()
    return warm_steps(step, lambda results: largest_error(results, step(naive_recurrent_gla)))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--winners", type=Path, help="export the step's winners to this bundle")
    parser.add_argument("--child", action="store_true")
    options = parser.parse_args()
    if options.child:
        return harness.answer(**tune_and_time())
    with tempfile.TemporaryDirectory() as folder:
        figures = harness.in_child(__spec__.name, ["--child"], Path(folder))
        if options.winners:
            harness.command(["export", str(options.winners), "--winners-only"], Path(folder))
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
