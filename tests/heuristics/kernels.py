"""Small kernels in the shapes that code generators emit."""

import triton
import triton.language as tl


@triton.jit
def double(source, target, xnumel, XBLOCK: tl.constexpr):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(target + x, 2 * tl.load(source + x, x < xnumel), x < xnumel)


@triton.jit
def transpose(source, target, xnumel, ynumel, XBLOCK: tl.constexpr, YBLOCK: tl.constexpr):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    y = tl.program_id(1) * YBLOCK + tl.arange(0, YBLOCK)[None, :]
    mask = (x < xnumel) & (y < ynumel)
    tl.store(target + y * xnumel + x, tl.load(source + x * ynumel + y, mask), mask)


@triton.jit
def reverse_axes(
    source, target, xnumel, ynumel, znumel, XBLOCK: tl.constexpr, YBLOCK: tl.constexpr, ZBLOCK: tl.constexpr
):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None, None]
    y = tl.program_id(1) * YBLOCK + tl.arange(0, YBLOCK)[None, :, None]
    z = tl.program_id(2) * ZBLOCK + tl.arange(0, ZBLOCK)[None, None, :]
    mask = (x < xnumel) & (y < ynumel) & (z < znumel)
    values = tl.load(source + (x * ynumel + y) * znumel + z, mask)
    tl.store(target + (z * ynumel + y) * xnumel + x, values, mask)


@triton.jit
def _sum_rows(source, target, xnumel, rnumel, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    x = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, rnumel, COLUMNS):
        r = start + tl.arange(0, COLUMNS)[None, :]
        total += tl.load(source + x * rnumel + r, (x < xnumel) & (r < rnumel), other=0.0)
    tl.store(target + x, tl.sum(total, 1)[:, None], x < xnumel)


@triton.jit
def row_sum(source, target, xnumel, rnumel, XBLOCK: tl.constexpr, RBLOCK: tl.constexpr):
    _sum_rows(source, target, xnumel, rnumel, XBLOCK, RBLOCK)


@triton.jit
def row_sum_r0(source, target, xnumel, r0_numel, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr):
    _sum_rows(source, target, xnumel, r0_numel, XBLOCK, R0_BLOCK)


@triton.jit
def row_sum_of_64(source, target, xnumel, rnumel, XBLOCK: tl.constexpr):
    _sum_rows(source, target, xnumel, rnumel, XBLOCK, 64)


@triton.jit
def one_row_of_64(source, target, xnumel, rnumel):
    _sum_rows(source, target, xnumel, rnumel, 1, 64)


@triton.jit
def runs_of_rows(source, target, XBLOCK: tl.constexpr, RSPLIT_SIZE: tl.constexpr, NUM_STAGES: tl.constexpr):
    """Sums rows of 8, a run of `RSPLIT_SIZE` rows to each program."""
    for start in tl.range(0, RSPLIT_SIZE, XBLOCK, num_stages=NUM_STAGES):
        x = tl.program_id(0) * RSPLIT_SIZE + start + tl.arange(0, XBLOCK)
        tl.store(target + x, tl.sum(tl.load(source + 8 * x[:, None] + tl.arange(0, 8)[None, :]), 1))


@triton.jit
def tiled_sum(
    source, target, xnumel, ynumel, rnumel, XBLOCK: tl.constexpr, YBLOCK: tl.constexpr, RBLOCK: tl.constexpr
):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None, None]
    y = tl.program_id(1) * YBLOCK + tl.arange(0, YBLOCK)[None, :, None]
    kept, mask = x * ynumel + y, (x < xnumel) & (y < ynumel)
    total = tl.zeros([XBLOCK, YBLOCK, RBLOCK], tl.float32)
    for start in range(0, rnumel, RBLOCK):
        r = start + tl.arange(0, RBLOCK)[None, None, :]
        total += tl.load(source + kept * rnumel + r, mask & (r < rnumel), other=0.0)
    tl.store(target + kept, tl.sum(total, 2)[:, :, None], mask)


@triton.jit
def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), other=0.0)
        right = tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total, (m < M) & (n < N))


POINTWISE = {1: double, 2: transpose, 3: reverse_axes}
REDUCTION = {2: row_sum, 3: tiled_sum}


def numbers(config):
    """Blocks, warps and stages."""
    return (*config.kwargs.values(), config.num_warps, config.num_stages)


def listed(decorator, kernel):
    return [numbers(config) for config in decorator(kernel).configs]
