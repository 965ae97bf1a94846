"""The first step of fla's operators, fully tuned, from each kind of start and beside stock Triton's.

Each side is a new process with its own caches. Its imports, `install()` and CUDA's start-up are outside the
clock, and `prepare` is inside. Stock's cold steps use one core each, and run side by side. Every other side
has the machine to itself. Outputs and gradients are checked against stock's, or without it the defaults'.
The side `table` has `prepare`, an empty store, and the table that was exported from the defaults' store.
"""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.fla_operators import SHAPES, largest_error, make_step
from benchmarks.fla_step import gpu_microseconds, timed

COLD = {
    "defaults": {},
    "staged": {"search": "staged"},
    "prepare": {},
    "prepare, staged": {"search": "staged"},
    "background": {"mode": "background"},
}
"""The settings of each side that starts with empty caches."""
SIDES = ("stock", *COLD, "table", "precompiled", "full cache", "GPU time", "memory", "manifest")
_COMPARED = ("defaults", "precompiled", "staged", "prepare, staged")
_WARM_RUNS = 3


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def first_step(side: str, operator: str, folder: Path) -> dict[str, Any]:
    import torch

    import cachetune

    if side != "stock":
        cachetune.configure(**COLD.get(side, {}))
        if side == "table":
            cachetune.add_tables(folder / operator / "table.json")
        cachetune.install()
    step, figures = make_step(operator), {}
    harness.await_turn()

    def first() -> list[Any]:
        if side.startswith("prepare") or side == "table":
            seconds, prepared = timed(lambda: cachetune.prepare(step))
            assert prepared.complete, prepared.reason
            figures["seconds in prepare"] = seconds
        return step()

    figures["seconds"], results = timed(first)
    stats = cachetune.stats()
    figures |= {"compiles": stats.compiles, "searches": stats.searches, "stand-ins": stats.stand_ins}
    figures |= {"timing seconds": stats.timing_seconds, "peak MiB": _peak_mib()}
    expected = folder / operator / "expected.pt"
    if expected.exists():
        figures["error"] = largest_error(results, torch.load(expected, weights_only=True))
    else:
        torch.save(results, expected)
    return figures


def gpu_times(operator: str, folder: Path) -> dict[str, Any]:
    """The sides' winners take turns in one process. The first two are both from exhaustive searches."""
    import cachetune

    cachetune.install()
    step = make_step(operator)
    harness.await_turn()
    stores = {
        side: Path(harness.cache_variables(folder / operator / side)["CACHETUNE_DIR"]) for side in _COMPARED
    }
    times: dict[str, list[float]] = {side: [] for side in stores if stores[side].exists()}
    for _ in range(5):
        for side in times:
            cachetune.configure(dir=stores[side], mode="strict")
            timed(step, 3)
            times[side].append(gpu_microseconds(step, 30))
    return {side: statistics.median(each) for side, each in times.items()}


def memory(operator: str) -> dict[str, Any]:
    """Ten times the calls, each with other binaries. One worker leaves nearly all of them queued."""
    import cachetune

    cachetune.configure(jobs=1)
    cachetune.install()
    batch, tokens, heads, size = SHAPES[operator]
    steps = [make_step(operator, (batch, tokens, heads + more, size)) for more in range(10)]
    harness.await_turn()
    prepared = cachetune.prepare(lambda: [step() for step in steps])
    return {"calls": prepared.calls, "peak MiB": _peak_mib()}


def whole_program(operator: str, manifest: Path, started: float) -> dict[str, Any]:
    """The clock starts before the process does. If the manifest is missing, `prepare` writes it."""
    import cachetune

    cachetune.configure(search="staged", prepare=manifest if manifest.exists() else None)
    cachetune.install()
    step = make_step(operator)
    harness.await_turn()
    seconds = timed(step)[0]
    figures = {"seconds": seconds, "seconds with imports": time.time() - started}
    if not manifest.exists():
        with cachetune.record(manifest):
            cachetune.prepare(step)
    return figures


def run_child(side: str, operator: str, folder: Path, started: float) -> dict[str, Any]:
    if side == "GPU time":
        return gpu_times(operator, folder)
    if side == "memory":
        return memory(operator)
    if side.endswith("manifest"):
        return whole_program(operator, folder / operator / "work.jsonl", started)
    return first_step(side, operator, folder)


class Comparison:
    def __init__(self, folder: Path, operators: list[str]) -> None:
        self._folder, self._operators = folder, operators
        self.figures: dict[str, dict[str, Any]] = {operator: {} for operator in operators}

    def _child(self, side: str, operator: str, caches: str) -> tuple[list[str], Path]:
        (self._folder / operator).mkdir(parents=True, exist_ok=True)
        arguments = ["--child", side, operator, str(time.time()), "--folder", str(self._folder)]
        return arguments, self._folder / operator / caches

    def _note(self, operator: str, name: str, figures: dict[str, Any]) -> None:
        self.figures[operator][name] = figures
        print(operator, name, {name: round(number, 3) for name, number in figures.items()}, flush=True)

    def _run(self, operator: str, sides: list[str]) -> None:
        answers = harness.in_turn(__spec__.name, [self._child(side, operator, side) for side in sides])
        for side, figures in zip(sides, answers, strict=True):
            self._note(operator, side, figures)

    def _warm(self, side: str, caches: str, name: str) -> None:
        children = [self._child(side, operator, caches) for operator in self._operators] * _WARM_RUNS
        answers = harness.in_turn(__spec__.name, children)
        for place, operator in enumerate(self._operators):
            runs = sorted(answers[place :: len(self._operators)], key=lambda figures: figures["seconds"])
            self._note(operator, name, runs[_WARM_RUNS // 2])

    def stock(self, with_memory: bool) -> None:
        wanted = [("stock", operator) for operator in self._operators]
        wanted += [("memory", self._operators[0])] * with_memory
        children = [self._child(side, operator, side) for side, operator in wanted]
        for (side, operator), figures in zip(
            wanted, harness.side_by_side(__spec__.name, children), strict=True
        ):
            self._note(operator, side, figures)
        self._warm("stock", "stock", "stock, full cache")

    def _copy_binaries(self, operator: str) -> None:
        source, copy = (
            self._folder / operator / side / "cachetune_dir" for side in ("defaults", "precompiled")
        )
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("tunings", "misses"))

    def run(self, sides: list[str], extra_sides: list[str]) -> None:
        """`extra_sides` are run for the first two operators alone."""
        first = self._operators[0]
        if "stock" in sides:
            self.stock("memory" in sides)
        elif "memory" in sides:
            self._run(first, ["memory"])
        for place, operator in enumerate(self._operators):
            wanted = [side for side in COLD if side in sides and (place < 2 or side not in extra_sides)]
            self._run(operator, wanted)
        for operator in self._operators if "table" in sides else ():
            table = self._folder / operator / "table.json"
            harness.command(["table", "export", str(table)], self._folder / operator / "defaults")
            self._run(operator, ["table"])
        if "precompiled" in sides:
            for operator in self._operators:
                self._copy_binaries(operator)
        later = [
            (side, each) for side in ("precompiled", "GPU time") if side in sides for each in self._operators
        ]
        children = [self._child(side, operator, side) for side, operator in later]
        for (side, operator), figures in zip(later, harness.in_turn(__spec__.name, children), strict=True):
            self._note(operator, side, figures)
        if "full cache" in sides:
            self._warm("full cache", "defaults", "full cache")
        for side in ("no manifest", "manifest") if "manifest" in sides else ():
            self._run(first, [side])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--operators", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument(
        "--folder", type=Path, help="keep the caches here, so that the sides can run in parts"
    )
    parser.add_argument("--child", nargs=3)
    options = parser.parse_args()
    if options.child:
        side, operator, started = options.child
        harness.answer(**run_child(side, operator, options.folder, float(started)))
        os._exit(0)  # at once, so that no compile of this side runs beside the next
    with contextlib.ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        comparison = Comparison(folder, options.operators)
        comparison.run(options.sides, extra_sides=["staged", "prepare", "background"])
    harness.finish(options.json, comparison.figures)


if __name__ == "__main__":
    main()
