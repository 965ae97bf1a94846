"""Kernels with each kind of argument that a manifest holds."""

import enum
import os
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}) for size in sizes]


def covering(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@cachetune.autotune(blocks(32, 64), key=["n"])
@triton.jit
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)


def run_scale(n, device="cpu", factor=2.0):
    x = torch.randn(n, device=device)
    scale[covering(n)](x, out := torch.empty_like(x), n, factor)
    torch.testing.assert_close(out, x * factor)


@cachetune.autotune(blocks(32, 64), key=["n"])
@triton.jit
def gather(x, index, out, found, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    where = tl.load(index + at, mask=at < n, other=0)
    tl.store(out + at, tl.load(x + where), mask=at < n)
    tl.store(found + at, where, mask=at < n)


def gather_arguments(n=64, device="cpu"):
    x, index = torch.randn(n, device=device), torch.arange(n, device=device).flip(0)
    return x, index, torch.empty_like(x), torch.empty_like(index), n


def valid_inputs(kernel, arguments):
    return {"index": torch.arange(arguments["n"], device=arguments["x"].device)} if kernel == "gather" else {}


def deadly_inputs(kernel, arguments):
    if arguments["n"] == 13:
        os._exit(9)


class Pair(NamedTuple):
    data: object
    step: int


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


@triton.jit
def square(x):
    return x * x


@triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})
@cachetune.autotune(blocks(16, 32), key=[])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def varied(
    pair,
    nested,
    bias,
    n,
    limit,
    ACT: tl.constexpr,
    BUILTIN: tl.constexpr,
    KIND: tl.constexpr,
    SHAPE: tl.constexpr,
    SIGN: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    EVEN: tl.constexpr,
    BLOCK: tl.constexpr,
    NAME: tl.constexpr = "plain",
):
    tl.static_assert(KIND is tl.float16)
    at = tl.arange(0, BLOCK)
    x = tl.load(pair.data + at * pair.step) if EVEN else tl.load(pair.data + at * pair.step, mask=at < n)
    y = BUILTIN(ACT(tl.minimum(x, limit))) + SHAPE[0] + nested[1][0]
    tl.store(nested[0] + at, y.to(KIND))


def run_varied(device="cpu"):
    x = torch.zeros(129, device=device)
    constants = {"ACT": square, "BUILTIN": tl.exp, "KIND": tl.float16, "SHAPE": (2, 3), "SIGN": Sign.MINUS}
    nested = (torch.zeros(64, dtype=torch.float16, device=device), (5, 1))
    varied[(1,)](Pair(x[1:], 1), nested, None, 48, float("inf"), **constants, enable_fp_fusion=False)


def set_block(args):
    args["source"].block_shape = [args["BLOCK"], 16]


@cachetune.autotune([triton.Config({"BLOCK": size}, pre_hook=set_block) for size in (8, 16)], key=[])
@triton.jit
def described(source, out, BLOCK: tl.constexpr):
    tl.store(out, tl.sum(source.load([0, 0])))


def run_described(device="cpu"):
    source = TensorDescriptor.from_tensor(torch.ones(16, 16, device=device), [1, 16])
    described[(1,)](source, torch.zeros(1, device=device))


@cachetune.cached_autotune(blocks(32, 64), meta={"signature": {0: "*fp32", 1: "i64"}})
@triton.jit
def generated(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, mask=at < n)


def run_generated(device="cpu"):
    generated.run(torch.zeros(64, device=device), 64, grid=covering(64))


@triton.jit
def shift(x, n, by, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + by, mask=at < n)


def run_shift(n, by=3, device="cpu", **options):
    x = torch.zeros(n, device=device)
    shift[covering(n)](x, n, by, **options)
    return x


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["columns"])})
@triton.jit
def strided(x, strides, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + tl.program_id(0) * strides[0] + at * strides[1], 1.0, mask=at < columns)


def run_strided(x):
    strided[(len(x),)](x, x.stride(), x.shape[1])


@cachetune.autotune(blocks(32, 64), key=[])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, mask=at < n)


def run_fill(n, device="cpu"):
    out = torch.zeros(n, device=device)
    fill[covering(n)](out, n)
    return out
