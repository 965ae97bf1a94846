"""Triton's hooks, listeners, futures, exceptions and printed lines, as code written for Triton sees them."""

import copy
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

import cachetune
from cachetune._triton import watching
from cachetune.core import events
from tests.kernels import blocks


def body(out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 24, "not 24")
    tl.store(out + tl.arange(0, BLOCK), BLOCK, tl.arange(0, BLOCK) < n)


@triton.jit
def product(out, n, BLOCK: tl.constexpr):
    square = out + tl.arange(0, 64)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(square)
    tl.store(out + tl.arange(0, 64), tl.sum(tl.dot(tile, tl.trans(tile)), 1))


@pytest.fixture
def out(request, device):
    """On the GPU, or on the stand-in driver."""
    if device == "cpu":
        request.getfixturevalue("driver")
    return torch.zeros(64 * 1024, device=device)


@pytest.fixture(params=["autotune", "install"])
def tune(request):
    if request.param == "install":
        cachetune.install()
    decorator = triton.autotune if request.param == "install" else cachetune.autotune
    yield lambda configs, kernel=None, **options: decorator(configs, ["n"], **options)(
        kernel or triton.jit(body)
    )
    cachetune.uninstall()


@pytest.fixture
def heard(monkeypatch):
    """What the two hooks and the listener were given, in order."""
    calls = []

    def listener(*, src, metadata, metadata_group, times, cache_hit):
        files = {name.rpartition(".")[2]: Path(path).stat().st_size for name, path in metadata_group.items()}
        calls.append(
            (
                "listener",
                src.constants[2,],
                {"metadata": metadata, "files": files, "times": times, "hit": cache_hit},
            )
        )

    def hook(name):
        return lambda **given: calls.append((name, given["compile"]["constants"][2,], given))

    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", hook("before"))
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", hook("after"))
    monkeypatch.setattr(knobs.compilation, "listener", listener)
    return calls


def steps(heard):
    found = {}
    for name, block, _ in heard:
        found.setdefault(block, []).append(name)
    return found


WHOLE = ["before", "listener", "after"]


def test_each_variant_is_heard_of_once(tune, out, heard):
    kernel = tune(blocks(16, 24, 32))
    kernel[(1,)](out, 5)
    assert steps(heard) == {16: WHOLE, 24: ["before"], 32: WHOLE}
    for name, _, given in heard:
        if name == "listener":
            assert not given["hit"] and given["metadata"]["name"] == "body"
            assert given["files"]["cubin"] and given["files"]["ttir"] and given["files"]["json"]
            assert [stage for stage, _ in given["times"].lowering_stages][-2:] == ["ptx", "cubin"]
            assert given["times"].ir_initialization and given["times"].store_results
        else:
            assert given["fn"].name == "body" and given["fn"].jit_function is kernel.fn
            assert not given["is_manual_warmup"] and given["compile"]["num_warps"] == 4
    heard.clear()
    kernel[(1,)](out, 5)
    kernel[(1,)](out, 7)
    assert steps(heard) == {24: ["before"]}, "a new key's search reuses the binaries"


def test_a_stored_binary_is_heard_of_as_a_cache_hit(tune, out, heard):
    tune(blocks(16, 32))[(1,)](out, 5)
    heard.clear()
    kernel = tune(blocks(16, 32))
    kernel[(1,)](out, 5)
    assert steps(heard) == {kernel.best_config.kwargs["BLOCK"]: WHOLE}
    assert heard[1][2]["hit"] and heard[1][2]["times"].total_lowering == 0


def test_a_monitor_that_starts_after_warm_up_hears_only_of_new_variants(out, request):
    kernel = cachetune.autotune(blocks(16, 32), ["n"])(triton.jit(body))
    kernel[(1,)](out, 5)
    heard = request.getfixturevalue("heard")
    kernel[(1,)](out, 7)
    assert not heard
    kernel[(1,)](out, 16)
    assert steps(heard) == {16: WHOLE, 32: WHOLE}


def test_compiles_in_the_background_are_heard_of(out, heard):
    cachetune.configure(mode="background")
    kernel = cachetune.autotune(blocks(16, 32, 64), ["n"])(triton.jit(body))
    kernel[(1,)](out, 5)
    cachetune.wait_for_compiles()
    assert steps(heard) == {16: WHOLE, 32: WHOLE, 64: WHOLE}
    kernel[(1,)](out, 5)
    assert len(heard) == 9 and not any(given["hit"] for name, _, given in heard if name == "listener")


@pytest.mark.gpu
def test_the_hooks_get_what_triton_gives_them(heard, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    out, told = torch.zeros(64, device="cuda"), []
    for decorator in (triton.autotune, cachetune.autotune):
        decorator(blocks(16), ["n"])(triton.jit(body))[(1,)](out, 5)
        assert steps(heard) == {16: WHOLE}
        given = heard[0][2]
        told.append({**given, "fn": given["fn"].name})
        assert {"name", "hash", "target", "num_warps", "shared"} <= heard[1][2]["metadata"].keys()
        heard.clear()
    assert told[0] == told[1]


def test_a_hook_that_refuses_sees_every_config_and_nothing_is_launched(tune, out, monkeypatch, counted):
    seen, kernel = [], tune(blocks(16, 32))
    with monkeypatch.context() as patch:
        patch.setattr(knobs.runtime, "jit_cache_hook", lambda **given: seen.append(given) or True)
        assert kernel[(1,)](out, 5) is None
        assert kernel.warmup(out, 5, grid=(1,)) == [None, None]
    assert [given["is_manual_warmup"] for given in seen] == [False, False, True, True]
    assert json.loads(seen[0]["compile"]["specialization_data"])["signature"]["out"] == "*fp32"
    assert counted.compiles == counted.searches == counted.fallback_launches == 0
    assert kernel[(1,)](out, 5) is not None and counted.searches == 1


@pytest.mark.parametrize("name", ["jit_cache_hook", "jit_post_compile_hook"])
def test_a_hooks_error_reaches_the_caller_and_blames_no_config(tune, out, monkeypatch, counted, name):
    def forbid(**given):
        raise PermissionError("no compiles while serving")

    kernel = tune(blocks(16, 32))
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(knobs.runtime, name, forbid)
        kernel[(1,)](out, 5)
    kernel[(1,)](out, 5)
    assert counted.configs_timed == 2


def test_the_compile_log_counts_a_compile_once_beside_a_listener(out, heard):
    finished = []
    unsubscribe = events.subscribe(finished.append)
    with watching.compiles:
        cachetune.autotune(blocks(16), ["n"])(triton.jit(body))[(1,)](out, 5)
    unsubscribe()
    assert steps(heard) == {16: WHOLE}
    assert sum(isinstance(event, events.CompileFinished) for event in finished) == 1


def test_the_autotune_listener_hears_of_searches_and_of_stored_winners(tune, out, monkeypatch):
    calls = []
    monkeypatch.setitem(vars(knobs.autotuning), "listener", lambda **given: calls.append(given))
    for _ in range(2):
        kernel = tune(blocks(16, 32))
        kernel[(1,)](out, 5)
        kernel[(1,)](out, 5)
        assert (calls[-1]["fn"], calls[-1]["best_config"]) == (kernel.fn, kernel.best_config)
        assert (
            calls[-1]["key"] == (5, "torch.float32") and list(calls[-1]["configs_timings"]) == kernel.configs
        )
    assert [(call["cache_hit"], call["duration"] is None) for call in calls] == [(False, False), (True, True)]


def test_warmup_gives_futures_inside_an_async_compile_mode(tune, out, heard):
    kernel = tune(blocks(16, 24, 32))
    with ThreadPoolExecutor(2) as executor, triton.AsyncCompileMode(executor):
        futures = kernel.warmup(out, 5, grid=(1,))
        first = kernel.run(out, 5, grid=(1,), warmup=True)
        assert futures[0].result().src.constants[2,] == first.result().src.constants[2,] == 16
    assert [type(future) for future in futures] == [triton.FutureKernel] * 2
    assert futures[1].result().asm["cubin"] and steps(heard)[32] == steps(heard)[16] == WHOLE


def test_futures_in_the_interpreter_give_none(simulated):
    with ThreadPoolExecutor(1) as executor, triton.AsyncCompileMode(executor):
        futures = cachetune.autotune(blocks(16, 32), ["n"])(triton.jit(body)).warmup(
            torch.float32, 5, grid=(1,)
        )
    assert [future.result() for future in futures] == [None, None]


def errors_seen(tune, configs, kernel, out, n=5):
    seen = []
    tune(configs, kernel, post_hook=lambda values, exception: seen.append(exception))[(1,)](out, n)
    return [error for error in seen if error is not None]


def test_a_post_hook_gets_tritons_error_for_too_much_shared_memory(tune, out):
    for n in (5, 7):  # the second time the failure comes from the store
        [error] = errors_seen(tune, blocks(16, 1024), product, out, n)
        assert isinstance(error, OutOfResources) and isinstance(error, cachetune.NoViableConfigError)
        assert error.name == "shared memory" and error.required > error.limit == 227 * 1024
        assert str(error) == str(OutOfResources(error.required, error.limit, "shared memory"))


def test_a_post_hook_gets_tritons_error_for_a_static_assert(tune, out):
    [error] = errors_seen(tune, blocks(16, 24), None, out)
    assert (
        isinstance(error, CompileTimeAssertionFailure)
        and type(error).__name__ == "CompileTimeAssertionFailure"
    )
    assert str(error).startswith("at 2:4:\ndef body") and str(error).endswith("^\nnot 24")


@pytest.mark.parametrize(
    ("configs", "kind"),
    [
        (blocks(24), CompileTimeAssertionFailure),
        (blocks(24, 48), CompilationError),
        (blocks(16, num_warps=64), OutOfResources),
    ],
)
def test_a_kernel_that_cannot_run_raises_tritons_type(tune, out, configs, kind):
    with pytest.raises(kind) as raised:
        tune(configs)[(1,)](out, 5)
    sent = pickle.loads(pickle.dumps(raised.value))
    assert (type(sent), str(sent), vars(sent)) == (type(raised.value), str(raised.value), vars(raised.value))
    if kind is OutOfResources:
        assert (sent.name, sent.required, sent.limit) == ("threads", 2048, 1024)


def test_the_printed_lines_are_tritons(tune, out, monkeypatch, capsys):
    class Stock:
        """Under Triton's own tuner, in place of the jitted function."""

        fn, arg_names = staticmethod(body), ["out", "n", "BLOCK"]

        def run(self, *args, num_warps, **kwargs):
            if num_warps == 64:
                raise OutOfResources(2048, 1024, "threads")

    def printed():
        return re.sub(r"after \d+\.\d\ds", "after a while", capsys.readouterr().out)

    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    configs = [*blocks(16), *blocks(16, num_warps=64)]
    tune(configs)[(1,)](out, 5)
    ours = printed()
    cachetune.uninstall()
    timer = lambda call, quantiles: [call() or 1.0] * 3  # noqa: E731
    Autotuner(Stock(), Stock.arg_names, configs, ["n"], None, None, do_bench=timer)[(1,)](out, 5)
    assert ours == printed() and "with key as (5, 'torch.float32')" in ours


def test_a_replaced_bench_is_not_passed_over_in_silence(tune, out, monkeypatch, warned):
    with watching.searches:
        tune(blocks(16, 32))[(1,)](out, 5)
    assert not warned()
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [1.0] * 3)
    for n in (7, 9):
        tune(blocks(16, 32))[(1,)](out, n)
    assert ["Autotuner._bench" in message for message in warned()] == [True]


def test_a_hook_that_refuses_stops_precompile(monkeypatch, counted):
    seen, meta = [], {"signature": {"out": "*fp32", "n": "i32"}}
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **given: seen.append(given) or True)
    cachetune.cached_autotune(blocks(16, 32), meta)(triton.jit(body)).precompile(90)
    assert len(seen) == 2 and counted.compiles == 0


def test_a_deep_copy_shares_the_jitted_functions_in_its_configs():
    kernel = cachetune.autotune([triton.Config({"BLOCK": product})], [])(triton.jit(body))
    duplicate = copy.deepcopy(kernel)
    assert duplicate.configs[0] is not kernel.configs[0] and duplicate.configs[0].kwargs["BLOCK"] is product
