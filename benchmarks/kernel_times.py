"""One judge for the generators' benchmarks: time on the GPU, from a cold L2, with launches interleaved."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import triton

import cachetune
from cachetune.core import devices

Launches = Mapping[str, Callable[[], Any]]


class Judge:
    """Uses the profiler's kernel times. `method` says so if it ever had to fall back on events."""

    def __init__(self) -> None:
        cache_bytes = devices.current_facts().last_cache_bytes
        self._flush = torch.empty(cache_bytes, dtype=torch.int16, device="cuda")
        self.method = "profiler"

    def microseconds(self, launches: Launches, rounds: int = 21) -> dict[str, float]:
        """The median time of all the kernels that each callable launches."""
        order = list(launches.values())
        for launch in order:
            launch()
        samples = self._profile(order * rounds) or self._profile(order * rounds)
        if samples is None:
            self.method = "profiler, or events where it lost launches"
            samples = self._events(order * rounds)
        return {name: statistics.median(samples[i :: len(order)]) for i, name in enumerate(launches)}

    def _profile(self, order: list[Callable[[], Any]]) -> list[float] | None:
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for launch in [*[tuple] * 20, *order, *[tuple] * 20]:  # the ends of a trace may be lost
                self._flush.fill_(1)
                launch()
            torch.cuda.synchronize()
        events = profile.profiler.kineto_results.events()
        on_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
        on_gpu.sort(key=lambda event: event.start_ns())
        totals = []
        for event in on_gpu:
            if event.name() == on_gpu[0].name():  # the flush, which starts each sample
                totals.append(0.0)
            else:
                totals[-1] += event.duration_ns() / 1e3
        samples = [total for total in totals if total]
        return samples if len(samples) == len(order) else None

    def _events(self, order: list[Callable[[], Any]]) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
        for launch, (start, end) in zip(order, pairs, strict=True):
            torch.cuda._sleep(300_000)  # keeps the host ahead of the GPU
            self._flush.fill_(1)
            start.record()
            launch()
            end.record()
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in pairs]


def use_fresh_caches(folder: Path) -> None:
    """For this process and those that it starts."""
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    cachetune.configure(dir=folder / "cachetune", log="warning")


def label(config: triton.Config) -> str:
    blocks = " ".join(f"{name}={value}" for name, value in sorted(config.kwargs.items()))
    return f"{blocks} num_warps={config.num_warps} num_stages={config.num_stages}"


def deviation(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, relative to the expected value plus the tensor's typical one."""
    if torch.equal(result, expected):
        return 0.0
    finite = expected.isfinite()
    if not torch.equal(result.isfinite(), finite):
        return float("inf")
    result, expected = result.float().where(finite, 0), expected.float().where(finite, 0)
    return ((result - expected).abs() / (expected.abs() + expected.abs().mean() + 1e-30)).max().item()


def write_results(path: Path | None, judge: Judge, **results: Any) -> None:
    if path is not None:
        machine = {
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "triton": triton.__version__,
        }
        path.write_text(json.dumps({**machine, "timer": judge.method, **results}, indent=1))
