"""Edits of a tuner that has already launched, and what a tuner remembers."""

import collections
import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

import cachetune
from cachetune import autotune, cached_autotune
from cachetune.core import ConfigFailure, FailureKind
from cachetune.decorators import published
from cachetune.decorators.autotune import tuner_of
from cachetune.runtime.binder import Binder
from tests import kernels
from tests.decorators.test_autotune import limited, marked, timed_blocks
from tests.kernels import blocks
from tests.watching import stored

DECORATORS = {
    "autotune": lambda configs: autotune(configs, ["n"]),
    "install": lambda configs: triton.autotune(configs, ["n"]),
    "cached_autotune": cached_autotune,
}


@pytest.fixture(params=DECORATORS)
def tune(request):
    cachetune.install()
    yield DECORATORS[request.param]
    cachetune.uninstall()


@pytest.mark.gpu
def test_edits_of_the_winner_reach_the_gpu(tune, counted):
    kernel, seen = tune(blocks(1, 2))(kernels.mark), []
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    for _ in range(4):  # a process's first call connects the driver, and leaves no route
        kernel[(1,)](out, 5)
    winner = kernel.best_config
    winner.kwargs["BLOCK"] = 7
    kernel[(1,)](out, 5)
    assert out.item() == 7
    winner.num_warps = 2
    assert kernel[(1,)](out, 5).metadata.num_warps == 2
    winner.pre_hook = seen.append
    kernel[(1,)](out, 5)
    assert (len(seen), counted.searches) == (1, 1) and counted.direct_launches >= 2


def test_edits_of_the_winner_reach_the_driver(driver, tune, counted):
    kernel, out, seen = tune(blocks(1, 2))(kernels.mark), torch.zeros(1), []

    def launched():
        return [(kernel[(1,)](out, 5).src.constants[2,], driver.last.block[0]) for _ in range(2)]

    assert launched() == [(1, 128)] * 2
    kernel.configs[0].kwargs["BLOCK"] = 7
    assert launched() == [(7, 128)] * 2
    kernel.configs[0].num_warps = 2
    assert launched() == [(7, 64)] * 2
    kernel.configs[0].pre_hook = seen.append
    assert launched() == [(7, 64)] * 2
    assert (len(seen), counted.searches) == (2, 1) and counted.direct_launches >= 3


@triton.jit
def first_of(out, n, PICK: tl.constexpr):
    tl.store(out, PICK())


STEP = tl.constexpr(1)


@triton.jit
def step():
    return STEP


def test_a_function_inside_a_config_is_watched(driver, tune, monkeypatch):
    kernel = tune([triton.Config({"PICK": step}, num_warps=warps) for warps in (1, 2)])(first_of)
    out = torch.zeros(1, dtype=torch.int32)
    before = [kernel[(1,)](out, 5) for _ in range(2)][-1]
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(77))
    assert "77" in kernel[(1,)](out, 5).asm["ptx"] and kernel[(1,)](out, 5).hash != before.hash


def test_a_patch_of_all_kwargs_is_noticed(driver, monkeypatch):
    kernel, out, plain = autotune(blocks(1), [])(kernels.mark), torch.zeros(1), triton.Config.all_kwargs
    for _ in range(2):
        kernel[(1,)](out, 5)
    monkeypatch.setattr(triton.Config, "all_kwargs", lambda config: {**plain(config), "BLOCK": 2})
    assert kernel[(1,)](out, 5).src.constants[2,] == 2


def test_an_edited_loser_is_timed_and_stored_under_its_new_name(simulated):
    simulated.cost, kernel = (
        lambda settings: 1 / settings["BLOCK"],
        autotune(blocks(1, 2), ["n"])(kernels.mark),
    )
    assert marked(kernel) == 2
    kernel.configs[0].kwargs["BLOCK"] = 8
    assert [marked(kernel), marked(kernel, 7)] == [2, 8]
    kernel.cache.clear()
    assert marked(kernel) == 8
    tuning = tuner_of(kernel).problem(
        Binder(tuner_of(kernel).kernel).bind((torch.zeros(1).int(), 100), {}, (1,))
    )
    times = {trial.config.split(",")[0]: trial.ms for trial in tuning.store.get_tuning(tuning.key).trials}
    assert times["BLOCK=8"] == pytest.approx(1 / 8) and times.get("BLOCK=1", 1) == pytest.approx(1)
    assert len(stored()) == 2


def test_under_verify_an_edited_winner_is_checked_again(simulated):
    kernel = autotune(blocks(2, 1), [], verify=lambda values: {"out": 2})(kernels.mark)
    assert marked(kernel) == 2 and timed_blocks(simulated)
    kernel.configs[0].kwargs["BLOCK"] = 3
    kernel.configs[1].kwargs["BLOCK"], kernel.configs[1].num_warps = 2, 2
    assert marked(kernel) == 2 and kernel.best_config is kernel.configs[1]


def test_a_cleared_cache_prunes_again_for_each_value_of_a_bucket(driver):
    allowed, out = [0], torch.zeros(1)
    pruning = {
        "early_config_prune": lambda configs, named, **_: [configs[allowed[named["n"] % len(allowed)]]]
    }
    kernel = autotune(blocks(1, 2), ["n"], prune_configs_by=pruning, buckets={"n": 64})(kernels.mark)

    def launched():
        return [kernel[(1,)](out, n).src.constants[2,] for n in (2, 3, 2, 3)]

    assert launched() == launched() == [1, 1, 1, 1]
    allowed.append(1)
    kernel.cache.clear()
    assert launched() == [1, 2, 1, 2]


def test_a_cache_that_is_no_dict_is_read_on_each_call(driver):
    kernel, out = autotune(blocks(1, 2), ["n"])(kernels.mark), torch.zeros(1)
    kernel.cache = collections.UserDict()
    assert [kernel[(1,)](out, 5).src.constants[2,] for _ in range(2)] == [1, 1]
    kernel.cache[5, "torch.float32"] = kernel.configs[1]
    assert kernel[(1,)](out, 5).src.constants[2,] == 2


@pytest.mark.parametrize("hook", [None, lambda values: None])
def test_a_best_config_property_follows_warm_launches(driver, monkeypatch, tune, hook):
    kernel, out, seen = tune(blocks(1, pre_hook=hook))(kernels.mark), torch.zeros(1), []
    kernel[(1,)](out, 5)
    kept = property(lambda tuner: seen[-1], lambda tuner, config: seen.append(config))
    monkeypatch.setattr(
        Autotuner if isinstance(kernel, Autotuner) else type(kernel), "best_config", kept, False
    )
    for _ in range(3):
        kernel[(1,)](out, 5)
    assert seen == kernel.configs * 3


def test_a_librarys_wrapper_of_run_stays_around_the_tuner(simulated, monkeypatch, counted, warned):
    original, calls = Autotuner.run, []
    code = original.__code__
    monkeypatch.setattr(
        Autotuner, "run", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    )
    kernel = triton.autotune(blocks(1, 2), ["n"])(kernels.mark)
    for _ in range(2):
        cachetune.install()
        try:
            assert marked(kernel) == 1
        finally:
            cachetune.uninstall()
    assert (len(calls), counted.searches, warned(), original.__code__) == (2, 1, [], code)


def test_a_run_that_was_replaced_outright_is_obeyed_with_one_warning(script):
    done = script("""
        import cachetune, triton
        from tests import kernels
        triton.runtime.Autotuner.run = lambda tuner, *args, **kwargs: "theirs"
        for _ in range(2):
            cachetune.install()
            assert triton.autotune(kernels.blocks(1, 2), [])(kernels.mark)[(1,)](None, 1) == "theirs"
            cachetune.uninstall()
    """)
    assert done.stderr.count("__main__ has replaced Triton's Autotuner.run") == 1


@pytest.mark.parametrize("deep", [True, False])
def test_a_copy_of_a_used_kernel_gets_a_tuner_of_its_own(driver, tune, counted, deep):
    module, out = torch.nn.Module(), torch.zeros(1)
    module.kernel = tune(blocks(1, 2))(kernels.mark)
    module.launch, module.launchers = module.kernel[(1,)], getattr(module.kernel, "launchers", [])
    for _ in range(2):
        module.launch(out, 5)
    # Triton's own tuner can be copied only by someone who shares its jitted function.
    shared = {id(kernels.mark): kernels.mark} if type(module.kernel) is Autotuner else {}
    duplicate = copy.deepcopy(module, shared).kernel if deep else copy.copy(module.kernel)
    assert duplicate[(1,)](out, 5).src.constants[2,] == 1 and counted.searches == 1
    assert duplicate.best_config is duplicate.configs[0] and duplicate.fn is kernels.mark
    assert (duplicate.configs[0] is not module.kernel.configs[0]) == deep
    duplicate.configs = blocks(3, 4)
    for _ in range(2):
        assert [each[(1,)](out, 5).src.constants[2,] for each in (duplicate, module.kernel)] == [3, 1]
    assert module.kernel.best_config is module.kernel.configs[0]


def test_a_copy_of_one_configs_launcher_launches(simulated):
    kernel, out = cached_autotune(blocks(1, 2))(kernels.mark), torch.zeros(1)
    marked(kernel)
    copy.deepcopy(kernel.launchers[0])(out, 5, grid=(1,))
    assert out.item() == 1


def test_a_fault_of_the_machine_is_not_remembered(driver, monkeypatch):
    driver.cost = lambda settings: settings["BLOCK"]
    kernel, out, load = autotune(blocks(1, 2), [])(limited), torch.zeros(1), driver.load
    kernel[(1,)](out, 8)

    def crashing(build, **options):
        if build.variant.named_constants["BLOCK"] == 1:
            raise ConfigFailure(FailureKind.COMPILER_CRASH, "killed")
        return load(build, **options)

    with monkeypatch.context() as patch:
        patch.setattr(driver, "load", crashing)
        assert kernel[(1,)](out, 9).src.constants[2,] == 2
    assert kernel[(1,)](out, 9).src.constants[2,] == 1


def test_loading_a_program_specialises_the_call_once(simulated, monkeypatch):
    specialize, calls = Binder.specialize, []
    monkeypatch.setattr(Binder, "specialize", lambda *args: calls.append(1) or specialize(*args))
    marked(autotune(blocks(1), [])(kernels.mark))
    assert len(calls) == 1


@triton.jit
def paired(out, pair, LIMIT: tl.constexpr, BLOCK: tl.constexpr, other=None):
    tl.static_assert(BLOCK <= LIMIT)
    tl.store(out, BLOCK)


@pytest.mark.parametrize("key", [[], ["pair"]])
@pytest.mark.parametrize("layered", [False, True])
def test_no_tensor_needs_the_collector_once_a_key_is_tuned(driver, key, layered):
    function = triton.heuristics({"other": lambda args: args["out"]})(paired) if layered else paired
    driver.cost, kernel = lambda settings: 1 / settings["BLOCK"], autotune(blocks(1, 2), key)(function)
    kernel[(1,)](torch.zeros(1), (torch.zeros(1), 2), 2)
    gc.disable()
    try:
        for limit in (3, 3, 1, 1, 0, 0):
            x = torch.zeros(1)
            alive = weakref.ref(x)
            try:
                kernel[(1,)](x, (x, 2), limit)
            except cachetune.NoViableConfigError:
                assert limit == 0
            del x
            assert alive() is None, limit
    finally:
        gc.enable()


def test_keys_share_their_candidates_and_a_full_cache_starts_again(simulated, monkeypatch):
    monkeypatch.setattr(published, "MAX_REMEMBERED", 4)
    simulated.executes, kernel = False, autotune(blocks(1, 2), ["n"])(kernels.mark)
    kernel.cache["theirs"] = kernel.configs[1]
    for n in range(2, 8):
        marked(kernel, n)
    choices = [kept.choice for kept in tuner_of(kernel)._remembered.tables.choices.values()]
    assert len(choices) == 6 and len({id(choice.candidates) for choice in choices}) == 1
    assert list(kernel.cache) == ["theirs", (6, "torch.int32"), (7, "torch.int32")]


def test_a_new_key_drops_the_programs_of_a_source_that_changed_unwatched(simulated, monkeypatch):
    kernel = autotune(blocks(1, 2), ["n"])(kernels.mark)
    marked(kernel)
    tuner = tuner_of(kernel)
    loaded, taken = tuner.launcher.loaded(), tuner.kernel.fingerprint
    monkeypatch.setattr(tuner.kernel, "_fingerprint", dataclasses.replace(taken, digest="0" * 64))
    marked(kernel, 7)
    assert not tuner.launcher.is_current(loaded)
