"""Conversions of narrow floats in the interpreter, their edges, and what it does with the unknown."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

import cachetune
from tests._triton.narrow import KINDS, launcher, same
from tests._triton.narrow_cases import CASES

ON_NVIDIA = ["bf16", "fp8e4nv", "fp8e5"]
NOT_ON_NVIDIA = ["fp8e4b8", "fp8e5b16"]  # the front end refuses these, so only TRITON_INTERPRET=1 runs them
BF16 = KINDS["bf16"]
CONVERT = """
@triton.jit
def kernel(X, OUT, N: tl.constexpr, ROUNDING: tl.constexpr):
    for start in range(0, N, 256 if N < 4096 else 4096):
        i = start + tl.arange(0, 256 if N < 4096 else 4096)
        x = tl.load(X + i, i < N)
        tl.store(OUT + i, x.to(OUT.dtype.element_ty, fp_downcast_rounding=ROUNDING), i < N)
"""


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with cachetune.configure(backend="interpreter"):
        yield


def narrowed(numbers, kind, rounding=None):
    codes = torch.zeros_like(numbers, dtype=kind.bits)
    launcher(CONVERT)(numbers, kind.pointer(codes), len(codes), rounding)
    return kind.numbers(codes.cpu())


def widened(codes, kind, dtype):
    out = torch.zeros_like(codes, dtype=dtype)
    launcher(CONVERT)(kind.pointer(codes), out, len(codes), None)
    return out.cpu()


def finite_values(kind):
    numbers = kind.numbers(kind.every_code())
    return numbers[numbers.isfinite()].unique()


def edges(kind):
    """Every value of the type, every tie, the fp32 on each side of those, and what is out of range."""
    values = finite_values(kind)
    exact = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    beyond = torch.tensor([torch.nan, torch.inf, 3.4e38, 1e6, values[-1] * 1.01, values[-1] * 1.1, 1e-45, 0])
    return torch.cat([exact, exact.nextafter(exact * 2), exact.nextafter(exact * 0), beyond, -beyond]).float()


@pytest.mark.parametrize("name", [*ON_NVIDIA, "fp8e4b15"])
def test_every_code_widens_exactly(name):
    kind = KINDS[name]
    for dtype in (torch.float16, torch.float32, torch.float64, torch.bfloat16):
        if name != "fp8e4b15" or dtype in (torch.float16, torch.float32):
            assert same(widened(kind.every_code(), kind, dtype), kind.numbers(kind.every_code()).to(dtype))


@pytest.mark.parametrize("name", ON_NVIDIA)
def test_conversions_round_to_nearest_even_and_fp8_saturates(name):
    kind = KINDS[name]
    limit = torch.inf if name == "bf16" else finite_values(kind)[-1]
    for dtype in (torch.float16, torch.float32, torch.float64, torch.bfloat16):
        numbers = edges(kind).to(dtype)
        found, expected = narrowed(numbers, kind), kind.rounded(numbers.double().clamp(-limit, limit))
        assert same(found, expected)
        assert torch.equal(found.signbit()[found == 0], expected.signbit()[found == 0])


@pytest.mark.parametrize("name", ON_NVIDIA)
def test_conversions_toward_zero(name):
    kind, numbers = KINDS[name], edges(KINDS[name])
    values = finite_values(kind)
    below = values[torch.searchsorted(values, numbers.abs().double(), right=True) - 1].copysign(numbers)
    expected = torch.where(numbers.isfinite(), below, kind.rounded(numbers.double()))
    assert same(narrowed(numbers, kind, "rtz"), expected)


def test_fp8e4b15_rounds_ties_away_from_zero_and_stops_at_1_75():
    numbers = torch.tensor([1.0625, -1.0625, 1.062, 1.1875, 1.875, -torch.inf, torch.nan, 2.0**-18])
    expected = [1.125, -1.125, 1.0, 1.25, 1.75, -1.75, 1.75, 2.0**-17]
    assert narrowed(numbers, KINDS["fp8e4b15"]).tolist() == expected


def test_nothing_is_rounded_twice():
    just_above_a_tie = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert narrowed(just_above_a_tie, BF16).item() == 1 + 2**-7
    integers = torch.tensor([2**62 + 2**54 + 1, -(2**62) - 2**54 - 1, 2**62 + 2**54, -(2**63), 0])
    assert narrowed(integers, BF16).tolist() == [2**62 + 2**55, -(2**62) - 2**55, 2**62, -(2**63), 0]
    assert narrowed(torch.tensor([2**30 + 2**22 + 1], dtype=torch.int32), BF16).item() == 2**30 + 2**23


def fused(*rows):
    source = """
@triton.jit
def kernel(X):
    tl.store(X, tl.fma(tl.load(X), tl.load(X + 1), tl.load(X + 2)))
"""
    operands = [torch.tensor(row).bfloat16() for row in rows]
    for row in operands:
        launcher(source)(row)
    return [row[0].item() for row in operands]


def test_the_smallest_addend_of_an_fma_breaks_a_tie():
    assert fused([1.5, 1.5, 1.5]) == [3.75]
    tie = [17.0, 17.0]  # 289 lies between 288 and 290
    assert fused([*tie, 0.0], [*tie, 1e-30], [*tie, -1e-30]) == [288, 290, 288]


@triton.jit
def scalars(X, OUT, s: tl.bfloat16):
    tl.store(OUT, s * s)
    for i in range(4):
        if tl.load(X + i):
            tl.store(OUT + 1 + i, 1.0)


def run_scalars(device):
    x, out = torch.tensor([-0.0, 0.0, 1e-30, torch.nan]).bfloat16(), torch.zeros(5, device=device)
    cachetune.autotune([triton.Config({})], [])(scalars)[(1,)](x.to(device), out, 1.999)
    return out.tolist()


def test_a_scalar_argument_is_cut_short_and_a_condition_is_a_number():
    passed = torch.tensor(2 - 2**-7).bfloat16()
    assert run_scalars("cpu") == [(passed * passed).item(), 0, 0, 1, 1]


@pytest.mark.parametrize("name", ["bf16", "fp8e5"])
def test_numbers_are_printed(name, capsys):
    source = """
@triton.jit
def kernel(X):
    tl.device_print("x", tl.load(X))
    print("y", tl.load(X))
"""
    launcher(source)(torch.tensor([-1.5]).to(KINDS[name].in_torch))
    assert capsys.readouterr().out.count("[-1.5]") == 2


def test_a_method_that_is_not_known_refuses_narrow_floats_alone(monkeypatch):
    source = """
@triton.jit
def kernel(X):
    tl.store(X, -tl.load(X))
"""

    def minus(semantic, x):
        if not hasattr(x.handle, "data"):  # the front end
            return x
        return tl.tensor(semantic.builder.create_novelty([x.handle])[0], x.type)

    monkeypatch.setattr(interpreter.TritonSemantic, "minus", minus)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_novelty", lambda self, x: x, raising=False)
    launcher(source)(torch.ones(1))
    with pytest.raises(cachetune.CachetuneError, match=r"kernel: .* cannot run novelty on bf16"):
        launcher(source)(torch.ones(1).bfloat16())


def test_triton_is_left_as_it_was():
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, interpreter, interpreter.interpreter_semantic]
    owners += [value for value in vars(interpreter).values() if isinstance(value, type)]

    def members():
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    by_code = {case.code: case for case in CASES}
    by_code["tl.sum(x)"].run(BF16)  # Python fills some caches of its own
    before = members()
    by_code["tl.sum(x)"].run(BF16)
    with pytest.raises(interpreter.InterpreterError, match="map_elementwise on bf16"):
        by_code["tl.map_elementwise(plus, x, y)"].run(BF16)
    assert members() == before
    assert type(interpreter.interpreter_builder) is interpreter.InterpreterBuilder


def on_both(function):
    with cachetune.configure(backend="gpu"):
        on_gpu = function("cuda")
    launcher.cache_clear()
    return on_gpu, function("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_NVIDIA)
def test_conversions_are_a_gpus(name):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("older GPUs convert in software")
    kind, codes = KINDS[name], KINDS[name].every_code()

    def conversions(device):
        found = {"widened": widened(codes.to(device), kind, torch.float32)}
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            found[dtype] = narrowed(edges(kind).to(device, dtype), kind)
        if name != "fp8e4nv":  # Triton compiles no such conversion
            found["rtz"] = narrowed(edges(kind).to(device), kind, "rtz")
        return found

    on_gpu, interpreted = on_both(conversions)
    assert [key for key in on_gpu if not same(on_gpu[key], interpreted[key])] == []


@pytest.mark.gpu
def test_bfloat16_operations_are_a_gpus():
    chosen = ("x + y", "x * y", "x < y", "tl.fma(x, y, z)", "tl.minimum(x, y)", "tl.abs(x)", "tl.sort(x)")
    cases = [case for case in CASES if case.code in chosen]
    on_gpu, interpreted = on_both(lambda device: {case.code: case.run(BF16, device) for case in cases})
    assert [code for code in chosen if not same(on_gpu[code], interpreted[code])] == []
    on_gpu, interpreted = on_both(run_scalars)
    assert on_gpu == interpreted
