"""Small kernels for the engine's tests."""

import triton
import triton.language as tl


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def covering(size):
    return lambda meta: (triton.cdiv(size, meta["BLOCK"]),)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@triton.jit
def bump(x, n, step=1, BLOCK: tl.constexpr = 16):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, index < n) + step, index < n)


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + index, index < n, 0)))


@triton.jit
def mark(out, n, BLOCK: tl.constexpr):
    """Writes the block size, so that a test can tell which config ran."""
    tl.store(out, BLOCK)


@triton.jit
def matmul(a, b, c, M, N, K, BLOCK: tl.constexpr, BK: tl.constexpr = 32):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    left = a + rows[:, None] * K + tl.arange(0, BK)[None, :]
    right = b + tl.arange(0, BK)[:, None] * N + columns[None, :]
    result = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(0, K, BK):
        result = tl.dot(tl.load(left), tl.load(right), result)
        left += BK
        right += BK * N
    tl.store(c + rows[:, None] * N + columns[None, :], result)


@triton.jit
def double_tiles(source, target, BLOCK: tl.constexpr):
    corner = [tl.program_id(0) * BLOCK, 0]
    target.store(corner, source.load(corner) * 2 + target.load(corner))


def set_block_shapes(values):
    for name in ("source", "target"):
        values[name].block_shape = [values["BLOCK"], 32]
