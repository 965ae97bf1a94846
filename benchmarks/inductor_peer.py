"""Inductor's own choices for a captured kernel: its default, and the end of its coordinate descent.

Several processes tune at once. They take turns on the GPU, and the time spent waiting is not counted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch._inductor.codecache import PyCodeCache

from benchmarks.inductor_capture import Kernel


@dataclasses.dataclass(frozen=True)
class Choices:
    default: triton.Config
    descent: triton.Config
    default_seconds: float
    descent_seconds: float
    """From the default onwards, so without `default_seconds`."""
    descent_configs: int


class _Turns:
    def __init__(self, lock: Path) -> None:
        self._lock, self._waited = lock, 0.0

    def clock(self) -> float:
        """Seconds, standing still while another process has the GPU."""
        return time.perf_counter() - self._waited

    @contextlib.contextmanager
    def gpu(self) -> Iterator[None]:
        with self._lock.open("a") as file:
            started = time.perf_counter()
            fcntl.flock(file, fcntl.LOCK_EX)
            self._waited += time.perf_counter() - started
            yield
            torch.cuda.synchronize()


def _load(kernel: Kernel) -> Any:
    return getattr(PyCodeCache.load(kernel.source), kernel.name)


def _plain(config: triton.Config) -> triton.Config:
    return triton.Config(dict(config.kwargs), num_warps=config.num_warps, num_stages=config.num_stages)


def choose(kernel: Kernel, lock: Path) -> Choices:
    turns, tuner, benched = _Turns(lock), _load(kernel), []
    bench = tuner.bench

    def bench_in_turn(launcher: Any, *args: Any, **kwargs: Any) -> float:
        benched.append(launcher)
        with turns.gpu():
            return bench(launcher, *args, **kwargs)

    tuner.bench = bench_in_turn
    with turns.gpu():
        arguments = kernel.random_arguments("cuda")
    started = turns.clock()
    tuner.precompile()
    if len(tuner.launchers) > 1:
        tuner.autotune_to_one_config(*arguments)
    default, chosen = tuner.launchers[0], turns.clock()
    default_config = _plain(default.config)
    benched.clear()
    descent = tuner.coordinate_descent_tuning(default, *arguments)
    return Choices(
        default_config, _plain(descent.config), chosen - started, turns.clock() - chosen, len(benched)
    )


def launcher(kernel: Kernel, config: triton.Config) -> Callable[..., None]:
    """The kernel as Inductor compiles and launches it with `config`."""
    launch = _load(kernel)._precompile_config(config).make_launcher()
    stream = torch.cuda.current_stream().cuda_stream
    return lambda *arguments: launch(*arguments, stream=stream)
