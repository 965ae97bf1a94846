"""Functions of plain kernels, for sweeps."""

import torch
import triton
import triton.language as tl

from tests.kernels import add, bump

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def two_launches(n):
    """The block size also sets the length of a buffer."""
    x = torch.randn(n, device=DEVICE)

    def run(config):
        block = config.kwargs["BLOCK"]
        padded = torch.empty(triton.cdiv(n, block) * block, device=DEVICE)
        add[(len(padded) // block,)](x, x, padded, n, **config.all_kwargs())
        bump[(len(padded) // block,)](padded, n, **config.all_kwargs())
        return padded[:n]

    return run


@triton.jit
def fill(out, n, BLOCK: tl.constexpr, SKIP: tl.constexpr):
    """With SKIP it leaves the end unwritten."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, at.to(tl.float32) + 1, at < n - SKIP)


@triton.jit
def spin(out, steps, WILD: tl.constexpr = False):
    total = 0.0
    for step in range(steps):
        total = total * 0.5 + step
    tl.store(out + WILD * 2**40, total)


def spinning(wild=None):
    out = torch.zeros(1, device=DEVICE)
    return lambda config: spin[(1,)](out, config["STEPS"], config["STEPS"] == wild)
