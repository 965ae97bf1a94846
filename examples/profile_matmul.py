"""Where a matmul's cycles go, for its winner and for every config side by side. Needs a GPU.

python -m examples.profile_matmul [--out PATH] [--mode MODE]
"""

from __future__ import annotations

import argparse

import torch
import triton
import triton.language as tl
import triton.profiler.language as pl

import cachetune

CONFIGS = [
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64}, num_warps=4, num_stages=1),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 64}, num_warps=8, num_stages=1),
]


# One stage keeps the loads where they are written. Pipelining would move them out of their scope.
@cachetune.autotune(configs=CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """For row-major matrices whose sizes are multiples of the blocks."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    pl.enter_scope("loop")
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        pl.enter_scope("load")
        left = tl.load(a + rows[:, None] * K + inner[None, :])
        right = tl.load(b + inner[:, None] * N + columns[None, :])
        pl.exit_scope("load")
        pl.enter_scope("dot")
        total = tl.dot(left, right, total)
        pl.exit_scope("dot")
    pl.exit_scope("loop")
    pl.enter_scope("store")
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(c.dtype.element_ty))
    pl.exit_scope("store")


def problem(size: int, device: str):
    """The grid and the arguments for two random square matrices."""
    a, b = (torch.randn(size, size, device=device, dtype=torch.float16) for _ in range(2))

    def grid(meta):
        return size // meta["BLOCK_M"], size // meta["BLOCK_N"]

    return grid, (a, b, torch.zeros_like(a), size, size, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", default="matmul", help="the start of the files' names")
    parser.add_argument("--mode", help="a Proton mode, such as default:optimizations=clock32")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("profiling needs a GPU")
    grid, arguments = problem(512, "cuda")

    with cachetune.profile(f"{options.out}-winner", mode=options.mode) as winner:
        matmul[grid](*arguments)
    a, b, c = arguments[:3]
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-2, atol=0.1)
    print(f"The winner\n\n{winner.tree()}\n")

    with cachetune.profile(f"{options.out}-configs", mode=options.mode) as every:
        every.compare(matmul, grid, *arguments)
    print(f"Every config\n\n{every.tree()}")


if __name__ == "__main__":
    main()
