"""Writes through loaded addresses are repeated only where they are put back, or declared harmless."""

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from tests.runner.kernels import blocks, grid, increment, increment_through_table, tuned
from tests.watching import stored


@triton.jit
def unrelated(table, other, n, BLOCK: tl.constexpr):
    increment(tl.load(table).to(tl.pointer_type(tl.float32)), n, BLOCK)


@triton.jit
def each_of(table, targets, count, n, BLOCK: tl.constexpr):
    for row in range(count):
        increment(
            tl.load(table + 2 * row).to(tl.pointer_type(tl.float32)), tl.load(table + 2 * row + 1), BLOCK
        )


@triton.jit
def accumulate(sources, table, target, seed, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(sources).to(tl.pointer_type(tl.float32))
    x = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(x + at, tl.load(x + at, at < n) + tl.load(source + at, at < n) * (seed != 0), at < n)


@triton.jit
def by_number(address, other, n, BLOCK: tl.constexpr):
    increment(address.to(tl.int64).to(tl.pointer_type(tl.float32)), n, BLOCK)


@triton.jit
def also_by_constant(table, target, n, ADDRESS: tl.constexpr, BLOCK: tl.constexpr):
    unrelated(table, target, n, BLOCK)
    increment(tl.full([], ADDRESS, tl.int64).to(tl.pointer_type(tl.float32)), n, BLOCK)


@triton.jit
def two_levels(outer, inner, target, n, BLOCK: tl.constexpr):
    unrelated(tl.load(outer).to(tl.pointer_type(tl.int64)), target, n, BLOCK)


@pytest.fixture
def zeros(device):
    return lambda: torch.zeros(100, device=device)


def table_of(*items):
    numbers = [item if isinstance(item, int) else item.data_ptr() for item in items]
    return torch.tensor(numbers, device=items[0].device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"post_hook": lambda values, exception: None},
        {"restore_value": ["other"]},
        {"restore_value": ["table"]},
        {"reset_to_zero": ["other"]},
    ],
)
def test_a_target_that_is_no_argument_is_written_once(zeros, warned, options):
    x, tuner = zeros(), tuned(unrelated, **options)
    for calls in (1, 2):
        tuner[grid](table_of(x), zeros(), 100)
        assert x.eq(calls).all()
    assert not stored() and ["cachetune.declare" in message for message in warned()] == [True]


@pytest.mark.parametrize("options", [{"restore_value": ["target"]}, {"post_hook": lambda *a, **k: None}])
def test_a_target_among_the_arguments_is_put_back(zeros, counted, options):
    x = zeros()
    tuned(increment_through_table, **options)[grid](table_of(x), x, 100)
    assert x.eq(1).all() and counted.searches == 1


@pytest.mark.parametrize("passed", [1, 2])
def test_every_address_of_a_table_counts(zeros, counted, passed):
    targets = zeros(), zeros()
    table = table_of(targets[0], 100, targets[1], 100)
    tuned(each_of, restore_value=["targets"])[grid](table, targets[:passed], 2, 100)
    assert all(x.eq(1).all() for x in targets) and counted.searches == (passed == 2)


def test_addresses_that_are_only_read_need_not_be_arguments(zeros, counted):
    x, source = zeros(), zeros() + 1
    tuned(accumulate, restore_value=["target"])[grid](table_of(source), table_of(x), x, 2**50 + 3, 100)
    assert x.eq(1).all() and counted.searches == 1


@pytest.mark.parametrize("named", [False, True])
def test_an_address_that_is_passed_as_a_number(zeros, counted, named):
    x = zeros()
    tuned(by_number, restore_value=["other"])[grid](x.data_ptr(), x if named else zeros(), 100)
    assert x.eq(1).all() and counted.searches == named


def test_one_known_address_does_not_excuse_another(zeros, counted):
    x, hidden = zeros(), zeros()
    tuned(also_by_constant, restore_value=["target"])[grid](table_of(x), x, 100, hidden.data_ptr())
    assert x.eq(1).all() and hidden.eq(1).all() and counted.searches == 0


@pytest.mark.parametrize("named", [False, True])
def test_a_table_of_tables(zeros, counted, named):
    x = zeros()
    inner = table_of(x)
    tuned(two_levels, restore_value=["target"])[grid](table_of(inner), inner, x if named else zeros(), 100)
    assert x.eq(1).all() and counted.searches == named


def test_a_table_is_read_after_the_hook_has_filled_it(zeros, counted):
    x, other = zeros(), zeros()
    configs = blocks(32, 64, pre_hook=lambda values: values["table"].fill_(x.data_ptr()))
    tuned(unrelated, configs, restore_value=["other"])[grid](table_of(other), other, 100)
    assert x.eq(1).all() and counted.searches == 0


@triton.jit
def from_bytes(table, offset, other, n, BLOCK: tl.constexpr):
    address = tl.load(table.to(tl.pointer_type(tl.int64))) + tl.load(offset)
    increment(address.to(tl.pointer_type(tl.float32)), n, BLOCK)


@pytest.mark.parametrize("named", [False, True])
def test_a_table_that_is_passed_as_bytes(zeros, counted, named):
    x = zeros()
    table, offset = table_of(x).view(torch.uint8), table_of(x) * 0
    tuned(from_bytes, restore_value=["other"])[grid](table, offset, x if named else zeros(), 100)
    assert x.eq(1).all() and counted.searches == named


@triton.jit
def beyond_the_view(table, other, n, BLOCK: tl.constexpr):
    unrelated(table + 1, other, n, BLOCK)


def test_a_table_that_shows_no_address_is_not_taken_for_harmless(zeros, counted):
    x = zeros()
    tuned(beyond_the_view, restore_value=["other"])[grid](table_of(x, 0).flip(0)[:1], zeros(), 100)
    assert x.eq(1).all() and counted.searches == 0


class Pointer:
    dtype = torch.float32

    def __init__(self, tensor):
        self.data_ptr = tensor.data_ptr


@triton.jit
def through_object(x, other, n, BLOCK: tl.constexpr):
    increment(x, n, BLOCK)


@pytest.mark.parametrize("named", [False, True])
def test_an_object_that_stands_for_a_tensor(simulated, counted, named):
    simulated.executes, x = False, torch.zeros(100)
    tuned(through_object, restore_value=["other"])[grid](Pointer(x), x if named else x.clone(), 100)
    assert counted.searches == named and (named or len(simulated.launched) == 1)


def test_it_is_timed_once_declared_repeatable(zeros, counted, monkeypatch):
    monkeypatch.setattr("cachetune.runner.ranks._declared", {})
    x, tuner = zeros(), cachetune.declare(tuned(unrelated), repeatable=True)
    tuner[grid](table_of(x), zeros(), 100)
    assert counted.searches == 1 and x.gt(1).all()
