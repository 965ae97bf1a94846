"""A variant with fewer assumptions is the one that Triton's binder gives a call which offers less."""

import collections
import random

import pytest
import torch
import triton
import triton.language as tl

from cachetune._triton import assumptions
from tests._triton.test_compiles import variant

Pair = collections.namedtuple("Pair", "first second")
ALIGNED = torch.zeros(64)


@triton.jit(do_not_specialize=["loose"])
def many(x, n, nested, named, wide: tl.int64, loose, nothing, ONE: tl.constexpr):
    pass


def call(x, n, inner, first, wide, target=90):
    return variant(
        many, x, n, (2.0, (inner, x)), Pair(first, tl.constexpr(1)), wide, 16, None, 1, target=target
    )


@pytest.mark.parametrize("target", [90, "gfx942"])
def test_relaxed_is_the_variant_of_a_call_with_odd_integers(target):
    chance = random.Random(0)
    for _ in range(40):
        values = {name: chance.choice([0, 1, 7, 32, 2**40]) for name in ("n", "nested", "named", "wide")}
        names = chance.sample([*values, "loose", "nothing", "ONE"], 4)
        odd = [value + 3 if name in names and value != 7 else value for name, value in values.items()]
        leaves = [{"nested": "nested[1][0]", "named": "named[0]"}.get(name, name) for name in names]
        made = assumptions.relaxed(call(ALIGNED, *values.values(), target), leaves)
        assert made.key_parts == call(ALIGNED, *odd, target).key_parts


def test_a_pointers_alignment_goes_and_its_range_stays():
    exact = call(ALIGNED, 1, 16, 3, 3, "gfx942")
    offered = assumptions.assumed_by(exact)
    assert [(each.name, each.fact.value) for each in offered if not each.of_pointer] == [
        ("n", "1"),
        ("nested[1][0]", "D"),
    ]
    made = assumptions.relaxed(exact, ["x", "nested[1][1]"])
    expected = call(ALIGNED[1:], 1, 16, 3, 3, "gfx942")
    assert made.key_parts == expected.key_parts != exact.key_parts
    assert made.request.specialization == expected.request.specialization


def test_one_item_of_a_tuple_can_be_named():
    exact = variant(many, ALIGNED, 7, (16, (1, 32)), 7, 7, 7, None, 1)
    kept = assumptions.assumed_by(assumptions.relaxed(exact, ["nested[1][1]"]))
    assert [each.name for each in kept] == ["x", "nested[0]", "nested[1][0]"]
