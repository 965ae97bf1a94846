"""`precompile` on many generated kernels, against a loop over each kernel's own `precompile`.

Needs no GPU. The kernels come from the example generator, are all different, and have the default lists. The
pointwise ones have one config. The mixed ones are pointwise kernels, looped reductions and persistent ones in
turn. Every run is a new process with an empty store, and the clock starts once the kernels are imported.
"""

from __future__ import annotations

import json
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import cachetune
from benchmarks import harness
from examples import demo
from examples.codegen import fuse

TARGET = "sm_90"
KINDS = {"pointwise": [demo.gated_silu], "mixed": demo.FUNCTIONS}


def generated(kind: str, number: int, folder: Path) -> Any:
    def function(x, y, vector):
        return KINDS[kind][number % len(KINDS[kind])](x * (1 + number / 4096), y, vector)

    rows, columns = 2 ** (10 + number % 4), 100 * 2 ** (number % 5)
    examples = [torch.empty(shape, device="meta") for shape in ((rows, columns), (rows, columns), columns)]
    return fuse(function, examples, folder).kernel


def resident_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(kind: str, how: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        kernels = [generated(kind, number, Path(folder)) for number in range(count)]
    harness.await_turn()
    before, started = resident_mib(), time.perf_counter()
    if how == "loop":
        for kernel in kernels:
            kernel.precompile(TARGET)
    else:
        assert not cachetune.precompile(kernels, TARGET).problems
    seconds, grown, compiles = (
        time.perf_counter() - started,
        resident_mib() - before,
        cachetune.stats().compiles,
    )
    assert compiles == sum(len(kernel.configs) for kernel in kernels)
    assert cachetune.precompile(kernels, TARGET).stored == compiles
    harness.answer(seconds=seconds, compiles=compiles, grown_mib=grown)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--kernels", type=int, default=200)
    parser.add_argument(
        "--most", type=int, default=2000, help="kernels for the second figure of memory, or 0"
    )
    parser.add_argument("--measure", nargs=2, help="be a child")
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure, options.kernels)
    runs = [(kind, how, options.kernels) for kind in KINDS for how in ("loop", "together")]
    runs += [("pointwise", "most", options.most)] if options.most else []
    with tempfile.TemporaryDirectory() as folder:
        children = [
            (["--measure", kind, how, "--kernels", str(n)], Path(folder, kind, how)) for kind, how, n in runs
        ]
        answers = harness.in_turn(__spec__.name, children)
    figures: dict[str, Any] = {"cpus": len(os.sched_getaffinity(0))}
    for (kind, how, count), answer in zip(runs, answers, strict=True):
        figures.setdefault(kind, {})[how] = {"kernels": count, **answer}
    for kind in KINDS:
        figures[kind]["ratio"] = figures[kind]["loop"]["seconds"] / figures[kind]["together"]["seconds"]
    print(json.dumps(figures))
    if options.json is not None:
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    return None


if __name__ == "__main__":
    main()
