"""The kernels that the engine's benchmarks tune, each with a reference in torch."""

from __future__ import annotations

import dataclasses
import itertools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl


@dataclasses.dataclass(frozen=True)
class Workload:
    kernel: Any
    configs: list[triton.Config]
    key: list[str]
    args: tuple[Any, ...]
    grid: Callable[[dict[str, Any]], tuple[int, ...]]
    output: torch.Tensor
    expected: torch.Tensor

    def check(self) -> None:
        """Also clears the output, so that the next check needs a launch of its own."""
        scale = self.expected.float().abs().mean().item()
        torch.testing.assert_close(self.output, self.expected, rtol=2e-2, atol=2e-2 * scale)
        self.output.zero_()


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


def wide_kernel(tensors: int, folder: Path) -> Any:
    names = [f"x{number}" for number in range(tensors - 1)]
    path = folder / f"wide_{tensors}.py"
    path.write_text(
        "import triton\nimport triton.language as tl\n@triton.jit\n"
        f"def wide({', '.join(names)}, out, n, BLOCK: tl.constexpr):\n"
        "    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)\n"
        f"    tl.store(out + i, {' + '.join(f'tl.load({name} + i, i < n)' for name in names)}, i < n)\n"
    )
    return runpy.run_path(str(path))["wide"]


@triton.jit
def matmul_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Tiles go down columns eight at a time, so that neighbours share their inputs in L2.
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    band, place = tl.program_id(0) // (8 * tiles_n), tl.program_id(0) % (8 * tiles_n)
    height = tl.minimum(tiles_m - band * 8, 8)
    rows = (band * 8 + place % height) * BM + tl.arange(0, BM)
    columns = place // height * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    left = a + (rows % M)[:, None] * K + depth[None, :]
    right = b + depth[:, None] * N + (columns % N)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        inside = depth < K - start
        total = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), total)
        left += BK
        right += BK * N
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), inside)


@triton.jit
def rms_norm_kernel(x, weight, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + index, index < width, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + 1e-6)
    for start in range(0, width, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + index, index < width).to(tl.float32)
        tl.store(out + row + index, values * scale * tl.load(weight + index, index < width), index < width)


def add(size: int, device: str = "cuda") -> Workload:
    x, y, out = (torch.randn(size, device=device) for _ in range(3))
    configs = [triton.Config({"BLOCK": b}, num_warps=w) for b in (128, 256, 512, 1024) for w in (1, 2, 4)]

    def grid(meta: dict[str, Any]) -> tuple[int]:
        return ((size + meta["BLOCK"] - 1) // meta["BLOCK"],)

    return Workload(add_kernel, configs, ["n"], (x, y, out, size), grid, out, x + y)


def matmul(size: int, device: str = "cuda") -> Workload:
    a, b, c = (torch.randn(size, size, device=device, dtype=torch.float16) for _ in range(3))
    tiles = [(64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 128)]
    configs = [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
        for (m, n), k, warps, stages in itertools.product(tiles, (32, 64), (4, 8), (3, 4))
    ]

    def grid(meta: dict[str, Any]) -> tuple[int]:
        return (-(-size // meta["BM"]) * -(-size // meta["BN"]),)

    return Workload(matmul_kernel, configs, ["M", "N", "K"], (a, b, c, size, size, size), grid, c, a @ b)


def rms_norm(rows: int, width: int, device: str = "cuda") -> Workload:
    x, out = (torch.randn(rows, width, device=device, dtype=torch.float16) for _ in range(2))
    weight = torch.randn(width, device=device, dtype=torch.float16)
    configs = [
        triton.Config({"BLOCK": b}, num_warps=w) for b in (512, 1024, 2048, 4096) for w in (2, 4, 8, 16)
    ]
    expected = torch.nn.functional.rms_norm(x.float(), [width], weight.float(), 1e-6).half()
    return Workload(
        rms_norm_kernel, configs, ["width"], (x, weight, out, width), lambda _: (rows,), out, expected
    )
