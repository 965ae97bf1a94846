"""How close a search strategy gets to the best config of a large matmul space, and what it compiles.

With `--record FILE` it times the whole space on the shapes that the strategies are built on instead.
That file is tests/fixtures/matmul-timings.json.
"""

from __future__ import annotations

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import cachetune
from benchmarks.kernel_times import Judge, deviation, label, use_fresh_caches, write_results

Shape = tuple[int, int, int]

BUILDING_SHAPES = [
    (512, 512, 512),
    (2048, 2048, 2048),
    (4096, 4096, 1024),
    (64, 4096, 4096),
    (8192, 768, 768),
    (256, 1024, 8192),
    (3072, 5120, 256),
    (1200, 2000, 1520),
]
HELD_OUT_SHAPES = [(1024, 1024, 1024), (4096, 3072, 3072), (128, 11008, 4096), (12544, 512, 1152)]

SPACE = cachetune.Space(
    BLOCK_M=[32, 64, 128, 256],
    BLOCK_N=[32, 64, 128, 256],
    BLOCK_K=[32, 64, 128],
    GROUP_M=[1, 8],
    num_warps=[4, 8],
    num_stages=[2, 3, 4, 5],
    where=[
        lambda BLOCK_M, BLOCK_N, num_warps: 16 <= BLOCK_M * BLOCK_N // (32 * num_warps) <= 128,
        lambda BLOCK_M, BLOCK_N, BLOCK_K, num_stages: (
            2 * (BLOCK_M + BLOCK_N) * BLOCK_K * num_stages <= 232448
        ),
    ],
)


@triton.jit
def matmul(
    a, b, c, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    band_tiles = GROUP_M * tl.cdiv(N, BLOCK_N)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * GROUP_M, GROUP_M)
    rows = ((band * GROUP_M + place % height) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (place // height * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    depth = tl.arange(0, BLOCK_K)
    left, right = a + rows * K + depth[None, :], b + depth[:, None] * N + columns
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        x = tl.load(left, (rows < M) & (depth[None, :] < K - done), 0.0)
        y = tl.load(right, (depth[:, None] < K - done) & (columns < N), 0.0)
        total = tl.dot(x, y, total)
        left += BLOCK_K
        right += BLOCK_K * N
    tl.store(c + rows * N + columns, total.to(tl.float16), (rows < M) & (columns < N))


class Product:
    """Random operands of one shape."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape = m, n, k = shape
        self.a, self.b = (torch.randn(size, dtype=torch.float16, device=device) for size in ((m, k), (k, n)))
        self.c = torch.empty(m, n, dtype=torch.float16, device=device)

    def _grid(self, values: dict[str, Any]) -> tuple[int]:
        m, n, _ = self.shape
        return (triton.cdiv(m, values["BLOCK_M"]) * triton.cdiv(n, values["BLOCK_N"]),)

    def launch(self, kernel: Any) -> None:
        kernel[self._grid](self.a, self.b, self.c, *self.shape)

    def tune(self, kernel: Any) -> float:
        """Seconds that the first call takes. Its output is checked."""
        self.c.fill_(math.nan)
        started = time.perf_counter()
        self.launch(kernel)
        seconds = time.perf_counter() - started
        if not (error := deviation(self.c, self.a.float() @ self.b.float())) < 0.01:
            raise AssertionError(f"{self.shape}: the output is off by {error}")
        return seconds


def tuned(configs: Any = SPACE, search: str = "exhaustive") -> Any:
    return cachetune.autotune(configs, key=["M", "N", "K"], search=search)(matmul)


def microseconds(kernel: Any) -> list[float | None]:
    """Each config's time in the kernel's latest search, in the order of the space."""
    times = [kernel.configs_timings.get(config, [math.inf])[0] for config in SPACE]
    return [float(f"{1e3 * ms:.5g}") if math.isfinite(ms) else None for ms in times]


def record(path: Path) -> None:
    kernel, names = tuned(), [*SPACE[0].kwargs, "num_warps", "num_stages"]
    recording: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "triton": triton.__version__,
        "method": "python -m benchmarks.search_space --record: one exhaustive race per shape (MxNxK), fp16, "
        "CUDA events, cold L2. Configs that were dropped early have 3 samples. null is a failure.",
        "parameters": names,
        "configs": [[config.all_kwargs()[name] for name in names] for config in SPACE],
        "microseconds": {},
    }
    for shape in BUILDING_SHAPES:
        seconds = Product(shape).tune(kernel)
        recording["microseconds"]["x".join(map(str, shape))] = times = microseconds(kernel)
        path.write_text(json.dumps(recording, separators=(",", ":")) + "\n")
        best = f"{min(filter(None, times))} us with {label(kernel.best_config)}"
        print(f"{shape}: {best}; {times.count(None)} failed; {seconds:.1f} s", flush=True)


def search_cold(product: Product, search: str, store: Path) -> tuple[Any, dict[str, Any]]:
    """An empty store has no binaries, and no winners of other shapes to start from."""
    cachetune.configure(dir=store)
    kernel, before = tuned(search=search), cachetune.stats().compiles
    seconds = product.tune(kernel)
    compiled = max(cachetune.stats().compiles - before, len(kernel.configs_timings))
    found = {"winner": label(kernel.best_config), "compiled": compiled, "seconds": round(seconds, 2)}
    print(f"{product.shape} {search}: {found}", flush=True)
    return kernel.best_config, found


def compare(folder: Path, searches: list[str], path: Path | None) -> None:
    products, judge, rows = [Product(shape) for shape in HELD_OUT_SHAPES], Judge(), []
    found = [
        {search: search_cold(product, search, folder / f"{search}-{number}") for search in searches}
        for number, product in enumerate(products)
    ]
    cachetune.configure(dir=folder / "exhaustive")
    exhaustive = tuned()
    for product, results in zip(products, found, strict=True):
        seconds = round(product.tune(exhaustive), 2)
        best = exhaustive.best_config
        results["exhaustive"] = best, {"winner": label(best), "compiled": len(SPACE), "seconds": seconds}
        kernels = {row["winner"]: tuned([config]) for config, row in results.values()}
        launches = {name: lambda p=product, k=kernel: p.launch(k) for name, kernel in kernels.items()}
        times = judge.microseconds(launches, rounds=301)
        for search, (_, row) in results.items():
            row |= {"us": times[row["winner"]], "regret": times[row["winner"]] / times[label(best)] - 1}
            rows.append({"shape": product.shape, "search": search, **row})
            print(
                f"{product.shape!s:20} {search:18} {row['us']:8.2f} us {row['regret']:+7.2%} "
                f"after {row['compiled'] / len(SPACE):6.1%} of {len(SPACE)} configs: {row['winner']}",
                flush=True,
            )
        write_results(path, judge, configs=len(SPACE), rows=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="FILE", help="write every config's time per shape")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the comparison")
    parser.add_argument("--search", nargs="+", default=["model_guided"], help="the strategies to compare")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder to leave the stores in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=args.keep is None)
        use_fresh_caches(folder)
        if args.record:
            record(args.record)
        else:
            compare(folder, args.search, args.json)


if __name__ == "__main__":
    main()
