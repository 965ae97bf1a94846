"""A 1 may be passed at run time only where the kernel then computes what it does with a constant."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cachetune._triton import assumptions, ones
from tests import kernels
from tests._triton.test_compiles import F16, F32, TILES, variant


@triton.jit
def branches(x, n):
    if n == 1:
        tl.store(x, 2.0)
    for step in range(tl.cdiv(n, 4)):
        tl.store(x + step * n, tl.load(x) / n)


@triton.jit
def converts(x, n):
    tl.store(x + n.to(tl.int64), 1.0)


@triton.jit
def after_others(tiles, nothing, pair, n, m):
    tiles.store([n, pair[1][0] * m], tiles.load([0, pair[0]]))


@gluon.jit
def in_gluon(x, n):
    index = gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(x, gl.sum(gl.load(x + index * n, index < n, 0.0), 0))


@triton.jit
def divides(x, n):
    tl.store(x, (n - 4) % 2)


@triton.jit
def promotes(x, n):
    tl.store(x, tl.load(x).to(tl.int8) * n * 100)


@triton.jit
def shifts(x, n):
    tl.store(x, (n << 20) * 4096)


@triton.jit
def asks(x, n):
    tl.store(x, 1.0 if isinstance(n, tl.tensor) else 2.0)


@triton.jit(noinline=True)
def apart(x):
    tl.store(x + 1, 5.0)


@triton.jit
def calls(x, n):
    tl.store(x, tl.load(x) * n + 2.0)
    apart(x)


@triton.jit
def divides_and_calls(x, n):
    tl.store(x, (n - 4) // 2 * 1.0)
    apart(x)


@pytest.mark.parametrize("target", [90, "gfx942"])
@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (kernels.bump, (F32, 1, 1, 16), True),
        (kernels.matmul, (F16, F16, F32, 1, 1, 64, 64, 32), True),
        (in_gluon, (F32, 1), True),
        (branches, (F32, 1), True),
        (converts, (F32, 1), True),
        (after_others, (TILES, None, (5, (1,)), 1, 7), True),
        (calls, (F32, 1), True),
        (divides, (F32, 1), False),
        (divides_and_calls, (F32, 1), False),
        (promotes, (torch.zeros(1, dtype=torch.int32), 1), False),
        (shifts, (F32, 1), False),
        (asks, (F32, 1), False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_two_are_compared(function, arguments, expected, target):
    if function is in_gluon and target != 90:
        pytest.skip("its layout is for warps of 32")
    made = variant(function, *arguments, target=target)
    offered = assumptions.assumed_by(made)
    assert assumptions.Fact.ONE in [each.fact for each in offered]
    assert ones.may_drop(made, offered) is expected
