import pytest
import torch
import triton

import cachetune
from cachetune import autotune, cached_autotune
from cachetune.store import manage, open_store
from tests import kernels
from tests.kernels import blocks, covering

SIGNATURE = {0: "*fp32", 1: "i32"}


@pytest.mark.parametrize(
    ("decorator", "error", "words"),
    [
        (lambda: cached_autotune([]), ValueError, "configs is empty"),
        (lambda: cached_autotune([{"BLOCK": 1}]), TypeError, r"configs\[0\]"),
        (lambda: cached_autotune([triton.Config({"BLOK": 1})]), ValueError, "'BLOK'"),
        (lambda: autotune([triton.Config({"BLOK": 1})], []), ValueError, "'BLOK'"),
        (lambda: cached_autotune(blocks(1), {}), ValueError, "signature"),
        (lambda: cached_autotune(blocks(1), {"signature": {0: "*fp32"}}), ValueError, "'n'"),
        (lambda: cached_autotune(blocks(1), {"signature": {**SIGNATURE, 9: "i32"}}), ValueError, "names 9"),
        (lambda: cached_autotune(blocks(1), {"signature": {0: "*fp33", 1: "i32"}}), ValueError, "fp33"),
        (
            lambda: cached_autotune(blocks(1), {"signature": SIGNATURE, "mutated_arg_names": ["y"]}),
            ValueError,
            "'y'",
        ),
        (lambda: cached_autotune(blocks(1), {"signature": SIGNATURE, "device": "gpu"}), ValueError, "device"),
        (lambda: cached_autotune(blocks(1), filename=3), TypeError, "filename"),
        (lambda: autotune(blocks(1, 2), ["m"]), ValueError, "key names 'm'"),
        (lambda: autotune(blocks(1, 2), "n"), TypeError, "key must be a list"),
        (lambda: autotune(blocks(1, 2), [], restore_value=["y"]), ValueError, "restore_value names 'y'"),
        (lambda: autotune(blocks(1, 2), [], buckets={"n": "pow2"}), ValueError, "not in key"),
        (lambda: autotune(blocks(1, 2), ["n"], buckets={"n": 0}), ValueError, "buckets"),
        (lambda: autotune(blocks(1, 2), [], search="luck"), ValueError, "search"),
        (lambda: autotune(blocks(1, 2), [], verify="yes"), TypeError, "verify"),
    ],
)
def test_a_bad_decorator_argument_is_named(decorator, error, words):
    with pytest.raises(error, match=words):
        decorator()(kernels.bump)


@pytest.mark.parametrize("decorator", [cached_autotune(blocks(1)), autotune(blocks(1), [])])
def test_a_function_that_is_not_jitted_is_refused(decorator):
    with pytest.raises(TypeError, match=r"triton\.jit"):
        decorator(lambda x: x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda k, x: k[(1,)](x), TypeError, "missing the argument.* n"),
        (lambda k, x: k[(1,)](x, 1, 2, 3), TypeError, "takes 3 positional"),
        (lambda k, x: k[(1,)](x, 16, x=x), TypeError, "two values for argument 'x'"),
        (lambda k, x: k[(1,)](x, 16, setp=2), TypeError, "'setp'"),
        (lambda k, x: k[(1,)](x, 16, BLOCK=16), ValueError, "BLOCK"),
        (lambda k, x: k[(1,)](x, [16]), TypeError, "argument 'n'"),
        (lambda k, x: k[(1,)](x.to("meta"), 16), ValueError, "'x'"),
        (lambda k, x: k.run(x, 16), TypeError, "grid"),
        (lambda k, x: k[1](x, 16), TypeError, "grid must be a tuple"),
        (lambda k, x: k[(1.5,)](x, 16), TypeError, "grid must be a tuple"),
        (lambda k, x: k[(1, 1, 1, 1)](x, 16), ValueError, "1 to 3"),
        (lambda k, x: k[(-1,)](x, 16), ValueError, "negative"),
        (lambda k, x: k[(1, 65536)](x, 16), ValueError, "axis 1 has 65536 programs"),
        (lambda k, x: k[lambda meta: (2**31,)](x, 16), cachetune.NoViableConfigError, "axis 0"),
        (lambda k, x: k.run(x, 16, grid=(1,), stream="fast"), TypeError, "stream"),
    ],
)
def test_a_bad_call_is_named_cold_and_warm(device, call, error, words):
    kernel, x = cached_autotune(blocks(16, 32))(kernels.bump), torch.zeros(16, device=device)
    for launches in range(3):
        with pytest.raises(error, match=words):
            call(kernel, x)
        assert x.tolist() == [launches] * 16
        kernel[(1,)](x, 16)


@pytest.mark.parametrize(
    ("capability", "error"), [(99, ValueError), ("hopper", ValueError), (9.0, TypeError)]
)
def test_an_unknown_capability_is_refused(capability, error):
    with pytest.raises(error, match=str(capability)):
        cached_autotune(blocks(16), {"signature": SIGNATURE})(kernels.bump).precompile(capability)


def test_precompile_needs_a_signature():
    with pytest.raises(ValueError, match="meta"):
        cached_autotune(blocks(16))(kernels.bump).precompile(90)


@pytest.mark.parametrize("configs", [blocks(16), blocks(16, 32)])
def test_an_empty_grid_launches_nothing_and_stores_nothing(device, counted, configs):
    kernel, x = cached_autotune(configs)(kernels.bump), torch.zeros(16, device=device)
    kernel[covering(0)](x, 0)
    assert counted.searches == counted.compiles == 0 and not list(manage.list_entries(open_store(), ()))
    for grid in ((1,), (0,), (1, 0), (0,)):
        kernel[grid](x, 16)
    assert x.tolist() == [1] * 16


def test_settings_are_checked_and_scoped(monkeypatch):
    from cachetune.core.settings import current

    with pytest.raises(TypeError, match="'mod'"):
        cachetune.configure(mod="tune")
    with pytest.raises(ValueError, match="jobs"):
        cachetune.configure(jobs=0)
    monkeypatch.setenv("CACHETUNE_MODE", "frozen")
    with cachetune.configure(mode="strict"):
        assert current().mode == "strict"
    assert current().mode == "frozen"
    monkeypatch.setenv("CACHETUNE_MODE", "fast")
    with pytest.raises(ValueError, match="CACHETUNE_MODE"):
        current()
