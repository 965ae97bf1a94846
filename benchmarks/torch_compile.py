"""Training steps under `torch.compile`: Inductor's default, its coordinate descent, and cachetune.

Each side's cold first step has the machine to itself, and empty caches. Later processes start on those
caches: one for the first step again, and one that checks all three's results and times their steps in turns.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import cachetune
from benchmarks import harness
from benchmarks.inductor_capture import TransformerBlock

SIDES = {
    "default": {},
    "descent": {"options": {"coordinate_descent_tuning": True}},
    "cachetune": {"backend": "cachetune"},
}
ROUNDS, STEPS = 7, 5
TOLERANCE = 0.05
"""Of a tensor's norm. Sums in another order round differently, and bf16 activations pass that on."""

Step = Callable[[], list[torch.Tensor]]


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        resized = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))
        self.shortcut = nn.Identity() if stride == 1 else resized

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


def resnet() -> tuple[nn.Module, torch.Tensor]:
    """ResNet's stem, its first two stages with one block each, and its head."""
    stem = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 1000)]
    model = nn.Sequential(*stem, Residual(64, 64), Residual(64, 128), *head)
    images = torch.randn(32, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), images


def transformer() -> tuple[nn.Module, torch.Tensor]:
    return TransformerBlock(), torch.randn(8, 512, 1024)


MODELS = {"transformer": transformer, "resnet": resnet}


def step_of(name: str, side: str) -> Step:
    """Forward and backward under bf16 autocast. It gives the output and the gradients.

    The first step calls `torch.compile`, where the default backend does imports that another does later.
    """
    torch.manual_seed(0)
    model, inputs = (each.cuda() for each in MODELS[name]())
    compiled = functools.cache(lambda: torch.compile(model, dynamic=False, **SIDES[side]))
    upstream = []

    def step() -> list[torch.Tensor]:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = compiled()(inputs)
        if not upstream:
            upstream.append(torch.randn_like(output))
        output.backward(upstream[0])
        return [output.detach(), *(parameter.grad for parameter in model.parameters())]

    return step


def first_step(name: str, side: str) -> None:
    step = step_of(name, side)
    harness.await_turn()
    started = time.perf_counter()
    step()
    torch.cuda.synchronize()
    seconds, stats = time.perf_counter() - started, cachetune.stats()
    harness.answer(
        seconds=seconds,
        searches=stats.searches,
        compiles=stats.compiles,
        compile_seconds=stats.compile_seconds,
        timing_seconds=stats.timing_seconds,
    )


def generated_kernels(step: Step) -> list[tuple[str, float]]:
    """Each launch's name and its mean microseconds on the GPU, in the step's order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    events = [each for each in profile.events() if each.name.startswith("triton_")]
    events.sort(key=lambda each: each.time_range.start)
    count = len(events) // STEPS
    assert count * STEPS == len(events) > 0
    return [
        (events[index].name, statistics.fmean(each.time_range.elapsed_us() for each in events[index::count]))
        for index in range(count)
    ]


def host_us(step: Step) -> float:
    """Until the last launch is queued, on an idle GPU."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    return (time.perf_counter() - started) * 1e6


def deviation(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def compare(name: str, root: Path) -> None:
    steps, results = {}, {}
    for side in SIDES:
        os.environ.update(harness.cache_variables(root / side))
        steps[side] = step_of(name, side)
        results[side] = steps[side]()
    worst = {side: max(map(deviation, results[side], results["default"])) for side in SIDES}
    harness.await_turn()
    host = [{side: host_us(step) for side, step in steps.items()} for _ in range(200)]
    rounds = [{side: generated_kernels(step) for side, step in steps.items()} for _ in range(ROUNDS)]
    launches = [
        {
            "name": kernel,
            **{side: statistics.median(each[side][index][1] for each in rounds) for side in SIDES},
        }
        for index, (kernel, _) in enumerate(rounds[0]["default"])
    ]
    assert len({len(listed) for listed in rounds[0].values()}) == 1
    harness.answer(
        deviation=worst,
        searches_and_compiles=cachetune.stats().searches + cachetune.stats().compiles,
        host_us={side: statistics.median(each[side] for each in host) for side in SIDES},
        gpu_us={side: sum(launch[side] for launch in launches) for side in SIDES},
        launches=launches,
    )


def measure(names: list[str], root: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {name: {"cold": {}, "second_process": {}} for name in names}

    def first_steps(sides: list[str]) -> dict[tuple[str, str], tuple[list[str], Path]]:
        pairs = itertools.product(names, sides)
        return {(name, side): (["--first-step", name, side], root / name / side) for name, side in pairs}

    cold, second = first_steps(list(SIDES)), first_steps(["default", "cachetune"])
    for (name, side), answer in zip(cold, harness.in_turn(__spec__.name, list(cold.values())), strict=True):
        figures[name]["cold"][side] = answer
    print(json.dumps(figures), flush=True)
    comparisons = [(["--compare", name, str(root / name)], root / name / "cachetune") for name in names]
    answers = harness.in_turn(__spec__.name, [*second.values(), *comparisons])
    for (name, side), answer in zip(second, answers, strict=False):
        figures[name]["second_process"][side] = answer
    for name, answer in zip(names, answers[len(second) :], strict=True):
        figures[name] |= answer
    return figures


def summary(figures: dict[str, Any]) -> str:
    gpu, cold = figures["gpu_us"], figures["cold"]
    added = {side: cold[side]["seconds"] - cold["default"]["seconds"] for side in SIDES}
    return (
        f"{gpu['default'] / gpu['cachetune']:.3f}x the default's speed, "
        f"{gpu['cachetune'] / gpu['descent'] - 1:+.1%} on the descent's time, "
        f"{added['cachetune']:+.1f} s cold against {added['descent']:+.1f} s"
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--first-step", nargs=2, help="be a child")
    parser.add_argument("--compare", nargs=2, help="be a child")
    options = parser.parse_args()
    if options.first_step:
        return first_step(*options.first_step)
    if options.compare:
        return compare(options.compare[0], Path(options.compare[1]))
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(options.models, Path(folder))
    harness.finish(options.json, figures)
    for name, each in figures.items():
        print(f"{name}: {summary(each)}")
        assert each["deviation"]["cachetune"] <= TOLERANCE, each["deviation"]
        assert each["searches_and_compiles"] == 0
    return None


if __name__ == "__main__":
    main()
