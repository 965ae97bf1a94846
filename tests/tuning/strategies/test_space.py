import itertools

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings, strategies as st

import cachetune
from cachetune import Space


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)


def test_options_and_constexprs_go_where_triton_wants_them():
    def hook(arguments):
        pass

    [config] = Space(BLOCK=64, MODE="fast", num_warps=[2], maxnreg=[96], launch_pdl=True, pre_hook=hook)
    assert config.kwargs == {"BLOCK": 64, "MODE": "fast", "launch_pdl": True}
    assert (config.num_warps, config.maxnreg, config.pre_hook) == (2, 96, hook)
    assert config.num_stages == triton.Config({}).num_stages


def test_repeats_go_and_sets_have_one_order():
    assert [config.kwargs["A"] for config in Space(A=[2, 1, 2, 1.0, (1, 2)])] == [2, 1, 1.0, (1, 2)]
    assert [config.kwargs["A"] for config in Space(A=set("cabd"))] == list("abcd")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, unique=True), min_size=3, max_size=3), st.integers(0, 9)
)
def test_a_space_is_the_filtered_product(axes, limit):
    expected = [(a, b, c) for a, b, c in itertools.product(*axes) if b >= limit and a != c and a + b + c < 20]
    where = [lambda C, A: A != C, lambda B, low=limit: low <= B, lambda **all: sum(all.values()) < 20]
    values = dict(zip("ABC", axes, strict=True))
    if expected:
        assert [tuple(config.kwargs.values()) for config in Space(where=where, **values)] == expected
    else:
        with pytest.raises(ValueError, match="reject all"):
            Space(where=where, **values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "empty: name at least one parameter"),
        ({"A": [1], "B": []}, "empty: B has no values"),
        ({"A": [1, 2], "where": lambda A: A > 2}, "empty: its constraints reject all 2"),
        ({"A": [1], "where": lambda config: True}, "takes 'config', which is no parameter"),
        ({"A": itertools.count()}, "too large to list: A has over 20,000 values"),
        (
            dict.fromkeys("ABCDEFGHIJKL", range(10)),
            "too large to list: it has 1,000,000,000,000 combinations",
        ),
        ({**dict.fromkeys("ABCDEFGHIJKL", range(10)), "where": lambda L: False}, "over 400,000 to check"),
    ],
)
def test_empty_and_huge_spaces_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Space(**arguments)


def test_a_constraint_must_be_a_function():
    with pytest.raises(TypeError, match="where must be a function"):
        Space(A=[1], where="A > 0")


def test_constraints_make_a_huge_product_listable():
    where = [lambda A, B: A == B, lambda B, C: B == C, lambda C, D: C == D, lambda D, E: D == E]
    assert len(Space(where=where, **dict.fromkeys("ABCDE", range(100)))) == 100


@pytest.mark.parametrize("face", ["autotune", "cached_autotune", "installed"])
def test_a_space_serves_as_a_list(simulated, face):
    simulated.cost = lambda config: abs(config["BLOCK"] - 32) + config["num_warps"]
    space = Space(BLOCK=[16, 32, 64], num_warps=[1, 2])
    assert cachetune.hash_configs(space) == cachetune.hash_configs(cachetune.unique_configs(space))
    decorators = {
        "autotune": cachetune.autotune(space, key=["n"]),
        "cached_autotune": cachetune.cached_autotune(space),
        "installed": triton.autotune(space, key=["n"]),
    }
    kernel, x, out = decorators[face](double), torch.rand(100), torch.zeros(100)
    cachetune.install()
    try:
        kernel[lambda values: (triton.cdiv(100, values["BLOCK"]),)](x, out, 100)
    finally:
        cachetune.uninstall()
    assert kernel.best_config is space[2]
    assert torch.equal(out, 2 * x)
