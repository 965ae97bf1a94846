"""fla-core's `chunk_gla`, forward and backward (1 x 512 x 4 x 128, bf16): cold and warm.

Each side is a new process with empty caches. Imports and CUDA's start-up are outside the clock.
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

SIDES = ("cachetune", "background", "triton")


def make_step() -> tuple[Callable[[], list[Any]], Callable[[list[Any]], float]]:
    """The step, and a function that gives the largest relative error of its results."""
    import torch
    from fla.ops.gla import chunk_gla
    from fla.ops.gla.naive import naive_recurrent_gla

    torch.manual_seed(0)
    q, k, v, g, upstream = (
        torch.randn(1, 512, 4, 128, device="cuda", dtype=torch.bfloat16) for _ in range(5)
    )
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, torch.nn.functional.logsigmoid(g))]
    torch.autograd.grad(q * 2, q, upstream)  # starts autograd's thread for the device

    def step(operator: Callable[..., Any] = chunk_gla) -> list[Any]:
        output = operator(*inputs)[0]
        return [output, *torch.autograd.grad(output, inputs, upstream)]

    def error(results: list[Any]) -> float:
        pairs = zip(results, step(naive_recurrent_gla), strict=True)
        worst = max(
            ((ours.float() - right.float()).norm() / right.float().norm()).item() for ours, right in pairs
        )
        if not worst < 0.02:
            raise AssertionError(f"the step's results are off by {worst}")
        return worst

    return step, error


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


def run_side(side: str) -> None:
    import cachetune

    step, error = make_step()
    if side != "triton":
        cachetune.configure(mode={"background": "background", "strict": "strict"}.get(side, "tune"))
        cachetune.install()
    seconds, results = timed(step)
    figures = {"first step seconds": seconds, "stats": vars(cachetune.stats()), "error": error(results)}
    if side in ("cachetune", "triton"):
        figures["GPU us"] = gpu_microseconds(step)
    if side == "cachetune":
        figures |= warm_steps(step, error)
    harness.answer(**figures)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sides", nargs="*", default=SIDES, choices=SIDES)
    parser.add_argument(
        "--bundle", type=Path, help="also start from these binaries, then from the winners alone"
    )
    parser.add_argument("--winners", type=Path, help="export the cold side's winners to this bundle")
    parser.add_argument("--child")
    options = parser.parse_args()
    if options.child:
        return run_side(options.child)
    figures = {}

    def run(name: str, side: str, folder: str, **variables: str) -> None:
        figures[name] = harness.in_child(__spec__.name, ["--child", side], Path(folder), **variables)
        print(name, figures[name], flush=True)

    if options.bundle:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            winners = Path(first, "winners.zip")
            harness.command(["import", str(options.bundle)], Path(first))
            run("precompiled", "precompiled", first)
            harness.command(["export", str(winners), "--winners-only"], Path(first))
            harness.command(["import", str(winners)], Path(second))
            run("strict", "strict", second)
    for side in options.sides:
        with tempfile.TemporaryDirectory() as folder:
            run(side, side, folder)
            if side == "cachetune" and options.winners:
                harness.command(["export", str(options.winners), "--winners-only"], Path(folder))
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
