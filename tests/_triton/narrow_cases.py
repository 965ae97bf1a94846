"""Each of Triton's operations on a narrow float, and what torch says that it gives."""

import dataclasses
import re
import textwrap
from collections.abc import Callable

import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic

from cachetune._triton import VERSION
from tests._triton.narrow import KINDS, launcher, same

KERNEL = """
@triton.jit
def plus(a, b):
    return a + b

@triton.jit
def larger(a, i, b, j):
    return tl.maximum(a, b).to(a.dtype), tl.where(b > a, j, i)

@triton.jit
def kernel(X, Y, Z, OUT, N: tl.constexpr):
    T: tl.constexpr = X.dtype.element_ty
    i = tl.arange(0, N)
    x, y, z = tl.load(X + i), tl.load(Y + i), tl.load(Z + i)
{steps}
    result = {result}
    if len(result.shape) == 0:
        tl.store(OUT, result.to(tl.float32))
    else:
        tl.store(OUT + tl.arange(0, result.numel), tl.ravel(result).to(tl.float32))
"""
NAN = float("nan")


@dataclasses.dataclass(frozen=True)
class Case:
    """`code` is statements joined by "; ", then an expression. Without `expected` it must be refused."""

    operation: str
    code: str
    expected: Callable | None = None
    size: int = 1024
    tame: bool = False  # no NaN, infinity or extreme among the operands
    close: bool = False  # computed in fp32, in an order of its own
    widens: bool = False  # some releases of Triton do it in fp32
    kinds: tuple[str, ...] = tuple(KINDS)
    refused_as: str = ""

    def operands(self, kind):
        generator = torch.Generator().manual_seed(0)
        codes = kind.codes(torch.randn(3, self.size, generator=generator).double() * 0.6)
        if not self.tame:
            every, half = kind.every_code(), self.size // 2
            special = kind.codes(torch.tensor([NAN, torch.inf, -torch.inf, 0.0, -0.0, 1.0]).double())
            codes[:, :half] = every[torch.randint(len(every), (3, half), generator=generator)]
            codes[:, :216] = torch.cartesian_prod(special, special, special).T
        return codes

    def run(self, kind, device="cpu"):
        *steps, result = self.code.split("; ")
        source = KERNEL.format(steps=textwrap.indent("\n".join(steps), "    "), result=result)
        out = torch.full((2 * self.size,), 12345.0, device=device)
        launcher(source)(*map(kind.pointer, self.operands(kind).to(device)), out, self.size)
        return out[out != 12345.0].cpu()

    def is_right(self, found, kind):
        operands = kind.numbers(self.operands(kind))
        rounded = self.expected(*operands, kind.rounded).float().flatten()
        if self.widens and same(found, self.expected(*operands, lambda exact: exact).float(), 1e-5):
            return True
        return torch.allclose(found, rounded, 1e-5, 1e-5) if self.close else same(found, rounded)

    def is_named_in(self, message, name):
        operation = re.escape(self.refused_as or self.operation)
        return re.search(rf"{operation} on {name}\b", message) is not None


def square(x):
    return x.view(32, 32)


def padded(x, fill):
    return torch.where(torch.arange(1024) < 1008, x, fill)


def added_in_turn(x, y, z, q):
    for row in y.view(4, -1):
        x = torch.cat([q(x[:4] + row), x[4:]])
    return x


def running_sum(x, q):
    sums = [x[0]]
    for term in x[1:]:
        sums.append(q(sums[-1] + term))
    return torch.stack(sums)


def scaled_by_fp4(x, y, z, q):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
    codes = torch.arange(512).view(16, 32) * 7 % 256
    right = torch.stack([table[codes % 16], table[codes // 16]], 1).view(32, 32)
    return square(x) @ (right * 2.0 ** (torch.arange(32) % 4 - 2.0))


BF16, FP8 = ("bf16",), tuple(name for name in KINDS if name != "bf16")
WITH_NAN = tuple(name for name in KINDS if name != "fp8e4b15")
X2, Y2 = "tl.reshape(x, 32, 32)", "tl.reshape(y, 32, 32)"
ALL = "propagate_nan=tl.PropagateNan.ALL"
BLOCK = "p = tl.make_block_ptr(X, (1008,), (1,), (0,), (N,), (0,))"
DESCRIBED = "d = tl.make_tensor_descriptor(X, [63, 16], [16, 1], [{}, 16], padding_option='{}')"
FORMAT = "F: tl.constexpr = 'bf16' if T.is_bf16() else 'e5m2' if T.is_fp8e5() else 'e4m3'"
SCALES = "s = (tl.arange(0, 32) % 4 + 125).to(tl.uint8)[:, None]"
SCALABLE = ("bf16", "fp8e4nv", "fp8e5")
FEW = {"size": 16, "tame": True}

ARITHMETIC = [
    Case("__add__", "x + y", lambda x, y, z, q: q(x + y)),
    Case("__sub__", "x - y", lambda x, y, z, q: q(x - y)),
    Case("__mul__", "x * y", lambda x, y, z, q: q(x * y)),
    Case("__truediv__", "x / y", lambda x, y, z, q: q(x / y), widens=True),
    Case("__rtruediv__", "1.5 / x", lambda x, y, z, q: q(1.5 / x), widens=True),
    Case("fdiv", "tl.fdiv(x, y)", lambda x, y, z, q: q(x / y), widens=True),
    Case("__mod__", "x % y", lambda x, y, z, q: q(x.fmod(y)), widens=True),
    Case("__rmod__", "1.5 % x", lambda x, y, z, q: q(torch.tensor(1.5).fmod(x)), widens=True),
    Case("__radd__", "0.3 + x", lambda x, y, z, q: q(q(torch.tensor(0.3)) + x)),
    Case("__rsub__", "1 - x", lambda x, y, z, q: q(1 - x)),
    Case("__rmul__", "-1.5 * x", lambda x, y, z, q: q(-1.5 * x)),
    Case("__neg__", "-x", lambda x, y, z, q: -x),
    Case("__add__", "x + y.to(tl.float32)", lambda x, y, z, q: x + y),
    Case("__mul__", "x * i", lambda x, y, z, q: x * torch.arange(1024), kinds=BF16),
    Case("add", "tl.add(x, y)", lambda x, y, z, q: q(x + y)),
    Case("sub", "tl.sub(x, y)", lambda x, y, z, q: q(x - y)),
    Case("mul", "tl.mul(x, y)", lambda x, y, z, q: q(x * y)),
    Case("fma", "tl.fma(x, y, z)", lambda x, y, z, q: q(x * y + z), tame=True),
    Case("abs", "tl.abs(x)", lambda x, y, z, q: x.abs()),
    Case("minimum", "tl.minimum(x, y)", lambda x, y, z, q: x.fmin(y)),
    Case("maximum", "tl.maximum(x, y)", lambda x, y, z, q: x.fmax(y)),
    Case("minimum", f"tl.minimum(x, y, {ALL})", lambda x, y, z, q: x.minimum(y)),
    Case("maximum", f"tl.maximum(x, y, {ALL})", lambda x, y, z, q: x.maximum(y)),
    Case("clamp", "tl.clamp(x, y, z)", lambda x, y, z, q: x.fmax(y).fmin(z)),
    Case("clamp", f"tl.clamp(x, y, z, {ALL})", lambda x, y, z, q: x.maximum(y).minimum(z)),
    Case("__lt__", "x < y", lambda x, y, z, q: x < y),
    Case("__le__", "x <= y", lambda x, y, z, q: x <= y),
    Case("__gt__", "x > y", lambda x, y, z, q: x > y),
    Case("__ge__", "x >= y", lambda x, y, z, q: x >= y),
    Case("__eq__", "x == y", lambda x, y, z, q: x == y),
    Case("__ne__", "(x != y) & (-0.5 < z)", lambda x, y, z, q: (x != y) & (z > -0.5)),
    Case("where", "tl.where(x > 0.0, y, -1.5)", lambda x, y, z, q: torch.where(x > 0, y, -1.5)),
    Case("where", "tl.where(x.to(tl.int1), y, z)", lambda x, y, z, q: torch.where(x != 0, y, z), kinds=BF16),
    Case("to", "(x.to(tl.float32) > 0).to(T)", lambda x, y, z, q: x > 0, kinds=BF16),
    Case("cast", "tl.cast(x * 40, tl.int32)", lambda x, y, z, q: q(x * 40).trunc(), tame=True, kinds=BF16),
    Case("to", "(i * 37 - 9000).to(T)", lambda x, y, z, q: q(torch.arange(1024) * 37 - 9000), kinds=BF16),
    Case("to", "x.to(tl.int8, bitcast=True).to(T, bitcast=True)", lambda x, y, z, q: x, kinds=FP8),
    Case(
        "to", "(x.to(tl.int16, bitcast=True) & 32767).to(T, bitcast=True)", lambda x, *_: x.abs(), kinds=BF16
    ),
    Case("full", "tl.full([2], -0.3, T)", lambda x, y, z, q: q(torch.full([2], -0.3))),
    Case("zeros", "tl.zeros([N], T) + x", lambda x, y, z, q: x),
    Case("zeros_like", "tl.zeros_like(x)", lambda x, y, z, q: torch.zeros(1024)),
    Case("to_tensor", "tl.to_tensor(x)", lambda x, y, z, q: x),
    Case(
        "expect_zero",
        "tl.expect_zero(x, x == 0)",
        lambda x, y, z, q: x,
        kinds=("bf16",) if VERSION == (3, 8) else tuple(KINDS),  # its own check cannot compare fp8
    ),
    Case("dot", f"tl.dot({X2}, {Y2})", lambda x, y, z, q: square(x) @ square(y), tame=True, close=True),
    Case(
        "dot",
        f"tl.dot({X2}, {Y2}, tl.reshape(z, 32, 32).to(tl.float32))",
        lambda x, y, z, q: square(x) @ square(y) + square(z),
        tame=True,
        close=True,
    ),
    Case(
        "dot_scaled",
        f"{FORMAT}; {SCALES}; tl.dot_scaled({X2}, s, F, {Y2}, None, F)",
        lambda x, y, z, q: (square(x) * 2.0 ** (torch.arange(32)[:, None] % 4 - 2.0)) @ square(y),
        tame=True,
        close=True,
        kinds=SCALABLE,
    ),
    Case(
        "dot_scaled",
        f"{FORMAT}; {SCALES}; w = tl.reshape(tl.arange(0, 512) * 7, 16, 32).to(tl.uint8); "
        f"tl.dot_scaled({X2}, None, F, w, s, 'e2m1')",
        scaled_by_fp4,
        tame=True,
        close=True,
        kinds=SCALABLE,
    ),
]

MEMORY = [
    Case("load", "tl.load(X + i, i < 1008, -1.5)", lambda x, y, z, q: padded(x, -1.5)),
    Case("load", "tl.load(X + i, i < 1008, y)", lambda x, y, z, q: padded(x, y)),
    Case(
        "store",
        "tl.store(X + i, y.to(tl.float32) * 0.713, i < 1008); tl.load(X + i)",
        lambda x, y, z, q: padded(q(y.float() * 0.713), x),
        tame=True,
    ),
    Case(
        "make_block_ptr",
        f"{BLOCK}; tl.load(p, boundary_check=(0,), padding_option='nan')",
        lambda x, y, z, q: padded(x, NAN),
        kinds=WITH_NAN,
    ),
    Case(
        "advance",
        f"{BLOCK}; tl.store(tl.advance(p, (8,)), y, boundary_check=(0,)); "
        "tl.load(p, boundary_check=(0,), padding_option='zero')",
        lambda x, y, z, q: padded(torch.cat([x[:8], y[:-8]]), 0),
    ),
    Case(
        "make_tensor_descriptor",
        f"{DESCRIBED.format(64, 'nan')}; d.load([0, 0])",
        lambda x, y, z, q: padded(x, NAN),
        kinds=WITH_NAN,
    ),
    Case(
        "store_tensor_descriptor",
        f"{DESCRIBED.format(64, 'zero')}; tl.store_tensor_descriptor(d, [0, 0], tl.reshape(y, 64, 16)); "
        "tl.load(X + i)",
        lambda x, y, z, q: padded(y, x),
    ),
    Case(
        "load_tensor_descriptor",
        f"{DESCRIBED.format(64, 'zero')}; tl.load_tensor_descriptor(d, [0, 0])",
        lambda x, y, z, q: padded(x, 0),
    ),
    Case(
        "gather",
        f"{DESCRIBED.format(1, 'nan')}; rows = tl.arange(0, 64); d.scatter(tl.reshape(y, 64, 16), rows, 0); "
        "d.gather(rows, 0)",
        lambda x, y, z, q: padded(y, NAN),
        kinds=BF16,
    ),
    Case("atomic_add", "tl.atomic_add(X + i % 4, y); tl.load(X + i)", added_in_turn, kinds=BF16, **FEW),
    Case(
        "atomic_add",
        "old = tl.atomic_add(X + i, y, i < 1008); tl.join(tl.where(i < 1008, old, x), tl.load(X + i))",
        lambda x, y, z, q: torch.stack([x, padded(q(x + y), x)], 1),
        kinds=BF16,
    ),
    Case(
        "atomic_cas",
        "tl.atomic_cas(X + i, tl.where(i < 1008, x, -x), y); tl.load(X + i)",
        lambda x, y, z, q: padded(y, x),
        tame=True,
        kinds=BF16,
    ),
    Case("atomic_load", "tl.atomic_load(X + i)", lambda x, y, z, q: x),
    Case("atomic_store", "tl.atomic_store(X + i, y); tl.load(X + i)", lambda x, y, z, q: y),
]

SHAPES = [
    Case("__getitem__", "x[:, None]", lambda x, y, z, q: x),
    Case("broadcast", "tl.broadcast(x, tl.load(Y))[1]", lambda x, y, z, q: y[0].expand(1024)),
    Case("broadcast_to", "tl.broadcast_to(x[None, :], 2, N)", lambda x, y, z, q: x.repeat(2)),
    Case("cat", "tl.cat(x, y, can_reorder=True)", lambda x, y, z, q: torch.cat([x, y])),
    Case("expand_dims", "tl.expand_dims(x, 0)", lambda x, y, z, q: x),
    Case("squeeze", "tl.squeeze(x[None, :], 0)", lambda x, y, z, q: x),
    Case("unsqueeze", "tl.unsqueeze(x, 0)", lambda x, y, z, q: x),
    Case("flip", "tl.flip(x, 0)", lambda x, y, z, q: x.flip(0), **FEW),
    Case("gather", "tl.gather(x, i // 2, 0)", lambda x, y, z, q: x[:512].repeat_interleave(2)),
    Case("interleave", "tl.interleave(x, y)", lambda x, y, z, q: torch.stack([x, y], 1)),
    Case("item", "tl.load(X + tl.arange(0, 1)).item()", lambda x, y, z, q: x[0], **FEW),
    Case("join", "tl.join(x, y)", lambda x, y, z, q: torch.stack([x, y], 1)),
    Case("split", "tl.split(tl.reshape(x, 512, 2))[1]", lambda x, y, z, q: x[1::2]),
    Case("permute", f"tl.permute({X2}, 1, 0)", lambda x, y, z, q: square(x).T),
    Case("trans", f"tl.trans({X2})", lambda x, y, z, q: square(x).T),
    Case("T", f"{X2}.T", lambda x, y, z, q: square(x).T),
    Case("ravel", f"tl.ravel({X2})", lambda x, y, z, q: x),
    Case("reshape", X2, lambda x, y, z, q: x),
    Case("view", "tl.view(x, 32, 32)", lambda x, y, z, q: x),
]

REDUCTIONS = [
    Case("sum", "tl.sum(x)", lambda x, y, z, q: q(x.sum()), tame=True),
    Case("sum", f"{X2}.sum(0, keep_dims=True)", lambda x, y, z, q: q(square(x).sum(0)), tame=True),
    Case("sum", "tl.sum(x, dtype=tl.float32)", lambda x, y, z, q: x.sum(), close=True, **FEW),
    Case("max", "tl.max(x)", lambda x, y, z, q: x[~x.isnan()].max()),
    Case("min", "tl.min(x)", lambda x, y, z, q: x[~x.isnan()].min()),
    Case("max", "tl.max(x, 0, return_indices=True)[0]", lambda x, y, z, q: x.max(), **FEW),
    Case("argmax", f"tl.argmax({X2}, 1)", lambda x, y, z, q: square(x).argmax(1), tame=True),
    Case("argmin", f"tl.argmin({X2}, 0)", lambda x, y, z, q: square(x).argmin(0), tame=True),
    Case("argmin", "tl.load(X + tl.argmin(x, 0, tie_break_left=False))", lambda x, *_: x.min(), **FEW),
    Case(
        "cumsum",
        "tl.cumsum(x, 0, True)",
        lambda x, y, z, q: q(x.flip(0).cumsum(0).flip(0)),
        widens=True,
        **FEW,
    ),
    Case("cumprod", "tl.cumprod(x)", lambda x, y, z, q: q(x.cumprod(0)), widens=True, **FEW),
    Case("cumsum", "tl.cumsum(x, dtype=T)", lambda x, y, z, q: q(x.cumsum(0)), **FEW),
    Case("reduce", "tl.reduce(x, 0, plus)", lambda x, y, z, q: running_sum(x, q)[-1], **FEW),
    Case("reduce", "tl.reduce((x, i), 0, larger)[1]", lambda x, y, z, q: x.argmax(), **FEW),
    Case("associative_scan", "tl.associative_scan(x, 0, plus)", lambda x, y, z, q: running_sum(x, q), **FEW),
    Case("sort", "tl.sort(x)", lambda x, y, z, q: x.sort().values, **FEW),
    Case("topk", "tl.topk(x, 4)", lambda x, y, z, q: x.topk(4).values, **FEW),
    Case("bitonic_merge", "tl.bitonic_merge(x)", lambda x, y, z, q: x.sort().values, size=2, tame=True),
    Case("softmax", "tl.softmax(x)", lambda x, y, z, q: x.softmax(0), close=True, **FEW),
]

OF_ONE = "ceil cos erf exp exp2 floor log log2 rsqrt sigmoid sin sqrt sqrt_rn xor_sum uint_to_uniform_float"
OF_TWO = "cdiv div_rn umulhi pair_uniform_to_normal"
OF_A_SEED = "rand rand4x randint randint4x randn randn4x"
ATOMIC = "atomic_and atomic_or atomic_xor atomic_min atomic_max atomic_xchg atomic_poll"
OPERATORS = {"floordiv": "//", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
REFUSED = [
    *(Case(name, f"tl.{name}(x)") for name in OF_ONE.split()),
    *(Case(name, f"tl.{name}(x, y)") for name in OF_TWO.split()),
    *(Case(name, f"tl.{name}(tl.load(X), i)") for name in OF_A_SEED.split()),
    *(Case(name, f"tl.{name}(X + i, y)") for name in ATOMIC.split()),
    *(Case(f"__{name}__", f"x {sign} y") for name, sign in OPERATORS.items()),
    *(Case(f"__r{name}__", f"1 {sign} y") for name, sign in OPERATORS.items()),
    Case("__invert__", "~x"),
    Case("__not__", "x.__not__()"),
    Case("logical_and", "x.logical_and(y)"),
    Case("logical_or", "x.logical_or(y)"),
    Case("assume", "tl.assume(tl.load(X)); x"),
    Case("atomic_add", "tl.atomic_add(X + i, y)", kinds=FP8),
    Case("atomic_add", f"{DESCRIBED.format(64, 'zero')}; d.atomic_add([0, 0], tl.reshape(y, 64, 16)); x"),
    Case("atomic_cas", "tl.atomic_cas(X, 0.0, 1.0)"),
    Case("histogram", "tl.histogram(x, 4)"),
    Case("load", f"{DESCRIBED.format(64, 'nan')}; d.load([0, 0])", kinds=("fp8e4b15",), refused_as="NaN"),
    Case(
        "inline_asm_elementwise", "tl.inline_asm_elementwise('', '=r,r', [x], T, True, 4)", refused_as="asm"
    ),
    Case("map_elementwise", "tl.map_elementwise(plus, x, y)"),
    Case("philox", "tl.philox(tl.load(X), i, i, i, i)[0]"),
    Case("philox_impl", "tl.philox_impl(x, x, x, x, y, y)[0]"),
    Case("reduce_or", "tl.reduce_or(x, 0)"),
    Case("swizzle2d", "tl.swizzle2d(x, y, 4, 4, 2)[0]"),
    Case("to", "x.to(tl.int32)", kinds=FP8[:-1]),
    Case("range", "for _ in tl.range(tl.load(X)): pass; x", refused_as="index"),
]


def _exists(case):
    if case.operation in ("make_block_ptr", "advance"):
        return hasattr(TritonSemantic, "make_block_ptr")
    return hasattr(tl, case.operation) or hasattr(tl.tensor, case.operation)


OF_ANY_RELEASE = [*ARITHMETIC, *MEMORY, *SHAPES, *REDUCTIONS, *REFUSED]
CASES = list(filter(_exists, OF_ANY_RELEASE))
