"""A fused mixture-of-experts layer, tuned as a whole by `cachetune.sweep`.

Each token goes to `top_k` experts. The pairs of a token and an expert are sorted by expert and padded to
whole tiles, so that one launch multiplies them all. `BLOCK_SIZE_M` thus sets the padding, a buffer's size and
the tiles of two matrix products. Configs and keys have the names that vLLM's and SGLang's files use.

python -m examples.moe [TABLE]
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl

import cachetune

NAME = "fused_moe"
DEFAULT = triton.Config({"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8})
CONFIGS = cachetune.Space(
    BLOCK_SIZE_M=[16, 32, 64, 128],
    BLOCK_SIZE_N=[64, 128, 256],
    BLOCK_SIZE_K=[64, 128],
    GROUP_SIZE_M=[1, 16],
    num_warps=[4, 8],
    num_stages=[2, 3, 4, 5],
    where=lambda BLOCK_SIZE_M, BLOCK_SIZE_N, num_warps: (
        256 <= BLOCK_SIZE_M * BLOCK_SIZE_N / num_warps <= 4096
    ),
)
"""Each thread holds 8 to 128 sums."""
_CHUNK = 2048


# Sizes that follow the batch are not specialised, so that all batches share their binaries.
@triton.jit(do_not_specialize=["pairs"])
def count_pairs(experts, counts, pairs, CHUNK: tl.constexpr):
    expert, total = tl.program_id(0), 0
    for start in range(0, pairs, CHUNK):
        at = start + tl.arange(0, CHUNK)
        total += tl.sum((tl.load(experts + at, at < pairs, other=-1) == expert).to(tl.int32))
    tl.store(counts + expert, total)


@triton.jit(do_not_specialize=["pairs", "tile"])
def sort_pairs(experts, counts, order, owners, pairs, tile, EXPERTS: tl.constexpr, CHUNK: tl.constexpr):
    """Each program lists its expert's pairs in `order`, and names itself as the owner of those tiles."""
    expert, others = tl.program_id(0), tl.arange(0, EXPERTS)
    next_place = tl.sum(tl.cdiv(tl.load(counts + others, others < expert, other=0), tile)) * tile
    for start in range(0, pairs, CHUNK):
        at = start + tl.arange(0, CHUNK)
        own = tl.load(experts + at, at < pairs, other=-1) == expert
        places = next_place + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(order + places, at, own)
        tl.store(owners + places // tile, tl.zeros_like(at) + expert, own & (places % tile == 0))
        next_place += tl.sum(own.to(tl.int32))


@triton.jit(do_not_specialize=["tiles"])
def multiply(
    rows, weights, products, scales, order, owners, tiles, N, K,
    PAIRS_PER_ROW: tl.constexpr, BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
):  # fmt: skip
    """`products[pair] = weights[its expert] @ rows[pair // PAIRS_PER_ROW]`, times `scales[pair]` if given."""
    per_group = GROUP_SIZE_M * tl.cdiv(N, BLOCK_SIZE_N)
    first, within = tl.program_id(0) // per_group * GROUP_SIZE_M, tl.program_id(0) % per_group
    height = tl.minimum(tiles - first, GROUP_SIZE_M)
    tile = first + within % height
    expert = tl.load(owners + tile).to(tl.int64)
    if expert < 0:
        return
    pairs = tl.load(order + tile * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)).to(tl.int64)
    real = pairs[:, None] >= 0
    columns = within // height * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
    depth = tl.arange(0, BLOCK_SIZE_K)
    left = rows + pairs[:, None] // PAIRS_PER_ROW * K + depth[None, :]
    right = weights + (expert * N + columns[None, :] % N) * K + depth[:, None]
    sums = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for done in range(0, K, BLOCK_SIZE_K):
        a = tl.load(left + done, real & (depth[None, :] < K - done), other=0.0)
        b = tl.load(right + done, depth[:, None] < K - done, other=0.0)
        sums = tl.dot(a, b, sums)
    if scales is not None:
        sums *= tl.load(scales + pairs[:, None], real, other=0.0)
    places = products + pairs[:, None] * N + columns[None, :]
    tl.store(places, sums.to(products.dtype.element_ty), real & (columns[None, :] < N))


@triton.jit
def swiglu(both, gated, N, BLOCK: tl.constexpr):
    pair, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * N * pair + at, at < N).to(tl.float32)
    up = tl.load(both + 2 * N * pair + N + at, at < N).to(tl.float32)
    tl.store(gated + N * pair + at, (gate * tl.sigmoid(gate) * up).to(gated.dtype.element_ty), at < N)


class Inputs(NamedTuple):
    """All are contiguous."""

    tokens: torch.Tensor  # M x K
    gate_up: torch.Tensor  # E x 2N x K
    down: torch.Tensor  # E x K x N
    experts: torch.Tensor  # M x top_k, in int32
    scales: torch.Tensor  # M x top_k, in float32


def fused_moe(inputs: Inputs, config: triton.Config) -> torch.Tensor:
    tokens, gate_up, down, experts, scales = inputs
    (E, K, N), (M, top_k) = down.shape, experts.shape
    pairs, tile, width = M * top_k, config.kwargs["BLOCK_SIZE_M"], config.kwargs["BLOCK_SIZE_N"]
    tiles = min(pairs, pairs // tile + E)
    places = tiles * tile
    lists = torch.full((places + tiles,), -1, dtype=torch.int32, device=tokens.device)
    order, owners, counts = lists[:places], lists[places:], lists.new_empty(E)
    count_pairs[(E,)](experts, counts, pairs, _CHUNK)
    sort_pairs[(E,)](experts, counts, order, owners, pairs, tile, triton.next_power_of_2(E), _CHUNK)

    both, gated, parts = (tokens.new_empty(pairs, size) for size in (2 * N, N, K))
    tiling = config.all_kwargs()
    multiply[(tiles * triton.cdiv(2 * N, width),)](
        tokens, gate_up, both, None, order, owners, tiles, 2 * N, K, top_k, **tiling
    )
    swiglu[(pairs, triton.cdiv(N, 1024))](both, gated, N, 1024)
    multiply[(tiles * triton.cdiv(K, width),)](
        gated, down, parts, scales, order, owners, tiles, K, N, 1, **tiling
    )
    return parts.view(M, top_k, K).sum(1)


def tuned_moe(inputs: Inputs, table: cachetune.Table) -> torch.Tensor:
    """What a server calls, with any number of tokens."""
    (E, K, N), (M, top_k) = inputs.down.shape, inputs.experts.shape
    return fused_moe(inputs, table.lookup(NAME, M=M, E=E, N=N, K=K, top_k=top_k) or DEFAULT)


def in_torch(inputs: Inputs) -> torch.Tensor:
    """One expert after another."""
    tokens, gate_up, down, experts, scales = inputs
    result = torch.zeros_like(tokens, dtype=torch.float32)
    for expert in experts.unique().tolist():
        chosen, rank = torch.where(experts == expert)
        gate, up = (tokens[chosen] @ gate_up[expert].T).float().chunk(2, dim=1)
        gated = (torch.nn.functional.silu(gate) * up).to(tokens.dtype)
        output = gated.float() @ down[expert].float().T
        result.index_add_(0, chosen, output * scales[chosen, rank, None])
    return result.to(tokens.dtype)


def random_inputs(M: int, E: int, N: int, K: int, top_k: int) -> Inputs:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    normal = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    scales, experts = torch.randn(M, E, device=device).softmax(1).topk(top_k)
    scales /= scales.sum(1, keepdim=True)
    return Inputs(normal(M, K), normal(E, 2 * N, K) / K**0.5, normal(E, K, N) / N**0.5, experts.int(), scales)


def setup(**sizes: int) -> Callable[[triton.Config], torch.Tensor]:
    return functools.partial(fused_moe, random_inputs(**sizes))


def reference(**sizes: int) -> torch.Tensor:
    """`sweep` starts it from the same random state as `setup`."""
    return in_torch(random_inputs(**sizes))


def main(path: Path) -> None:
    layer, batches, configs = {"E": 128, "N": 768, "K": 2048, "top_k": 8}, (1, 64, 512, 4096), CONFIGS
    if not torch.cuda.is_available():  # the interpreter is slow
        layer, batches, configs = {"E": 2, "N": 32, "K": 64, "top_k": 2}, (1, 32), CONFIGS[:12:4]
    keys = [{"M": M, **layer} for M in batches]
    cachetune.sweep(setup, configs, keys, name=NAME, search="staged", verify=reference).save(path)

    cachetune.install()
    table = cachetune.Table.load(path)
    for M in (3, batches[-1] + 5):
        inputs = random_inputs(M, **layer)
        torch.testing.assert_close(tuned_moe(inputs, table), in_torch(inputs), rtol=3e-2, atol=3e-2)
        print(f"{M} tokens: matches torch with {table.lookup(NAME, M=M, **layer)}")
    print(f"the table is in {path}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/moe.json"))
