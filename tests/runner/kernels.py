"""Small kernels, and ways to tune them. Scripts import this too."""

import torch
import triton
import triton.language as tl

import cachetune


@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, ERROR: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * 2 + ERROR, at < n)


@triton.jit
def increment_through_table(table, target, n, BLOCK: tl.constexpr):
    x = tl.load(table).to(tl.pointer_type(tl.float32))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


@triton.jit
def treacherous(x, zero, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)
    if FAULT == "crash":
        tl.store(x + at.to(tl.int64) + 2**44, 0.0)
    if FAULT == "hang":
        while tl.load(zero, volatile=True) == 0:
            pass


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def grid(values):
    return (triton.cdiv(values["n"], values["BLOCK"]),)


def tuned(kernel=increment, configs=None, **options):
    """A new tuner, which remembers nothing: what a new process would have."""
    return cachetune.autotune(configs or blocks(32, 64, 128), key=["n"], **options)(kernel)


def check_increment(tuner, n=100, device="cpu", start=0):
    """One call must have exactly the effect of one launch."""
    before = torch.arange(start, start + n, dtype=torch.float32, device=device)
    x = before.clone()
    tuner[grid](x, n)
    assert torch.equal(x, before + 1)


def prefers(block):
    return lambda settings: 1.0 if settings["BLOCK"] == block else 2.0


def erring(*errors):
    """Configs of `double`, with blocks of 32, 64 and so on, each off by its error."""
    return [triton.Config({"BLOCK": 32 << i, "ERROR": error}) for i, error in enumerate(errors)]


def check_double(tuner, n=100, device="cpu"):
    x, out = torch.linspace(1, 2, n, device=device), torch.zeros(n, device=device)
    tuner[grid](x, out, n)
    torch.testing.assert_close(out, x * 2, atol=1e-3, rtol=0)


def faults(*kinds):
    """Configs of `treacherous`, with blocks of 32, 64 and so on."""
    return [triton.Config({"BLOCK": 32 << i, "FAULT": kind}) for i, kind in enumerate(kinds)]
