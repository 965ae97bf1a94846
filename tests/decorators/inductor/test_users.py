"""Users' own kernels in a graph that the backend compiles."""

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.core import CacheMissError
from tests import kernels
from tests.kernels import blocks, covering


@triton.jit
def scale(x, bias, out, n, factor, stride, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (index < n) | EVEN
    values = tl.load(x + index * stride, inside) * factor
    if HAS_BIAS:
        values += tl.load(bias + index, inside)
    tl.store(out + index, values + BLOCK, inside)


def which_block(kernel):
    """A function that gives the block of the config that ran."""

    def function(x):
        out = torch.empty(1, dtype=torch.int32, device=x.device)
        kernel[covering(x.numel())](out, x.numel())
        return out + 0

    return function


def compiled(function, **keywords):
    return torch.compile(function, backend="cachetune", fullgraph=True, **keywords)


def searches_of(name):
    from cachetune.store import manage, open_store

    records = [each.record for each in manage.list_entries(open_store())]
    return [each for each in records if hasattr(each, "trials") and each.key.kernel == name]


@pytest.mark.parametrize("decorator", [cachetune.autotune, triton.autotune])
def test_the_eager_winner_serves(left_to_inductor, device, decorator, installed):
    kernel = decorator(blocks(64, 16, 32), ["n"])(kernels.mark)
    x = torch.empty(100, device=device)
    eager = which_block(kernel)(x)
    [searched] = searches_of("mark")
    again = decorator(blocks(64, 16, 32), ["n"])(kernels.mark)
    assert torch.equal(compiled(which_block(again))(x), eager)
    assert searches_of("mark") == [searched]
    assert not left_to_inductor


def test_each_bucket_of_a_dynamic_size_has_its_winner(left_to_inductor, device):
    kernel = cachetune.autotune(blocks(16, 64), ["n"], buckets={"n": "pow2"})(kernels.add)

    def summed(x, y):
        out = torch.empty_like(x)
        kernel[covering(x.numel())](x, y, out, x.numel())
        return out

    function = compiled(summed, dynamic=True)
    for size in (100, 120, 300):
        x, y = torch.randn(size, device=device), torch.randn(size, device=device)
        torch.testing.assert_close(function(x, y), x + y)
    assert sorted(each.key.values["n"] for each in searches_of("add")) == ["128", "512"]


def test_a_table_and_the_mode_apply(left_to_inductor, device, tmp_path, command):
    def kernel():
        return cachetune.autotune(blocks(64, 16, 32), ["n"])(kernels.mark)

    x = torch.empty(100, device=device)
    eager = int(which_block(kernel())(x))
    other = 64 if eager != 64 else 32
    assert command("table", "export", tmp_path / "table.json").code == 0
    text = (tmp_path / "table.json").read_text()
    (tmp_path / "table.json").write_text(text.replace(f'"BLOCK": {eager}', f'"BLOCK": {other}'))
    with cachetune.configure(tables=[tmp_path / "table.json"]):
        assert int(compiled(which_block(kernel()))(x)) == other
    with cachetune.configure(mode="strict"), pytest.raises(CacheMissError, match="mark"):
        compiled(which_block(kernel()))(torch.empty(77, device=device))


@pytest.mark.parametrize("prunes", [False, True], ids=["heuristics and None", "pruning"])
def test_what_dynamo_has_folded_into_the_configs_and_constants(left_to_inductor, device, prunes):
    def prune(configs, named, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    even = triton.heuristics({"EVEN": lambda values: values["n"] % values["BLOCK"] == 0})
    pruning, more = ({"early_config_prune": prune}, {"EVEN": False}) if prunes else (None, {})
    kernel = cachetune.autotune(blocks(32, 16, 256), ["n"], pruning)(scale if prunes else even(scale))

    def function(x, bias):
        out = torch.empty_like(x)
        kernel[covering(x.numel())](x, bias, out, x.numel(), 0.5, 1, HAS_BIAS=bias is not None, **more)
        return out

    x = torch.randn(48, device=device)
    bias = torch.randn(48, device=device) if prunes else None
    eager = function(x, bias)
    [searched] = searches_of("scale")
    assert torch.equal(compiled(function)(x, bias), eager)
    assert searches_of("scale") == [searched]
    assert not left_to_inductor


def test_a_search_in_a_graph_adds_once(left_to_inductor, device):
    kernel = cachetune.autotune(blocks(16, 32), ["n"])(kernels.bump)

    def function(x):
        kernel[covering(x.numel())](x, x.numel(), 2)

    x = torch.zeros(50, device=device)
    compiled(function)(x)
    assert len(searches_of("bump")) == 1
    assert torch.equal(x, torch.full_like(x, 2))


def test_a_kernel_with_the_same_text_and_another_callee_is_not_taken_for_it(left_to_inductor, device):
    text = """
import triton, triton.language as tl
@triton.jit
def value():
    return {}
@triton.autotune([triton.Config({{"BLOCK": size}}) for size in (16, 32)], [])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out, value())
"""
    x = torch.empty(4, device=device)
    for number in (7, 8):
        assert int(compiled(which_block(cachetune.load_source(text.format(number)).fill))(x)) == number
    assert not left_to_inductor


def test_nor_is_one_with_the_same_words_in_another_indentation(left_to_inductor, device):
    text = """
import triton, triton.language as tl
@triton.autotune([triton.Config({{"BLOCK": size}}) for size in (16, 32)], ["n"])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    value = 0
    for _ in range(3):
        value += 1
{}value *= 2
    tl.store(out, value)
"""
    x = torch.empty(4, device=device)
    functions = [which_block(cachetune.load_source(text.format(" " * depth)).fill) for depth in (8, 4)]
    both = compiled(lambda x: [function(x) for function in functions])
    assert list(map(int, both(x))) == [14, 6]


@triton.jit
def flag(out, x, n, BLOCK: tl.constexpr, FLAG: tl.constexpr):
    tl.store(out, FLAG)


def test_a_heuristics_value_is_the_traced_one_and_never_another_tuners(left_to_inductor, device):
    def tuned(heuristic):
        return cachetune.autotune(blocks(16, 32), ["n"])(triton.heuristics({"FLAG": heuristic})(flag))

    first, second = tuned(lambda values: 1), tuned(lambda values: 2 if values["x"].requires_grad else 9)
    bare = cachetune.autotune(blocks(16, 32), ["n"])(flag)

    def function(x):
        outs = [torch.empty(1, dtype=torch.int32, device=device) for _ in range(3)]
        first[(1,)](outs[0], x, 4)
        second[(1,)](outs[1], x * 2, 4)
        bare[(1,)](outs[2], x, 4, FLAG=3)
        return torch.cat(outs)

    assert compiled(function)(torch.zeros(4, device=device, requires_grad=True)).tolist() == [1, 2, 3]
    assert not left_to_inductor


def test_of_two_tuners_on_one_function_the_one_that_was_called_chooses(left_to_inductor, device):
    x = torch.empty(100, device=device)
    for key in ([], ["n"]):
        kernel = cachetune.autotune(blocks(16, 32), key)(kernels.mark)
        assert int(compiled(which_block(kernel))(x)) == kernel.best_config.kwargs["BLOCK"]
    assert len(searches_of("mark")) == 2


def test_a_triton_op_is_tuned_too(left_to_inductor, device):
    kernel = cachetune.autotune(blocks(16, 64), ["n"])(kernels.add)

    @torch.library.triton_op("cachetune_tests::under_backend", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[covering(x.numel())](x, x, out, x.numel())
        return out

    x = torch.randn(70, device=device)
    torch.testing.assert_close(compiled(lambda x: operator(x))(x), x + x)
    assert len(searches_of("add")) == 1


def test_a_grid_that_reads_a_compile_option_stays_with_inductor(left_to_inductor, device):
    configs = [triton.Config({"BLOCK": 16, "waves_per_eu": waves}) for waves in (1, 2)]
    kernel = cachetune.autotune(configs, ["n"])(kernels.bump)

    def function(x):
        kernel[lambda values: (values["waves_per_eu"],)](x, x.numel(), 1)

    if device == "cuda":
        pytest.skip("on NVIDIA's GPUs Inductor takes no options from a config's kwargs")
    compiled(function)(torch.zeros(16, device=device))
    assert "bump" in left_to_inductor


def test_a_kernel_with_nothing_to_choose_stays_with_inductor(left_to_inductor, device):
    def function(x):
        kernels.bump[(4,)](x, x.numel(), 1, BLOCK=16)

    compiled(function)(torch.zeros(50, device=device))
    assert "bump" in left_to_inductor
