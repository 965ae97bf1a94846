"""`cachetune.autotune` means what `triton.autotune` does."""

import contextlib
import copy
import gc
import inspect
import weakref

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

import cachetune
from cachetune import autotune
from tests import kernels
from tests.kernels import blocks, covering


def marked(kernel, n=100, **more):
    out = torch.zeros(1, dtype=torch.int32)
    kernel[(1,)](out, n, **more)
    return out.item()


def timed_blocks(gpu):
    found, gpu.timed = {config.kwargs["BLOCK"] for config in gpu.timed}, []
    return found


def test_it_has_tritons_parameters_and_type():
    theirs, ours = (list(inspect.signature(each).parameters.values()) for each in (triton.autotune, autotune))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    assert isinstance(autotune(blocks(1), [])(kernels.mark), Autotuner)


def test_it_keeps_tritons_attributes_after_a_search_and_after_a_store_hit(simulated):
    simulated.cost, configs = lambda settings: 4 / settings["BLOCK"], blocks(1, 2, 4)
    for _ in range(2):
        kernel = autotune(configs, ["n"])(kernels.mark)
        assert marked(kernel) == 4 and kernel.best_config is configs[2] and kernel.fn is kernels.mark
        assert kernel.cache == {(100, "torch.int32"): configs[2]} and kernel.bench_time > 0
        assert [kernel.configs_timings[config][0] for config in configs] == pytest.approx([4, 2, 1])


def test_best_config_follows_every_warm_launch(driver, counted):
    kernel, out = autotune(blocks(1, 2), ["n"])(kernels.mark), torch.zeros(1)
    for n in (10, 20, 10, 20, 10):
        driver.cost = lambda settings, n=n: abs(settings["BLOCK"] * 10 - n) + 1
        assert kernel[(1,)](out, n).src.constants[2,] == kernel.best_config.kwargs["BLOCK"] == n // 10
    assert counted.direct_launches == 3


def test_values_and_dtypes_make_keys_but_spelling_does_not(device, counted):
    kernel, x = autotune(blocks(16, 32), ["n", "step"])(kernels.bump), torch.zeros(16, device=device)
    kernel[(1,)](x, 16)
    kernel[(1,)](n=16, x=x)
    kernel[(1,)](x, 16, 1)
    kernel.run(x, step=1, n=16, grid=(1,), warmup=False)
    assert (counted.searches, len(kernel.cache), x[0].item()) == (1, 1, 4)
    kernel[(1,)](x, 8)
    kernel[(1,)](x.half(), 8)
    assert counted.searches == 3


def test_the_order_of_keywords_does_not_reorder_the_dtypes_of_a_key(device, counted):
    x = torch.ones(16, dtype=torch.float16, device=device)
    y = torch.ones(16, dtype=torch.int32, device=device)
    out = torch.zeros(16, dtype=torch.float32, device=device)
    kernel = autotune(blocks(16, 32), ["n"])(kernels.add)
    kernel[(1,)](x, y, out, 16)
    kernel[(1,)](n=16, out=out, y=y, x=x)
    kernel[(1,)](x, out=out, n=16, y=y)
    assert counted.searches == 1
    assert list(kernel.cache) == [(16, "torch.float16", "torch.int32", "torch.float32")]

    restarted = autotune(blocks(16, 32), ["n"])(kernels.add)
    restarted[(1,)](out=out, x=x, n=16, y=y)
    assert (counted.searches, counted.store_hits) == (1, 1)

    # The dtypes come in the first call's order, but belong to other parameters.
    kernel[(1,)](y=x, x=y, out=out, n=16)
    assert (counted.searches, len(kernel.cache)) == (2, 2)
    assert out.tolist() == [2] * 16


@triton.jit
def apply(
    x,
    s,
    k,
    g,
    KIND: tl.constexpr,
    FUNCTION: tl.constexpr,
    SHAPE: tl.constexpr,
    NAME: tl.constexpr,
    BLOCK: tl.constexpr,
):
    value = FUNCTION(tl.load(x).to(KIND)) + SHAPE[0] + k
    if s is not None:
        value += tl.load(s)
    if NAME == "more":
        value += g
    tl.store(x, value)


@triton.jit
def negate(value):
    return -value


@triton.jit
def twice(value):
    return 2 * value


def test_every_kind_of_argument_and_key_value(device, counted):
    kernel = autotune(blocks(1, 2), ["KIND", "FUNCTION", "SHAPE", "NAME", "g", "s"])(apply)
    for _ in range(2):
        x, s = torch.tensor([2.5], device=device), torch.ones(1, device=device)
        kernel[(1,)](x=x, s=None, k=True, g=0.5, KIND=tl.float32, FUNCTION=negate, SHAPE=(3, 4), NAME="more")
        assert x.item() == 2
        kernel[(1,)](x, s, 2**33, 0.5, tl.int64, twice, (-(2**33), 4), "less")
        assert x.item() == 5
    assert counted.searches == 2


@triton.jit
def by_type(out, VALUE: tl.constexpr):
    tl.store(out, tl.full([], 7, tl.int32) / 2 * VALUE + tl.constexpr(VALUE is True) * 10)


def test_constexprs_that_are_equal_but_not_the_same_get_their_own_binaries(driver):
    kernel, out = autotune([], [])(by_type), torch.zeros(1)
    for value in (1, True, 1.0, 1, True, 1.0):
        assert type(kernel[(1,)](out, value).src.constants[1,]) is type(value)


def test_pruning_runs_once_per_key_with_tritons_arguments(simulated):
    seen = []

    def early(configs, named, **keywords):
        seen.append((list(named), keywords["n"], "grid" in keywords))
        return [config for config in configs if config.kwargs["BLOCK"] != 5]

    pruning = {"early_config_prune": early, "perf_model": lambda BLOCK, num_warps, **rest: -BLOCK, "top_k": 2}
    kernel = autotune(blocks(1, 2, 3, 4, 5), ["n"], prune_configs_by=pruning)(kernels.mark)
    for _ in range(3):
        kernel[(1,)](torch.zeros(1), n=7)
    assert timed_blocks(simulated) == {3, 4} and seen == [(["out"], 7, True)]


def test_a_stored_winner_that_is_pruned_now_is_not_launched(simulated):
    simulated.cost = lambda settings: 1 / settings["BLOCK"]
    pruning = {
        "early_config_prune": lambda configs, named, **_: [
            c for c in configs if c.kwargs["BLOCK"] <= named["n"]
        ]
    }
    kernel = autotune(blocks(1, 5, 7), ["n"], prune_configs_by=pruning, buckets={"n": "pow2"})(kernels.mark)
    assert [marked(kernel, n) for n in (8, 6, 7, 5)] == [7, 5, 7, 5]


def test_a_changed_list_times_only_newcomers_and_leaders(simulated):
    simulated.cost = lambda settings: 1 / settings["BLOCK"]
    assert marked(autotune(blocks(*range(1, 11)), ["n"])(kernels.mark)) == 10
    assert len(timed_blocks(simulated)) == 10
    kernel = autotune(blocks(*range(1, 12)), ["n"])(kernels.mark)
    assert marked(kernel) == 11
    assert timed_blocks(simulated) == {8, 9, 10, 11}
    assert marked(autotune(blocks(3, 11), ["n"])(kernels.mark)) == 11 and not simulated.timed
    del kernel.configs[-2:]
    simulated.launched.clear()
    assert marked(kernel) == 9 and timed_blocks(simulated) == {7, 8, 9}
    assert max(values["BLOCK"] for values in simulated.launched) == 9


def test_hooks_surround_each_trial_and_see_failures(simulated):
    log = []
    kernel = autotune(
        [*blocks(16, 24), *blocks(32, pre_hook=lambda values: log.append(("config", values["n"])))],
        [],
        pre_hook=lambda values, reset_only=False: log.append(
            ("reset" if reset_only else "pre", values["BLOCK"])
        ),
        post_hook=lambda values, exception: log.append(("post", values["BLOCK"], exception is not None)),
    )(kernels.bump)
    kernel[(1,)](torch.zeros(16), 16)
    steps = [entry for entry in log if entry[0] != "config"]
    assert [entry[0] for entry in steps] == ["pre", "post"] * (len(steps) // 2) + ["reset"]
    assert {entry[1:] for entry in steps if entry[0] == "post"} == {(16, False), (24, True), (32, False)}
    assert ("config", 16) in log
    log.clear()
    kernel[(1,)](torch.zeros(16), 16)
    assert not log


def test_do_bench_judges_every_config(device):
    answers = iter([[3.0, 2.0, 4.0], [1.0, 0.5, 1.5], 2.0])

    def do_bench(call, quantiles):
        assert quantiles == (0.5, 0.2, 0.8)
        call()
        return next(answers)

    kernel, x = (
        autotune(configs := blocks(16, 32, 64), [], do_bench=do_bench)(kernels.bump),
        torch.zeros(16, device=device),
    )
    kernel[(1,)](x, 16)
    assert (
        kernel.best_config is configs[1]
        and kernel.configs_timings[configs[1]] == [1.0, 0.5, 1.5]
        and x[0] == 1
    )


@pytest.mark.parametrize("above", [True, False])
def test_heuristics_work_above_and_below(device, above):
    layer = triton.heuristics({"step": lambda args: args["n"]})
    tune = autotune(blocks(16, 32), [])
    kernel, x = (
        layer(tune(kernels.bump)) if above else tune(layer(kernels.bump)),
        torch.zeros(16, device=device),
    )
    for n in (3, 3, 1, 16, 3):
        kernel[covering(n)](x, n)
    assert x[:4].tolist() == [26, 25, 25, 16]


def bump_by_config():
    """Its heuristic makes a step of 16203 from a block of 16, 2 warps and an `n` of 3."""

    def step(args):
        return args["BLOCK"] * 1000 + args["num_warps"] * 100 + args["n"]

    configs = blocks(16, num_warps=2) + blocks(32, num_warps=8)
    return autotune(configs, ["n"])(triton.heuristics({"step": step})(kernels.bump))


def test_a_heuristic_below_sees_the_config_of_each_trial_and_launch(simulated):
    simulated.cost = lambda settings: 1 / settings["BLOCK"]
    kernel = bump_by_config()
    x = torch.zeros(3)
    kernel[(1,)](x, 3)
    trials = {(values["BLOCK"], values["step"]) for values in simulated.launched[:-1]}
    assert trials == {(16, 16203), (32, 32803)}
    assert x.tolist() == [32803] * 3
    kernel[(1,)](x, 3)
    assert x.tolist() == [2 * 32803] * 3


def test_a_heuristic_below_sees_each_keys_winner_in_launches_from_c(driver, counted):
    kernel = bump_by_config()
    x = torch.zeros(16)

    def passed_step(n):
        parameters = driver.passed(lambda: kernel[(1,)](x, n))
        return int.from_bytes(parameters[2], "little")

    driver.cost = lambda settings: settings["BLOCK"]
    assert passed_step(3) == 16203
    driver.cost = lambda settings: 1 / settings["BLOCK"]
    assert passed_step(5) == 32805
    counted.reset()
    assert [passed_step(n) for n in (3, 5, 3)] == [16203, 32805, 16203]
    assert (counted.direct_launches, counted.fallback_launches) == (6, 0)


def test_keywords_defaults_none_grids_heuristics_and_hooks_all_launch_from_c(driver, counted):
    below = autotune(blocks(16, 32, pre_hook=lambda values: None), [])(
        triton.heuristics({"step": lambda a: 2})(kernels.bump)
    )
    above = triton.heuristics({"NAME": lambda args: "more"})(autotune(blocks(1, 2), ["KIND"])(apply))
    x = torch.zeros(16)
    for _ in range(3):
        counted.reset()
        below[covering(16)](n=16, x=x)
        above[lambda meta: [meta["BLOCK"], 2]](
            x, None, k=3, g=0.5, KIND=tl.float32, FUNCTION=negate, SHAPE=(3,)
        )
    assert (counted.direct_launches, counted.fallback_launches) == (2, 0)


def test_warmup_compiles_every_pruned_config_and_launches_nothing(driver, counted):
    pruning = {"early_config_prune": lambda configs, named, **_: configs[1:]}
    kernel, launches = (
        autotune(blocks(1, 2, 3), ["n"], prune_configs_by=pruning)(kernels.mark),
        driver.last.count,
    )
    compiled = kernel.warmup(torch.float32, 16, grid=(1,))
    assert [each.src.constants[2,] for each in compiled] == [2, 3] and driver.last.count == launches
    kernel[(1,)](torch.zeros(1), 16)
    assert counted.compiles == 2


def test_an_entry_put_into_cache_is_obeyed_until_it_is_removed(driver):
    kernel, out = autotune(blocks(1, 2), ["n"])(kernels.mark), torch.zeros(1)

    def launched():
        return [kernel[(1,)](out, 5).src.constants[2,] for _ in range(2)]

    assert launched() == [1, 1]
    kernel.cache[5, "torch.float32"] = triton.Config({"BLOCK": 9})
    assert launched() == [9, 9]
    kernel.cache.clear()
    assert launched() == [1, 1] and len(kernel.cache) == 1


def test_a_copy_and_a_second_tuner_of_one_function_keep_their_own_winners(simulated):
    first = autotune(blocks(1, 2), ["n"])(kernels.mark)
    assert marked(first) == 1
    duplicate = copy.copy(first)
    duplicate.configs, duplicate.cache = blocks(3, 4), {}
    assert [marked(duplicate), marked(first), marked(autotune(blocks(5, 6), ["n"])(kernels.mark))] == [
        3,
        1,
        5,
    ]


def test_a_config_whose_grid_is_too_large_is_skipped_even_as_a_stored_winner(driver):
    driver.cost, out = lambda settings: settings["BLOCK"], torch.zeros(1)

    def launched(kernel, n):
        kernel[lambda meta: (1, triton.cdiv(n, meta["BLOCK"]))](out, n)
        return kernel.best_config.kwargs["BLOCK"], driver.last.grid[1]

    assert launched(autotune(blocks(4, 8), ["n"])(kernels.mark), 262144) == (8, 32768)
    for kernel in (
        autotune(blocks(4, 8), ["n"], buckets={"n": 10**6}),
        cachetune.cached_autotune(blocks(4, 8)),
    ):
        tuned = kernel(kernels.mark)
        assert [launched(tuned, n) for n in (64, 64, 262144, 262144, 64)] == [(4, 16)] * 2 + [
            (8, 32768)
        ] * 2 + [(4, 16)]
    with cachetune.configure(mode="frozen"):
        assert launched(autotune(blocks(4, 8), ["n"], buckets={"n": 2 * 10**6})(kernels.mark), 262144) == (
            8,
            32768,
        )


@triton.jit
def limited(out, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= LIMIT)
    tl.store(out, BLOCK)


def test_a_winner_that_cannot_compile_for_other_constexprs_gives_way(simulated):
    simulated.cost, kernel = (
        lambda settings: 1 / settings["BLOCK"],
        autotune(blocks(*range(1, 9)), [])(limited),
    )
    assert [marked(kernel, limit) for limit in (8, 2, 8)] == [8, 2, 8]
    with pytest.raises(triton.CompilationError, match="no config of limited"):
        marked(kernel, 0)


@pytest.mark.parametrize(
    ("bucket", "sizes", "searches"),
    [
        (64, (1, 64, 65, 128), 2),
        ([10, 100], (1, 10, 11, 100, 101, 5000), 3),
        (lambda n: n % 2, (1, 2, 3, 4), 2),
    ],
)
def test_buckets(simulated, counted, bucket, sizes, searches):
    kernel = autotune(blocks(1, 2), ["n"], buckets={"n": bucket})(kernels.mark)
    for size in sizes:
        marked(kernel, size)
    assert counted.searches == searches


@pytest.mark.parametrize("buckets", [{"n": "pow2"}, None])
def test_many_lengths_need_buckets_or_bring_one_warning(simulated, counted, caplog, buckets):
    simulated.executes, kernel = False, autotune(blocks(1, 2), ["n"], buckets=buckets)(kernels.mark)
    for step in range(500):
        marked(kernel, round(65536 ** (step / 499)))
    assert counted.searches == 17 if buckets else counted.searches > 300
    assert caplog.text.count("values of 'n'") == (0 if buckets else 1)


def test_configs_edited_in_place_are_noticed(driver):
    out = torch.zeros(1)

    def launched(kernel):
        compiled = [kernel[(1,)](out, 5) for _ in range(2)][-1]
        return compiled.src.constants[2,], compiled.metadata.num_warps

    lone, pair = autotune(blocks(1), [])(kernels.mark), autotune(blocks(1, 2), [])(kernels.mark)
    assert launched(lone) == launched(pair) == (1, 4)
    lone.configs[0], pair.configs[:] = triton.Config({"BLOCK": 3}), blocks(3, 4)
    assert launched(lone) == launched(pair) == (3, 4)
    lone.configs[0].kwargs["BLOCK"] = 4
    assert launched(lone) == (4, 4)
    lone.configs[0].num_warps = 8
    assert launched(lone) == (4, 8)


def test_hooks_share_one_dict_and_the_functions_own_hooks_run_in_trials(simulated, monkeypatch):
    runs, restored = [], []
    monkeypatch.setattr(kernels.mark, "pre_run_hooks", [lambda out, n, **rest: runs.append(rest["BLOCK"])])
    kernel = autotune(
        blocks(1, 2),
        [],
        pre_hook=lambda values, reset_only=False: values.update(saved=values["BLOCK"]),
        post_hook=lambda values, exception: restored.append(values["saved"]),
    )(kernels.mark)
    marked(kernel)
    assert runs == [values["BLOCK"] for values in simulated.launched] and restored == runs[:-1]


def test_an_empty_grid_neither_wins_nor_leaves_best_config_unset(simulated):
    simulated.cost, out = lambda settings: 1 / settings["BLOCK"], torch.zeros(1)
    kernel = autotune(blocks(16, 64), ["n"])(kernels.mark)
    for n in (0, 32):
        kernel[lambda meta: (meta["n"] // meta["BLOCK"],)](out, n)
        assert kernel.best_config is kernel.configs[0]
    assert out.item() == 16


def test_a_config_that_verify_rejected_is_no_fallback(simulated):
    simulated.on_launch = lambda program, values: values["out"].fill_(values["BLOCK"] == 8)
    simulated.executes, kernel = False, autotune(blocks(2, 4, 8), [], verify=True)(kernels.mark)
    launch = kernel[lambda meta: (1, meta["n"] // meta["BLOCK"])]
    launch(torch.zeros(1), 8)
    with pytest.raises(cachetune.NoViableConfigError, match="mismatch"):
        launch(torch.zeros(1), 262144)


def test_a_verified_winner_also_serves_without_verify(simulated, counted):
    simulated.cost = lambda settings: settings["BLOCK"]
    assert marked(autotune(blocks(1, 2), [], verify=lambda values: {"out": 2})(kernels.mark)) == 2
    assert marked(autotune(blocks(1, 2), [])(kernels.mark)) == 2 and counted.searches == 1


def test_no_tensor_outlives_its_call(simulated):
    for kernel in (autotune(blocks(24), []), autotune(blocks(16, 32), ["x"])):
        tuned, x = kernel(kernels.bump), torch.zeros(32)
        with contextlib.suppress(cachetune.NoViableConfigError):
            tuned[(1,)](x, 16)
        alive = weakref.ref(x)
        del x
        simulated.launched.clear()
        gc.collect()
        assert alive() is None
