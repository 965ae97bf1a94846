import contextlib
import functools
import gc
import itertools
import json
import signal
import weakref

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.compiler.compiles import compiles
from cachetune.core import events
from cachetune.decorators.install import is_installed
from tests.kernels import add, blocks, bump, mark
from tests.tools.sweep.functions import fill, two_launches

KEYS = [{"n": 40}, {"n": 400}]


def near(size):
    return lambda values: 1 + abs(values["BLOCK"] - size)


def block_of(table, name="f", **key):
    return table.lookup(name, **key).kwargs["BLOCK"]


def test_each_key_gets_its_fastest_config(simulated, counted):
    def setup(n):
        simulated.cost = near(n)
        return two_launches(n)

    table = cachetune.sweep(setup, blocks(16, 64, 256), [{"n": 20}, {"n": 300}, {"n": 20}], name="f")
    assert (len(table), counted.searches, counted.configs_timed) == (2, 2, 6)
    assert [block_of(table, n=n) for n in (1, 20, 200, 9999)] == [16, 16, 256, 256]
    assert not is_installed()


def test_the_name_is_that_of_setup_and_dicts_reach_run_as_they_are(simulated):
    seen, out = [], torch.zeros(1)
    simulated.cost = near(32)

    def setup():
        return lambda config: (seen.append(config), mark[(1,)](out, 1, **config))

    configs = [{"BLOCK": 16}, {"BLOCK": 32, "num_warps": 8}]
    found = cachetune.sweep(setup, configs, [{}]).lookup("setup")
    assert (found.kwargs, found.num_warps) == ({"BLOCK": 32}, 8)
    assert {id(config) for config in seen} == set(map(id, configs))


def test_configs_compile_together_and_keys_share_their_binaries(simulated, counted, command, tmp_path):
    simulated.compiles, simulated.cost, under_way = True, near(64), []
    stop = events.subscribe(lambda event: under_way.append(len(compiles().pending)))
    with cachetune.configure(jobs=2, mode="sealed"):
        table = cachetune.sweep(two_launches, blocks(16, 32, 64, 128), [{"n": 48}, {"n": 480}], name="f")
    stop()
    assert max(under_way) >= 4
    assert (counted.jit_compiles, block_of(table, n=48)) == (8, 64)


def test_a_second_stage_compiles_all_of_a_configs_launches_at_once(driver, counted):
    def note(event):
        if isinstance(event, (events.CompileStarted, events.CompileFinished)):
            started = getattr(event, "started", event)
            order.append((started.options["num_stages"], started.kernel, event is started))

    class OneByOne:
        def propose(self, state):
            return range(min(2, len(state.times) + 1))

    order = []
    stop = events.subscribe(note)
    with cachetune.configure(jobs=2):
        cachetune.sweep(
            two_launches, cachetune.Space(BLOCK=16, num_stages=[1, 2]), KEYS[:1], search=OneByOne()
        )
    stop()
    assert order[4:6] == [(2, "add", True), (2, "bump", True)]
    assert counted.jit_compiles == 4


def test_a_keys_tiles_are_timed_with_the_stages_that_are_compiled(simulated):
    def setup(n):
        simulated.timed.clear()
        return two_launches(n)

    simulated.executes = False
    simulated.cost = lambda values: values["BLOCK"] + values["num_stages"]
    space = cachetune.Space(BLOCK=[16, 32, 64, 128], num_stages=[1, 2, 3])
    with cachetune.configure(jobs=2):
        cachetune.sweep(setup, space, KEYS, search="staged")
    assert {each.num_stages for each in simulated.timed if each.kwargs["BLOCK"] == 128} == {2}


def test_the_best_config_wins_though_the_clock_was_slow_when_it_came(simulated):
    class InParts:
        def propose(self, state):
            return range(min(len(state.points), len(state.times) + 2))

    def cost(values):
        return (0.95 if values["BLOCK"] == 64 else 1) * (1.3 if len(simulated.timed) <= 30 else 1)

    simulated.executes, simulated.cost = False, cost
    configs = [*blocks(64), *cachetune.Space(BLOCK=16, num_stages=range(1, 16))]
    assert block_of(cachetune.sweep(two_launches, configs, KEYS[:1], name="f", search=InParts()), n=40) == 64


def test_a_bundle_of_winners_has_the_binaries_of_the_winner_alone(driver, command, tmp_path):
    driver.cost = near(64)
    cachetune.sweep(two_launches, blocks(16, 32, 64), [{"n": 48}], name="f")
    assert command("export", tmp_path / "warm.zip", "--winners-only", "--json").data["binaries"] == 2
    assert "(plain)" in command("ls", "add").out
    with cachetune.configure(dir=tmp_path / "node", mounts=[tmp_path / "warm.zip"], mode="sealed"):
        cachetune.install()
        with contextlib.ExitStack() as stack:
            stack.callback(cachetune.uninstall)
            two_launches(48)(blocks(64)[0])
            with pytest.raises(cachetune.CacheMissError):
                two_launches(48)(blocks(16)[0])


def test_host_code_sees_the_results_of_earlier_launches(simulated):
    simulated.compiles, seen = True, set()

    def setup():
        def run(config):
            out = torch.zeros(1)
            try:
                mark[(1,)](out, 1, **config.kwargs)
            except Exception:
                out.fill_(-1)
            seen.add((config.kwargs["BLOCK"], out.item()))
            bump[(1,)](out, 1, **config.kwargs)

        return run

    cachetune.sweep(setup, blocks(16, 32), [{}])
    assert seen == {(16, 16), (32, 32)}


@pytest.mark.parametrize("search", ["staged", "coordinate_descent", "model_guided"])
def test_a_strategy_times_only_a_part(simulated, counted, search):
    simulated.executes = False
    simulated.cost = lambda values: 1 + abs(values["BLOCK"].bit_length() - 6) + values["num_stages"] / 10
    space = cachetune.Space(BLOCK=[2**power for power in range(2, 10)], num_stages=[1, 2, 3, 4])
    with cachetune.configure(jobs=2):
        table = cachetune.sweep(two_launches, space, KEYS[:1], name="f", search=search)
    assert block_of(table, n=40) == 32
    assert counted.configs_timed < len(space)


def test_the_winner_of_the_nearest_key_is_the_first_hint(simulated):
    class Recording:
        def propose(self, state):
            hints.append(list(state.hints))
            return range(3)

    def setup(n):
        simulated.cost = near(n)
        return two_launches(n)

    hints = []
    cachetune.sweep(setup, blocks(16, 64, 256), [{"n": 16}, {"n": 256}, {"n": 200}], search=Recording())
    assert hints[::2] == [[], [0], [2, 0]]


@triton.jit
def picky(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16, "too small")
    tl.store(out, BLOCK)


def test_configs_that_fail_are_listed_and_the_rest_race(simulated, command):
    simulated.cost, out = near(0), torch.zeros(1)

    def run(config):
        assert config.kwargs["BLOCK"] != 32, "not for this layer"
        picky[(1,)](out, **config.kwargs)

    assert block_of(cachetune.sweep(lambda: run, blocks(16, 32, 64, 128), [{}], name="f")) == 64
    [search] = command("show", "f", "--json").data["searches"]
    failures = {
        each["failure"]["kind"]: each["failure"]["reason"] for each in search["trials"] if each["failure"]
    }
    assert "too small" in failures["front_end"]
    assert "not for this layer" in failures["launch"]
    with pytest.raises(cachetune.NoViableConfigError, match="too small"):
        cachetune.sweep(lambda: run, blocks(16, 32), [{}], name="g")


def test_a_compile_that_times_out_ends_and_leaves_nothing_settled(simulated):
    simulated.compiles = True
    with (
        cachetune.configure(compile_timeout=1e-4),
        pytest.raises(cachetune.NoViableConfigError, match="timeout"),
    ):
        cachetune.sweep(two_launches, blocks(16, 32), KEYS)


def filling(keeps, returns):
    def setup(n):
        kept = torch.zeros(n)

        def run(config):
            out = kept if keeps else torch.empty(n)
            fill[(triton.cdiv(n, config["BLOCK"]),)](out, n, **config)
            return {"out": out} if returns else None

        return run

    return setup


SKIPPING = [{"BLOCK": 64, "SKIP": 0}, {"BLOCK": 32, "SKIP": 0}, {"BLOCK": 16, "SKIP": 1}]


@pytest.mark.parametrize(("keeps", "returns"), [(False, True), (True, True), (True, False)])
def test_verify_rejects_a_config_that_leaves_an_earlier_result_in_place(simulated, warned, keeps, returns):
    simulated.cost = near(0)
    assert block_of(cachetune.sweep(filling(keeps, returns), SKIPPING, KEYS[:1], name="f"), n=40) == 16
    table = cachetune.sweep(filling(keeps, returns), SKIPPING, KEYS[:1], name="f", verify=True)
    assert block_of(table, n=40) == 32
    assert ["1 of 40 elements" in message for message in warned()] == [True]


def test_verify_sees_nothing_of_the_previous_key_or_of_freed_memory(simulated):
    def setup(n):
        scratch = torch.empty(n)
        assert scratch.isnan().all()

        def run(config):
            fresh.append(torch.empty(4).isnan().all() and torch.empty(4, dtype=torch.int32).eq(1).all())
            fill[(triton.cdiv(n, config["BLOCK"]),)](workspace, n, **config)
            return workspace[:n]

        return run

    simulated.cost, workspace, fresh = near(0), torch.zeros(400), []
    table = cachetune.sweep(setup, SKIPPING, KEYS[::-1], name="f", verify=True)
    assert [block_of(table, **key) for key in KEYS] == [32, 32]
    assert all(fresh[:3])


@pytest.mark.parametrize("make", [torch.empty, torch.zeros])
def test_verify_leaves_what_run_has_cached_and_resets_what_it_returns(simulated, make):
    def setup():
        @functools.cache
        def packed():
            fill[(1,)](weights := make(40), 40, 64, 0)
            return weights, make(40)

        def run(config):
            weights, out = packed()
            add[(triton.cdiv(40, config["BLOCK"]),)](
                weights, weights, out, 40 - config["SKIP"], config["BLOCK"]
            )
            return out

        return run

    simulated.cost = near(0)
    table = cachetune.sweep(setup, SKIPPING, [{}], name="f", verify=lambda: 2 * torch.arange(1.0, 41))
    assert block_of(table) == 32


def test_outputs_that_are_all_nan_pass_no_check(simulated):
    with pytest.raises(cachetune.NoViableConfigError, match="all NaN"):
        cachetune.sweep(lambda: lambda config: torch.empty(4), blocks(16, 32), [{}], verify=True)


def test_a_tie_in_a_strategys_first_batch_is_settled_by_other_configs(simulated):
    class FirstTwo:
        def propose(self, state):
            return [0, 1]

    simulated.cost = near(0)
    table = cachetune.sweep(
        filling(True, True), SKIPPING[::-1], KEYS[:1], name="f", search=FirstTwo(), verify=True
    )
    assert block_of(table, n=40) == 32


def test_a_keys_tensors_are_freed_before_the_next(simulated):
    def reference(n):
        assert [each() for each in made] == [None] * len(made)
        made.append(weakref.ref((expected := 2 * torch.randn(n) + 1).untyped_storage()))
        return expected

    made = []
    gc.disable()
    try:
        cachetune.sweep(two_launches, blocks(16, 32), KEYS, verify=reference)
    finally:
        gc.enable()
    assert len(made) == 2


def test_a_config_that_crashed_is_left_out_of_every_key_though_it_had_won(simulated, monkeypatch):
    def settle(timeout):
        if simulated.launched[-1]["BLOCK"] == 16:
            raise RuntimeError("an illegal memory access")
        return True

    simulated.cost = near(0)
    cachetune.sweep(two_launches, blocks(16, 32), KEYS[:1], name="f")
    monkeypatch.setattr(simulated, "settle", settle)
    with pytest.raises(cachetune.CachetuneError, match=r"BLOCK=16.*took the GPU down"):
        cachetune.sweep(two_launches, blocks(16, 32), KEYS, name="f")
    simulated.stuck = False
    table = cachetune.sweep(two_launches, blocks(16, 32), KEYS, name="f")
    assert [block_of(table, **key) for key in KEYS] == [32, 32]


def test_a_function_that_never_runs_out_of_new_binaries_fails(simulated, monkeypatch):
    monkeypatch.setattr("cachetune.tools.sweep.runner.MAX_RESTARTS", 2)
    simulated.compiles, calls = True, itertools.count()
    with pytest.raises(cachetune.NoViableConfigError, match="does a constexpr change"):
        cachetune.sweep(lambda: lambda config: mark[(1,)](torch.zeros(1), 1, next(calls)), blocks(16), [{}])


def test_an_install_within_setup_lasts(simulated):
    try:
        cachetune.sweep(lambda n: cachetune.install() or two_launches(n), blocks(16), KEYS[:1])
        assert is_installed()
    finally:
        cachetune.uninstall()


def test_verify_accepts_a_function_that_works_in_place(simulated):
    def setup():
        x = torch.zeros(8)
        return lambda config: (bump[(1,)](x, 8, **config.kwargs), x)[1]

    simulated.cost, simulated.compiles = near(32), True
    table = cachetune.sweep(setup, blocks(16, 32, 64), [{}], name="f", verify=lambda: torch.ones(8))
    assert block_of(table) == 32


def test_a_reference_gets_the_same_random_inputs_and_the_programs_state_stays(simulated):
    before = torch.get_rng_state()
    cachetune.sweep(two_launches, blocks(16, 32), KEYS, verify=lambda n: 2 * torch.randn(n) + 1)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(cachetune.NoViableConfigError, match="differ from the reference"):
        cachetune.sweep(two_launches, blocks(16, 32), KEYS, verify=lambda n: 2 * torch.randn(n))


def test_two_configs_that_disagree_cannot_be_verified(simulated):
    def setup():
        out = torch.zeros(1)
        return lambda config: mark[(1,)](out, 1, **config.kwargs)

    with pytest.raises(cachetune.CachetuneError, match="different results"):
        cachetune.sweep(setup, blocks(16, 32), [{}], verify=True)


LIBRARY = """
    import torch, triton, triton.language as tl

    @triton.jit
    def kernel(out, BLOCK: tl.constexpr):
        tl.store(out, BLOCK + 1)

    KERNELS, SIZES, FLAGS = {}, [], {}
    KERNELS["only"] = kernel

    def setup(n):
        out = torch.zeros(n + len(SIZES))
        return lambda config: KERNELS["only"][(1,)](out, **config.kwargs, **FLAGS)
"""


def test_a_stored_key_is_searched_again_only_after_a_change(simulated, library, counted):
    def searches(module, configs=(16, 32)):
        counted.reset()
        cachetune.sweep(module.setup, blocks(*configs), KEYS)
        return counted.searches

    assert searches(library(LIBRARY)) == 2
    assert searches(library(LIBRARY + "\n    # a comment")) == 0
    assert searches(library(LIBRARY), (16, 32, 64)) == 2
    assert searches(library(LIBRARY.replace("n + len", "n + 0 + len"))) == 2
    edited = library(LIBRARY.replace("BLOCK + 1", "BLOCK + 2"))
    assert [searches(edited, (16, 32, 64)), searches(edited, (16, 32, 64))] == [2, 0]
    edited.SIZES.append(1)
    assert searches(edited, (16, 32, 64)) == 2
    edited.FLAGS["debug"] = True
    assert searches(edited, (16, 32, 64)) == 2


KILLED = """
    import json, os, signal, sys, cachetune
    from cachetune.core import events
    from tests.doubles.simulated import SimulatedGpu
    from tests.kernels import blocks
    from tests.tools.sweep.functions import two_launches

    def die(event):
        if isinstance(event, events.SearchAdvanced) and event.started.key_values == {"n": "41"}:
            if cachetune.stats().jit_compiles > 8:
                os.kill(os.getpid(), signal.SIGKILL)

    SimulatedGpu(compiles=True).plug_in()
    if sys.argv[1:]:
        events.subscribe(die)
    table = cachetune.sweep(two_launches, blocks(16, 32, 64, 128), [{"n": 48}, {"n": 41}])
    print(json.dumps([len(table), cachetune.stats().searches, cachetune.stats().jit_compiles]))
"""


def test_after_a_kill_only_the_rest_is_done(simulated, script):
    assert script(KILLED, "die", check=False, CACHETUNE_JOBS="1").returncode == -signal.SIGKILL
    entries, searches, compiled = json.loads(script(KILLED).stdout)
    assert (entries, searches) == (2, 1)
    assert 0 < compiled <= 8


def test_an_unwritable_store_costs_only_a_warning(simulated, tmp_path, warned):
    (tmp_path / "file").touch()
    simulated.compiles, simulated.cost = True, near(32)
    with cachetune.configure(dir=tmp_path / "file" / "store"):
        assert block_of(cachetune.sweep(two_launches, blocks(16, 32), KEYS[:1], name="f"), n=1) == 32
    assert len(warned()) == 1


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"setup": 3}, TypeError, "setup must be a function"),
        ({"setup": lambda n: None}, TypeError, "must return a function"),
        ({"configs": []}, ValueError, "configs is empty"),
        ({"configs": [3]}, TypeError, r"configs\[0\]"),
        ({"configs": [{"DTYPE": tl.float16}]}, ValueError, "cannot be kept in a table: DTYPE"),
        ({"configs": blocks(16, pre_hook=print)}, ValueError, "pre_hook"),
        ({"keys": {"n": 1}}, TypeError, "list of dicts"),
        ({"keys": [1]}, TypeError, r"keys\[0\]"),
        ({"keys": []}, ValueError, "keys is empty"),
        ({"keys": [{"n": object()}]}, ValueError, "n is no plain value"),
        ({"search": "quick"}, ValueError, "search must be"),
        ({"verify": "yes"}, TypeError, "verify must be"),
        ({"name": ""}, TypeError, "name must be"),
        ({"setup": lambda n: lambda config: None, "verify": True}, ValueError, "nothing to compare"),
    ],
)
def test_bad_arguments_are_named(simulated, changes, error, words):
    with pytest.raises(error, match=words):
        cachetune.sweep(**{"setup": two_launches, "configs": blocks(16), "keys": KEYS, **changes})
    assert not is_installed()
