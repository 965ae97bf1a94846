"""One call of each kind, on Triton's own decorators. Each leaves `x + y` in `out`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks import kernels

SIZE, COLUMNS = 4096, 32


def _wide(count: int) -> str:
    return f"x, y, {''.join(f'r{number}, ' for number in range(count - 4))}out, n"


CALLS = {
    "plain": "plain[grid](x, y, out, n, BLOCK=1024)",
    "plain, 40 arguments": f"plain_wide[grid]({_wide(40)}, BLOCK=1024)",
    "tuned": "tuned[grid](x, y, out, n)",
    "tuned, 40 arguments": f"tuned_wide[grid]({_wide(40)})",
    "heuristic above": "above[grid](x, y, out, n)",
    "heuristic below": "below[grid](x, y, out, n)",
    "config with a pre_hook": "hooked[grid](x, y, out, n)",
    "pre_hook and heuristic below": "hooked_below[grid](x, y, out, n)",
    "two host descriptors": "tiled[grid](x_tiles, out_tiles)",
    "two host descriptors, pre_hook": "tiled_hooked[grid](x_tiles, out_tiles)",
    "two host descriptors, plain": "tiled_plain[grid](x_tiles, out_tiles, BLOCK=1024)",
    "device descriptors": "tiled_on_device[grid](x, out, n, BLOCK=1024)",
    "PDL": "dependent[grid](x, y, out, n)",
    "cluster": "plain[grid](x, y, out, n, BLOCK=1024, num_ctas=2)",
    "cooperative": "plain[grid](x, y, out, n, BLOCK=1024, launch_cooperative_grid=True)",
    "narrow scalars": "narrow[grid](x, y, out, 3, -300, 200, 2**32 - 1, 2**63 + 1, 0.5, 2.0, BLOCK=1024)",
    "tensor subclass": "plain[grid](x_subclass, y, out, n, BLOCK=1024)",
    "TensorWrapper": "plain[grid](x_wrapped, y, out, n, BLOCK=1024)",
    "pinned tensor": "plain[grid](x_pinned, y, out, n, BLOCK=1024)",
    "named tuple": "paired[grid](Pair(x, y), out, BLOCK=1024)",
    "enum, dtype, jitted function": "general[grid](x, y, out, Sign.PLUS, float32, plus, BLOCK=1024)",
    "tensor in the key": "keyed[grid](x, y, out, n)",
    "pre-run hook": "watched[grid](x, y, out, n, BLOCK=1024)",
    "warmup, then a launch": "plain.warmup(x, y, out, n, BLOCK=1024, grid=grid)"
    " and plain[grid](x, y, out, n, BLOCK=1024)",
}


class Sign(enum.Enum):
    PLUS = 1


class Pair(NamedTuple):
    x: Any
    y: Any


class Subclass(torch.Tensor):
    pass


@triton.jit
def plus(a, b):
    return a + b


def even(x, y, out, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(EVEN)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index) + tl.load(y + index))


def tiled(x, out, BLOCK: tl.constexpr):
    corner = [tl.program_id(0) * x.block_shape[0], 0]
    out.store(corner, x.load(corner) * 2)


def tiled_on_device(x, out, n, BLOCK: tl.constexpr):
    tiles = tl.make_tensor_descriptor(x, [n // 32, 32], [32, 1], [BLOCK // 32, 32])
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tiles.load([tl.program_id(0) * (BLOCK // 32), 0]).reshape(BLOCK) * 2)


def narrow(
    x,
    y,
    out,
    a: tl.int8,
    b: tl.int16,
    c: tl.uint8,
    d: tl.uint32,
    e,
    f: tl.float16,
    g: tl.bfloat16,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    arrived = (a == 3) & (b == -300) & (c == 200) & (d >> 1 == 2**31 - 1) & (e >> 62 == 2) & (f * g == 1)
    tl.store(out + index, tl.load(x + index) + tl.load(y + index), arrived)


def paired(pair, out, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(pair.x + index) + tl.load(pair.y + index))


def general(x, y, out, SIGN: tl.constexpr, DTYPE: tl.constexpr, COMBINE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, COMBINE(tl.load(x + index), tl.load(y + index)).to(DTYPE))


def set_block_shapes(values: dict[str, Any]) -> None:
    values["x"].block_shape = [values["BLOCK"] // COLUMNS, COLUMNS]
    values["out"].block_shape = [values["BLOCK"] // COLUMNS, COLUMNS]


def data(device: str) -> dict[str, Any]:
    """`y` equals `x`, for the kernels that have one input, and the other inputs cancel in pairs."""
    x, out = torch.randn(SIZE, device=device), torch.zeros(SIZE, device=device)
    noise = [sign * each for each in torch.randn(18, SIZE, device=device) for sign in (1, -1)]
    block = [1024 // COLUMNS, COLUMNS]
    return {
        **{f"r{number}": each for number, each in enumerate(noise)},
        "x": x,
        "y": x.clone(),
        "out": out,
        "n": SIZE,
        "Pair": Pair,
        "Sign": Sign,
        "float32": tl.float32,
        "plus": plus,
        "x_tiles": TensorDescriptor.from_tensor(x.view(-1, COLUMNS), block),
        "out_tiles": TensorDescriptor.from_tensor(out.view(-1, COLUMNS), block),
        "x_subclass": x.as_subclass(Subclass),
        "x_wrapped": triton.reinterpret(x.view(torch.int32), tl.float32),
        "x_pinned": x.cpu().pin_memory() if x.is_cuda else x,
        "grid": lambda meta: ((SIZE + meta["BLOCK"] - 1) // meta["BLOCK"],),
    }


def new_kernels(warps: Sequence[int], folder: Path) -> dict[str, Any]:
    """Each tuner has a config for each number of warps."""

    def tuned(kernel: Any, key: str = "n", hook: Callable[..., Any] | None = None, **options: Any) -> Any:
        configs = [triton.Config({"BLOCK": 1024, **options}, num_warps=n, pre_hook=hook) for n in warps]
        return triton.autotune(configs, key.split())(kernel)

    add, wide = kernels.add_kernel.fn, kernels.wide_kernel(39, folder).fn
    heuristic = triton.heuristics({"EVEN": lambda values: values["n"] % 1024 == 0})
    watched = triton.jit(add)
    watched.add_pre_run_hook(lambda *args, **kwargs: None)
    return {
        **{each.__name__: triton.jit(each) for each in (tiled_on_device, narrow, paired, general)},
        "plain": triton.jit(add),
        "plain_wide": triton.jit(wide),
        "tuned": tuned(triton.jit(add)),
        "tuned_wide": tuned(triton.jit(wide)),
        "above": heuristic(tuned(triton.jit(even))),
        "below": tuned(heuristic(triton.jit(even))),
        "hooked": tuned(triton.jit(add), hook=lambda values: None),
        "hooked_below": tuned(heuristic(triton.jit(even)), hook=lambda values: None),
        "tiled": tuned(triton.jit(tiled), key=""),
        "tiled_hooked": tuned(triton.jit(tiled), key="", hook=set_block_shapes),
        "tiled_plain": triton.jit(tiled),
        "dependent": tuned(triton.jit(add), launch_pdl=True),
        "keyed": tuned(triton.jit(add), key="x"),
        "watched": watched,
    }
