"""Tuning examples/moe.py for four batch sizes: `sweep`, beside a plain loop of compile and `do_bench`.

Each side is a new process with empty caches, and its clock includes making the inputs. A last process judges
the picks with stock Triton and CUDA graphs, against the eight best configs of the loop and of each sweep.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

LAYER = {"E": 128, "N": 768, "K": 2048, "top_k": 8}
"""That of Qwen3-30B-A3B."""
BATCHES = (1, 64, 512, 4096)
SEARCHES = ("exhaustive", "staged", "coordinate_descent", "model_guided")
SIDES = ("loop", *SEARCHES, "judge")
_BEST = 8
_PASSES = 60


def plain_loop() -> dict[str, Any]:
    import triton.testing

    from examples import moe

    ranked, compiling = {}, 0.0
    for M in BATCHES:
        run, times = moe.setup(M=M, **LAYER), {}
        for place, config in enumerate(moe.CONFIGS):
            started = time.perf_counter()
            try:
                run(config)
            except triton.OutOfResources:
                continue
            finally:
                compiling += time.perf_counter() - started
            times[place] = triton.testing.do_bench(functools.partial(run, config))
        ranked[M] = sorted(times, key=times.__getitem__)[:_BEST]
    return {"ranked": ranked, "compile seconds": compiling}


def swept(search: str) -> dict[str, Any]:
    import cachetune
    from examples import moe

    cachetune.sweep(
        moe.setup, moe.CONFIGS, [{"M": M, **LAYER} for M in BATCHES], name=moe.NAME, search=search
    )
    stats = cachetune.stats()
    return {
        "compiles": stats.jit_compiles,
        "timed": stats.configs_timed,
        "timing seconds": stats.timing_seconds,
    }


def stored_ranks() -> dict[int, list[int]]:
    from cachetune.runtime.configs import identity
    from cachetune.store import manage, open_store
    from examples import moe

    places, ranked = {identity(config): place for place, config in enumerate(moe.CONFIGS)}, {}
    for tuning in manage.tunings(open_store()):
        trials = sorted(
            tuning.trials, key=lambda trial: (trial.config != tuning.winner, trial.ms or math.inf)
        )
        ranked[int(tuning.key.values["M"])] = [places[trial.config] for trial in trials[:_BEST]]
    return ranked


def graph_times(M: int, places: set[int]) -> dict[int, float]:
    """Median microseconds from a cold L2, with the configs taking turns. Each is checked against torch."""
    import torch

    from examples import moe

    inputs, graphs = moe.random_inputs(M, **LAYER), {}
    expected = moe.in_torch(inputs)
    for place in places:
        torch.testing.assert_close(moe.fused_moe(inputs, moe.CONFIGS[place]), expected, rtol=3e-2, atol=3e-2)
        graphs[place] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[place]):
            moe.fused_moe(inputs, moe.CONFIGS[place])
    flush, events = torch.empty(2**26, dtype=torch.int32, device="cuda"), {place: [] for place in places}
    for _ in range(_PASSES):
        for place, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
            events[place].append((start, end))
    torch.cuda.synchronize()
    return {place: 1e3 * statistics.median(a.elapsed_time(b) for a, b in events[place]) for place in places}


def judge(folder: Path) -> dict[str, Any]:
    import torch

    ranks = {path.stem: json.loads(path.read_text())["ranked"] for path in folder.glob("*.json")}
    figures: dict[str, Any] = {"best us": {}, "pick over best": {side: {} for side in ranks}}
    for M in BATCHES:
        torch.manual_seed(1)
        times = graph_times(M, {place for ranked in ranks.values() for place in ranked[str(M)]})
        figures["best us"][M] = round(min(times.values()), 1)
        for side, ranked in ranks.items():
            figures["pick over best"][side][M] = round(times[ranked[str(M)][0]] / min(times.values()), 4)
    return figures


def run_child(side: str, folder: Path) -> dict[str, Any]:
    import torch

    from examples import moe

    if side in SEARCHES:
        import cachetune

        cachetune.sweep  # noqa: B018 (imports are outside the clock)
    torch.zeros(1, device="cuda")
    harness.await_turn()
    if side == "judge":
        return judge(folder)
    started = time.perf_counter()
    figures = plain_loop() if side == "loop" else swept(side)
    figures |= {"seconds": time.perf_counter() - started, "configs": len(moe.CONFIGS)}
    figures.setdefault("ranked", None if side == "loop" else stored_ranks())
    (folder / f"{side}.json").write_text(json.dumps(figures))
    return figures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument(
        "--folder", type=Path, help="keep the caches here, so that the sides can run in parts"
    )
    parser.add_argument("--child")
    options = parser.parse_args()
    if options.child:
        harness.answer(**run_child(options.child, options.folder))
        os._exit(0)  # at once, so that no compile of this side runs beside the next
    with contextlib.ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        children = [
            (["--child", side, "--folder", str(folder)], folder / side.replace("judge", "loop"))
            for side in options.sides
        ]
        figures = dict(zip(options.sides, harness.in_turn(__spec__.name, children), strict=True))
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
