"""A user's kernels and calls. Each release's folder keeps its own copy of this file, which never changes.

The kernels share binaries where they can, and call none of Triton's jitted functions, whose paths a
binary would hold.
"""

import dataclasses
import enum
from pathlib import Path

import torch
import triton
import triton.language as tl

import cachetune
from cachetune import heuristics

HERE = Path(__file__).parent
FACTOR = tl.constexpr(2)
FACTORS = range(2, 4)
META = {
    "signature": {"x": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"},
    "configs": [{(0,): [["tt.divisibility", 16]], (1,): [["tt.divisibility", 16]]}],
}
SPACE = cachetune.Space(BLOCK=[32, 64, 128, 256, 512], num_warps=[1, 2, 4])


class Rounding(enum.Enum):
    NEAREST = 1


@dataclasses.dataclass(frozen=True)
class EveryNth:
    step: int

    def propose(self, state):
        return list(range(0, len(state.points), self.step))


class FirstFive:
    def propose(self, state):
        return [0, 1, 2, 3, 4]


class Reversed(cachetune.ModelGuided):
    def propose(self, state):
        return list(reversed(super().propose(state)))


@dataclasses.dataclass(frozen=True)
class Thrifty(cachetune.ModelGuided):
    budget: int = 4


def blocks(**options):
    return [triton.Config({"BLOCK": block}, num_warps=2, **options) for block in (32, 64, 128)]


def clear_output(arguments):
    arguments["out"].zero_()


def reference(arguments):
    return {"out": 2 * arguments["x"]}


def hundreds(n):
    return n // 100


def grid(values):
    return (triton.cdiv(values["n"], values["BLOCK"]),)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def scaled(value):
    return value * FACTOR


@cachetune.autotune(blocks(), key=["n"])
@triton.jit
def with_callee(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scaled(tl.load(x + at, at < n)), at < n)


@triton.constexpr_function
def first_factor():
    """A key cannot describe a range, so the binaries of this function's callers are keyed by their IR."""
    return FACTORS[0]


@cachetune.autotune(blocks(), key=["n"])
@triton.jit
def keyed_by_ir(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, first_factor() * tl.load(x + at, at < n), at < n)


@cachetune.autotune(
    blocks(), key=["x", "n", "factor", "bias", "FLAG", "NAME", "DTYPE", "SHAPE", "ROUNDING", "DEFAULT"]
)
@triton.jit
def many_kinds(
    x,
    out,
    n,
    factor,
    bias,
    FLAG: tl.constexpr,
    NAME: tl.constexpr,
    DTYPE: tl.constexpr,
    SHAPE: tl.constexpr,
    ROUNDING: tl.constexpr,
    BLOCK: tl.constexpr,
    DEFAULT: tl.constexpr = 3,
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, factor * tl.load(x + at, at < n).to(DTYPE), at < n)


@triton.autotune(blocks(), key=["n"])
@triton.heuristics({"EVEN": lambda values: values["n"] % values["BLOCK"] == 0})
@triton.jit(do_not_specialize=["n"])
def stock(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        tl.store(out + at, 2 * tl.load(x + at))
    else:
        tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@heuristics.pointwise(size_hints=[64, 64], filename=HERE / "generated.py")
@triton.jit
def generated(x, out, xnumel, ynumel, XBLOCK: tl.constexpr, YBLOCK: tl.constexpr):
    column = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    row = tl.program_id(1) * YBLOCK + tl.arange(0, YBLOCK)[None, :]
    inside = (column < xnumel) & (row < ynumel)
    tl.store(out + row * xnumel + column, 2 * tl.load(x + row * xnumel + column, inside), inside)


def keyed(configs, **options):
    return cachetune.autotune(configs, key=["n"], **options)(double)


def cached(name, configs, **options):
    return cachetune.cached_autotune(configs, filename=HERE / f"{name}.py", scope=name, **options)(double)


exhaustive = keyed(blocks())
bucket_pow2 = keyed(blocks(), buckets={"n": "pow2"})
bucket_multiple = keyed(blocks(), buckets={"n": 100})
bucket_edges = keyed(blocks(), buckets={"n": [10, 700]})
bucket_beyond = keyed(blocks(), buckets={"n": [10, 20]})
bucket_function = keyed(blocks(), buckets={"n": hundreds})
verify_majority = keyed(blocks(), verify=True)
verify_function = keyed(blocks(), verify=reference)
with_pre_hook = keyed(blocks(pre_hook=clear_output))
single = keyed(blocks()[:1])
descent = keyed(SPACE, search="coordinate_descent")
descent_instance = keyed(SPACE, search=cachetune.CoordinateDescent(radius=2))
guided = keyed(SPACE, search="model_guided")
guided_instance = keyed(SPACE, search=cachetune.ModelGuided(budget=5, seed=7))
guided_subclass = keyed(SPACE, search=Reversed(budget=6))
guided_heir = keyed(SPACE, search=Thrifty())
own_dataclass = keyed(SPACE, search=EveryNth(4))
own_class = keyed(SPACE, search=FirstFive())
cached_meta = cached("cached_meta", blocks(), meta=META)
cached_verified = cached("cached_verified", blocks(), verify=reference)
cached_searched = cached("cached_searched", SPACE, search=cachetune.ModelGuided(budget=4))


@dataclasses.dataclass
class Case:
    """One call, which doubles `n` elements."""

    kernel: object
    n: int
    arguments: tuple = ()
    """Those after the two tensors, if they are more than `n`."""
    keywords: dict = dataclasses.field(default_factory=dict)
    grid: object = grid
    dtype: torch.dtype = torch.float32

    def launch(self):
        """Gives the output, and what it should be."""
        x = torch.arange(self.n, dtype=self.dtype)
        out = torch.full_like(x, -1)
        self.kernel[self.grid](x, out, *(self.arguments or [self.n]), **self.keywords)
        return out, 2 * x


KINDS = {
    "FLAG": True,
    "NAME": "relu",
    "DTYPE": tl.float32,
    "SHAPE": (2, 4),
    "ROUNDING": Rounding.NEAREST,
    "enable_fp_fusion": False,
}

# Tuners of one function share a winner's key, so each has a size of its own.
CASES = {
    "exhaustive": Case(exhaustive, 48),
    "many_kinds": Case(many_kinds, 100, (100, 2.0, None), KINDS, dtype=torch.float16),
    "with_callee": Case(with_callee, 48),
    "keyed_by_ir": Case(keyed_by_ir, 48),
    "stock": Case(stock, 192),
    "bucket_pow2": Case(bucket_pow2, 272),
    "bucket_multiple": Case(bucket_multiple, 272),
    "bucket_edges": Case(bucket_edges, 272),
    "bucket_beyond": Case(bucket_beyond, 272),
    "bucket_function": Case(bucket_function, 272),
    "verify_majority": Case(verify_majority, 64),
    "verify_function": Case(verify_function, 80),
    "with_pre_hook": Case(with_pre_hook, 96),
    "single": Case(single, 112),
    "descent": Case(descent, 128),
    "descent_instance": Case(descent_instance, 144),
    "guided": Case(guided, 160),
    "guided_instance": Case(guided_instance, 176),
    "guided_subclass": Case(guided_subclass, 192),
    "guided_heir": Case(guided_heir, 240),
    "own_dataclass": Case(own_dataclass, 208),
    "own_class": Case(own_class, 224),
    "cached_meta": Case(cached_meta, 48),
    "cached_verified": Case(cached_verified, 48),
    "cached_searched": Case(cached_searched, 48),
    "generated": Case(generated, 512, (32, 16), grid=heuristics.grid(32, 16)),
}
