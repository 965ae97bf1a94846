"""`table export`, `diff` and `trim`."""

import itertools
import math
import random

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.store import manage, open_store
from cachetune.tools.tables import covers
from tests.kernels import blocks
from tests.tables import EDITED, LIBRARY, entries_in, entry, favouring, ran, tuner, write


def test_export_says_what_was_measured_and_repeats_itself(simulated, command, tmp_path):
    simulated.cost = favouring(32)
    ran(n=100), ran(n=20), ran(tuner(configs=blocks(16)))
    assert command("table", "export", tmp_path / "t.json").out == f"exported 2 entries to {tmp_path}/t.json\n"
    first, second = entries_in(tmp_path / "t.json")
    assert (len(first.pop("source")), len(first.pop("shapes")), second["key"]) == (12, 8, {"n": 100})
    assert first == {
        "kernel": "tests.kernels.mark",
        "gpu": "Simulated H100",
        "key": {"n": 20},
        "config": {"BLOCK": 32, "num_warps": 4, "num_stages": 3},
        "us": 1000.0,
        "dtypes": {"out": "fp32"},
        "device": "sm_90",
        "triton": triton.__version__,
    }
    command("table", "export", tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "t.json").read_bytes()


def test_export_leaves_a_file_alone_if_it_has_nothing_settled(simulated, command, tmp_path):
    path, times = write(tmp_path / "t.json", entry(16)), itertools.cycle([1, 1, 3, 9, 27])
    assert command("table", "export", path).code == 1
    simulated.cost = lambda values: next(times)
    ran()
    result = command("table", "export", path)
    assert (result.code, entries_in(path)) == (1, [entry(16)])
    assert "noisy" in result.err


def test_update_keeps_what_the_store_has_not_searched(simulated, command, tmp_path):
    path = tmp_path / "t.json"
    with cachetune.configure(dir=tmp_path / "first"):
        ran(n=5), ran(n=6)
        command("table", "export", path)
    simulated.cost = favouring(64)
    ran(n=6)
    with cachetune.configure(tables=path):
        ran(n=5)
    assert "--update" in command("table", "export", tmp_path / "other.json").err
    assert command("table", "export", path, "--update", "--json").data["kept"] == 1
    assert [each["config"]["BLOCK"] for each in entries_in(path)] == [16, 64]
    assert command("table", "export", write(path, "{oops}"), "--update").code == 1
    assert "oops" in path.read_text()


def test_each_pruned_list_keeps_its_winner(simulated, command, tmp_path, counted):
    def both():
        short = tuner(prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:2]})
        return ran(), ran(short)

    simulated.cost = lambda values: 1 / values["BLOCK"]
    assert both() == (64, 32)
    command("table", "export", tmp_path / "t.json")
    cachetune.configure(dir=tmp_path / "empty", tables=tmp_path / "t.json", mode="strict")
    assert both() == (64, 32)


def test_diff_of_two_tables(command, tmp_path):
    before = write(tmp_path / "a.json", *(entry(16, n, us=10) for n in (1, 2, 3, 4)))
    after = write(
        tmp_path / "b.json", entry(16, 1, us=10.2), entry(32, 2, us=5), entry(16, 3, us=12), entry(16, 9)
    )
    result = command("table", "diff", before, after)
    assert [line.split()[0] for line in result.out.splitlines()[1:5]] == [
        "changed",
        "slower",
        "removed",
        "added",
    ]
    assert "10.0 -> 5.0 (-50%)   BLOCK=16 -> BLOCK=32" in result.out
    data = command("table", "diff", before, after, "--within", "30%", "--json").data
    assert (data["same"], data["differences"][0]["after"]["config"]["BLOCK"]) == (2, 32)
    assert command("table", "diff", before, tmp_path / "absent.json").code == 1


def test_diff_of_a_store_a_bundle_and_a_table(simulated, command, tmp_path, fresh_store):
    ran()
    command("table", "export", tmp_path / "t.json")
    command("export", tmp_path / "warm.zip")
    assert command("table", "diff", tmp_path / "warm.zip", tmp_path / "t.json").out == "1 same\n"
    ran(dtype=torch.int32)
    shown = command("table", "diff", tmp_path / "t.json", fresh_store).out
    assert "n=5 [out: i32]" in shown
    assert shown.endswith("1 added, 1 same\n")
    (tmp_path / "bad.zip").write_text("no zip")
    assert command("table", "diff", tmp_path / "bad.zip", fresh_store).code == 1


TIMES = {5: {16: 1.0, 32: 1.02, 64: 2.0}, 6: {16: 2.0, 32: 1.02, 64: 1.0}}


def pasted(text):
    namespace = {"triton": triton, "tl": tl, "hook": print}
    exec(text, namespace)
    return namespace["configs"]


def test_trim_gives_the_fewest_configs_and_the_compile_time_saved(simulated, command):
    simulated.compiles = True
    for n, times in TIMES.items():
        simulated.cost = lambda values, times=times: times[values["BLOCK"]]
        ran(n=n)
    assert pasted(command("table", "trim", "--within", "3%").out) == blocks(32)
    assert pasted(command("table", "trim", "mark", "--within", "1%").out) == blocks(16, 64)
    [trimmed] = command("table", "trim", "--json").data
    losers = [trial for trial in manage.tunings(open_store())[0].trials if trial.params["BLOCK"] != 32]
    assert trimmed["saved_seconds"] == pytest.approx(sum(trial.compile_ms for trial in losers) / 1000)
    assert trimmed["worst"] == pytest.approx(0.02)
    with pytest.raises(SystemExit):
        command("table", "trim", "--within", "3")


@triton.jit
def typed(
    out, n, BLOCK: tl.constexpr, KIND: tl.constexpr, TEXT: tl.constexpr, PAIR: tl.constexpr, LOW: tl.constexpr
):
    tl.store(out, BLOCK)


def test_a_trimmed_list_pastes_as_it_was_and_text_stays_text(simulated, command):
    def hook(values):
        pass

    values = {"KIND": tl.bfloat16, "TEXT": "'}), exit(), ({'\n", "PAIR": (1, 2), "LOW": -math.inf}
    configs = [
        triton.Config({"BLOCK": b, **values}, num_warps=8, maxnreg=64, pre_hook=hook) for b in (16, 32)
    ]
    ran(cachetune.autotune(configs, ["n"])(typed))
    [config] = pasted(command("table", "trim").out)
    assert (config.all_kwargs(), config.pre_hook) == (configs[0].all_kwargs(), print)


def test_the_cover_is_the_smallest():
    rng, members = random.Random(0), list("abcdefgh")
    for _ in range(150):
        sets = [set(rng.sample(members, rng.randint(1, 4))) for _ in range(rng.randint(1, 12))]
        subsets = (each for size in range(1, 9) for each in itertools.combinations(members, size))
        fewest = next(each for each in subsets if all(held.intersection(each) for held in sets))
        cover = covers.smallest(sets, members)
        assert (len(cover.members), cover.is_smallest) == (len(fewest), True)
        assert all(held.intersection(cover.members) for held in sets)


def test_a_cover_that_may_not_be_the_smallest_says_so(monkeypatch):
    monkeypatch.setattr(covers, "MAX_STEPS", 1)
    assert not covers.smallest(list(itertools.combinations("abcde", 2)), "abcde").is_smallest


def test_doctor_names_a_bad_entry(command, tmp_path):
    cachetune.configure(tables=write(tmp_path / "t.json", entry(16), entry(16, us=0)))
    [found] = [row for row in command("doctor", "--json").data if row["check"] == "tables"]
    assert found["status"] == "fail"
    assert "line 3" in found["detail"]


def test_update_keeps_an_edit_that_has_served_and_names_one_that_it_replaces(simulated, command, tmp_path):
    ran()
    command("table", "export", path := tmp_path / "t.json", "--kernel", "tests.kernels.mark")
    edited = {**entries_in(path)[0], "config": {"BLOCK": 64, "num_warps": 4, "num_stages": 3}, "note": "why"}
    assert "replaces [BLOCK=64" in command("table", "export", write(path, edited), "--update").err
    assert (entries_in(path)[0]["config"]["BLOCK"], entries_in(path)[0]["note"]) == (16, "why")
    with cachetune.configure(tables=write(path, edited)):
        ran()
    assert command("table", "export", path, "--update").code == 0
    assert entries_in(path) == [edited]
    assert command("table", "export", path, "--kernel", "other.mark").code == 1


def test_export_says_that_a_table_served_an_edited_kernel(simulated, library, command, tmp_path):
    path = tmp_path / "t.json"
    with cachetune.configure(dir=tmp_path / "first"):
        library(LIBRARY).ran()
        command("table", "export", path)
    with cachetune.configure(tables=path):
        library(LIBRARY).ran()
        assert "Tables chose instead" in command("table", "export", path, "--update").err
        ran()
        assert command("table", "export", path, "--update").err == ""
        library(EDITED).ran()
    assert (
        "kernel has been edited since it was timed for 1 entry"
        in command("table", "export", path, "--update").err
    )
