"""What large tables cost: loading one, `Table.lookup`, and a warm launch that one has chosen for."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import cachetune
from benchmarks import harness

SIZES = (1_000, 10_000, 100_000)


@cachetune.autotune([triton.Config({"BLOCK": block}) for block in (128, 256)], key=["n"])
@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def write(path: Path, count: int) -> Path:
    common = {"kernel": "add_one", "gpu": torch.cuda.get_device_name(), "dtypes": {"x": "fp32"}, "us": 5.0}
    common |= {
        "config": {"BLOCK": 256, "num_warps": 4, "num_stages": 3},
        "source": "0" * 12,
        "triton": "3.6.0",
    }
    lines = ",\n".join(json.dumps({**common, "key": {"n": n}}) for n in range(1, count + 1))
    path.write_text(f'{{"format": 1, "entries": [\n{lines}\n]}}\n')
    return path


def seconds(work: Callable[[], object], count: int = 1) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - started) / count


def microseconds(work: Callable[[], object]) -> float:
    return 1e6 * statistics.median(seconds(work, 500) for _ in range(41))


def figures_for(path: Path | None) -> dict[str, Any]:
    x, calls = torch.zeros(100, device="cuda"), 1 + 500 * 41
    with cachetune.configure(tables=[path] if path else []):
        figures = {"first call s": seconds(lambda: add_one[(1,)](x, 100))}
        figures["warm launch us"] = microseconds(lambda: add_one[(1,)](x, 100))
    assert x.eq(calls).all()
    if path is not None:
        assert add_one.best_config.kwargs == {"BLOCK": 256}
        figures["load s"] = seconds(lambda: cachetune.Table.load(path))
        table, sizes = cachetune.Table.load(path), iter(range(200_000, 300_000))
        figures["first lookup s"] = seconds(lambda: table.lookup("add_one", n=7))
        figures["new key us"] = 1e6 * seconds(lambda: table.lookup("add_one", n=next(sizes)), 100)
        figures["lookup us"] = microseconds(lambda: table.lookup("add_one", n=7))
    return figures


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder, cachetune.configure(dir=Path(folder, "store")):
        figures = {"no table": figures_for(None)}
        for count in SIZES:
            figures[f"{count} entries"] = figures_for(write(Path(folder, f"{count}.json"), count))
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
