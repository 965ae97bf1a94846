"""ResNet-50's convolutions in fp16: what the model's shortlist loses, and the example kernel beside cuDNN.

Regret is the time of the best config among the model's top 10, over that of the best of all 16, minus 1.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

import cachetune
from benchmarks.kernel_times import Judge, deviation, label, use_fresh_caches, write_results
from cachetune.core import devices
from cachetune.decorators.autotune import autotune
from cachetune.heuristics.gemm import CONV_KEY, CONV_TILES, tile_config
from cachetune.heuristics.gemm_model import Gemm, GemmTile, estimate_ms, viable
from examples.conv2d import conv2d, implicit_gemm, tuned_implicit_gemm

TOLERANCE = 0.01
WIDE_TILES = [
    GemmTile(m, n, k, stages, warps)
    for m, n, warps in ((64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8))
    for k, stages in ((32, 3), (64, 2), (64, 3), (64, 5))
]


class Shape(NamedTuple):
    channels: int
    side: int
    filters: int
    window: int
    stride: int


def resnet50_shapes() -> list[Shape]:
    """The 23 distinct convolutions of torchvision's ResNet-50, the costliest to compile last."""
    shapes, channels, side = [], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        shapes += [Shape(channels, side, width, 1, 1), Shape(width, side, width, 3, stride)]
        shapes.append(Shape(channels, side, 4 * width, 1, stride))
        channels, side = 4 * width, side // stride
        shapes += [Shape(width, side, channels, 1, 1), Shape(channels, side, width, 1, 1)]
        shapes.append(Shape(width, side, width, 3, 1))
    return [*dict.fromkeys(shapes), Shape(3, 224, 64, 7, 2)]


@functools.cache
def tuner_over(*tiles: GemmTile) -> Any:
    """The kernel with exactly these candidates, and no model."""
    return autotune([tile_config(tile) for tile in tiles], list(CONV_KEY))(implicit_gemm)


def measure(shape: Shape, batch: int, extra: list[GemmTile], judge: Judge, first: bool) -> dict[str, Any]:
    like = {"dtype": torch.float16, "device": "cuda", "memory_format": torch.channels_last}
    x = torch.empty(batch, shape.channels, shape.side, shape.side, **like).normal_()
    weight = torch.empty(shape.filters, shape.channels, shape.window, shape.window, **like)
    weight.normal_(std=weight[0].numel() ** -0.5)
    ours = functools.partial(conv2d, x, weight, shape.stride, shape.window // 2)
    cudnn = functools.partial(torch.nn.functional.conv2d, x, weight, None, shape.stride, shape.window // 2)
    expected = cudnn()
    tiles = list(dict.fromkeys([*CONV_TILES, *extra]))
    if first:  # one search compiles all the tiles side by side, for every shape with this window
        ours(kernel=tuner_over(*tiles))
    launches, errors, rejected = {"cudnn": cudnn, "cachetune": ours}, [deviation(ours(), expected)], {}
    for tile in tiles:
        launch = functools.partial(ours, kernel=tuner_over(tile))
        try:
            errors.append(deviation(launch(), expected))
            launches[label(tile_config(tile))] = launch
        except (cachetune.CachetuneError, triton.OutOfResources) as error:
            rejected[label(tile_config(tile))] = str(error)
    times = judge.microseconds(launches, rounds=11)
    taps = shape.window**2
    gemm = Gemm(expected.numel() // shape.filters, shape.filters, shape.channels * taps, 2, 1, taps)
    return {
        "shape": shape._asdict(),
        "gemm": dataclasses.asdict(gemm),
        "deviation": max(errors),
        "cudnn_us": times.pop("cudnn"),
        "cachetune_us": times.pop("cachetune"),
        "pick": label(tuned_implicit_gemm.best_config),
        "candidates_us": times,
        "rejected": rejected,
        **regrets(gemm, times),
    }


def regrets(gemm: Gemm, times: dict[str, float]) -> dict[str, Any]:
    device = devices.current_facts()
    model = {
        label(tile_config(t)): 1e3 * estimate_ms(gemm, t, device) for t in viable(gemm, CONV_TILES, device)
    }
    ranked = [times.get(name, float("inf")) for name in sorted(model, key=model.get)]
    best = min(times.get(label(tile_config(tile)), float("inf")) for tile in CONV_TILES)
    return {"model_us": model, **{f"regret_top_{k}": min(ranked[:k]) / best - 1 for k in (1, 3, 10)}}


def summarise(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {
        "shapes": len(rows),
        "wrong": sum(row["deviation"] > TOLERANCE for row in rows),
        **{f"mean_regret_top_{k}": statistics.mean(r[f"regret_top_{k}"] for r in rows) for k in (1, 3, 10)},
        "time_over_cudnn": statistics.geometric_mean(row["cachetune_us"] / row["cudnn_us"] for row in rows),
    }


def run(options: argparse.Namespace) -> bool:
    deadline = time.monotonic() + options.budget
    torch.backends.cudnn.benchmark = True
    judge, shapes, rows, windows = Judge(), resnet50_shapes(), [], set()
    device = dataclasses.asdict(devices.current_facts())
    print("channels side filters window stride |  cuDNN us  tuned us | regret of top 1, 3, 10")
    for shape in itertools.takewhile(lambda _: time.monotonic() < deadline, shapes):
        extra = WIDE_TILES if options.wide and shape.channels > 3 else []
        try:
            row = measure(shape, options.batch, extra, judge, first=shape.window not in windows)
        except Exception:
            print(f"FAILED {shape}:\n{traceback.format_exc()}")
            continue
        windows.add(shape.window)
        rows.append(row)
        print(
            "{:8} {:4} {:7} {:6} {:6} |".format(*shape),
            f"{row['cudnn_us']:9.1f} {row['cachetune_us']:9.1f} |",
            *(f"{row[f'regret_top_{k}']:6.1%}" for k in (1, 3, 10)),
            "ok" if row["deviation"] <= TOLERANCE else "WRONG",
            row["pick"],
        )
        write_results(options.json, judge, device=device, summary=summarise(rows), shapes=rows)
    if rows:
        print(*(f"{name}: {value:.4g}" for name, value in summarise(rows).items()), sep="\n")
    return len(rows) == len(shapes) and not summarise(rows)["wrong"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write every config's measured and modelled time here")
    parser.add_argument("--budget", type=float, default=300, help="start no shape after this many seconds")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--wide", action="store_true", help="also time tiles beyond the 16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        use_fresh_caches(Path(folder))
        return 0 if run(options) else 1


if __name__ == "__main__":
    sys.exit(main())
