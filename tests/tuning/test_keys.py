"""Equal calls have equal keys, and different calls different ones."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings, strategies as st

import cachetune
from cachetune.core.keys import Key
from cachetune.decorators.autotune import tuner_of

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


@triton.jit
def kernel(x, other, A: tl.constexpr, B: tl.constexpr = 1, BLOCK: tl.constexpr = 1):
    pass


leaves = st.sampled_from(
    [0, 1, True, False, 1.0, 0.0, None, "1", "None", "", "1, 1", "'", tl.float16, torch.float16]
)
leaves |= st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2).map(tuple), max_leaves=3)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.uint8])
ASPECTS = {"dtype": dtypes, "A": values, "B": values, "enable_fp_fusion": st.booleans()}
calls = st.fixed_dictionaries(ASPECTS)


def typed(value):
    return tuple(map(typed, value)) if isinstance(value, tuple) else (type(value), repr(value))


@pytest.fixture
def key_of(simulated):
    configs = [triton.Config({"BLOCK": size}) for size in (1, 2)]
    tuner = tuner_of(cachetune.autotune(configs, key=["A", "B"])(kernel))

    def key_of(*args, dtype=None, **keywords):
        args = args if dtype is None else (torch.zeros(1, dtype=dtype), 0)
        return tuner.problem(tuner.launcher.binder.bind(args, keywords, (1,)), simulated).key

    return key_of


@seeded
@given(call=calls, data=st.data())
def test_a_key_ignores_spelling_and_arguments_outside_it(key_of, call, data):
    x = torch.zeros(data.draw(st.integers(2, 9)), dtype=call["dtype"])[1:]
    items = [("x", x), ("other", data.draw(st.integers())), ("A", call["A"]), ("B", call["B"])]
    if typed(call["B"]) == typed(1):
        items.pop()
    split = data.draw(st.integers(0, len(items)))
    keywords = data.draw(st.permutations([*items[split:], ("enable_fp_fusion", call["enable_fp_fusion"])]))
    assert key_of(*[value for _, value in items[:split]], **dict(keywords)) == key_of(**call)


@seeded
@given(call=calls, data=st.data())
def test_a_key_changes_exactly_when_a_key_value_a_dtype_or_an_option_does(key_of, call, data):
    aspect = data.draw(st.sampled_from(list(ASPECTS)))
    value = data.draw(ASPECTS[aspect])
    assert (key_of(**call) == key_of(**{**call, aspect: value})) == (typed(value) == typed(call[aspect]))


@seeded
@given(call=calls)
def test_key_values_cannot_trade_places(key_of, call):
    swapped = {**call, "A": call["B"], "B": call["A"]}
    assert (key_of(**call) == key_of(**swapped)) == (typed(call["A"]) == typed(call["B"]))


parts = st.dictionaries(st.text('a":,', max_size=2), st.text('a":,', max_size=2), max_size=3)


@seeded
@given(first=parts, second=parts)
def test_digests_follow_the_parts_whatever_their_order(first, second):
    assert Key(first).digest == Key(dict(reversed(first.items()))).digest
    assert (Key(first).digest == Key(second).digest) == (first == second)
