"""Draws the picture in docs/performance.md from the figures that `python -m benchmarks` keeps."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEER = "#e08214", "#8fa8c4"


def panels(folder: Path) -> dict[str, dict[str, float]]:
    """Each panel's title, with its bars."""

    def read(name: str) -> Any:
        return json.loads((folder / f"{name}.json").read_text())

    matmul, fla = read("first_call"), read("fla_step")
    cold = read("cold_start")["gla"]
    starts = {
        "cachetune, prepare and staged": "prepare, staged",
        "cachetune": "defaults",
        "triton.autotune": "stock",
    }
    sides = {"cachetune": "cachetune", "triton.autotune": "triton"}
    return {
        "Warm launch, host time (µs)": read("launch")["4 arguments, us"],
        "Cold matmul, 48 configs (s)": {
            name: matmul[side]["cold"]["seconds"] for name, side in sides.items()
        },
        "Cold fla step (s)": {name: cold[side]["seconds"] for name, side in starts.items()},
        "Warm fla step (µs)": {name: fla["warm step us"][side] for name, side in sides.items()},
    }


def draw(axes: Axes, title: str, bars: dict[str, float]) -> None:
    names = sorted(bars, key=bars.__getitem__, reverse=True)
    colours = [OURS if name.startswith("cachetune") else PEER for name in names]
    drawn = axes.barh(names, [bars[name] for name in names], color=colours)
    axes.bar_label(drawn, fmt=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}", padding=3)
    axes.set_title(title, loc="left", fontsize=11)
    axes.margins(x=0.12)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--out", type=Path, default=Path("docs/images/speed.png"))
    options = parser.parse_args()
    try:
        found = panels(options.figures)
    except FileNotFoundError as error:
        needed = "launch first_call fla_step cold_start"
        parser.error(f"{error.filename} is missing: run `python -m benchmarks {needed}`")
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    places = figure.subplot_mosaic("AB;AC;AD", height_ratios=[2, 3, 2]).values()
    for axes, (title, bars) in zip(places, found.items(), strict=True):
        draw(axes, title, bars)
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
