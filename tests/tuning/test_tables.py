"""Tables as a source of winners."""

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.core import settings
from tests.kernels import blocks, mark
from tests.store.test_table_files import FIXTURE
from tests.tables import EDITED, LIBRARY, entries_in, entry, favouring, ran, tuner, write
from tests.tools.manifest.conftest import command, installed, library

__all__ = ["command", "installed", "library"]


@pytest.fixture
def table(tmp_path, simulated):
    """`table(*entries)` makes them the `tables` setting. A search would choose 16."""
    simulated.cost = favouring(16)
    return lambda *entries: cachetune.configure(tables=write(tmp_path / "table.json", *entries))


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "strict"])
def test_it_comes_before_the_store_and_is_never_stored(table, counted, mode):
    assert ran() == 16
    with table(entry(64), entry(32, n=6)), cachetune.configure(mode=mode):
        assert (ran(), ran(n=6)) == (64, 32)
    assert (counted.searches, counted.table_hits, counted.stand_ins) == (1, 2, 0)
    assert (ran(), ran(n=6), counted.searches) == (16, 16, 2)


def test_format_1_serves(simulated):
    cachetune.configure(tables=FIXTURE)
    assert [ran(), ran(debug=True), ran(n=7), ran(n=7, dtype=torch.int32), ran(n=8)] == [64, 32, 32, 16, 16]


def test_it_serves_after_an_edit_and_an_upgrade(simulated, library, command, tmp_path, counted, monkeypatch):
    simulated.cost = favouring(64)
    library(LIBRARY).ran()
    assert command("table", "export", tmp_path / "t.json").code == 0
    monkeypatch.setattr("cachetune._triton.toolchain.toolchain", lambda: "triton 9.9.9 abc")
    monkeypatch.setenv("CACHETUNE_TABLES", str(tmp_path / "t.json"))
    cachetune.configure(dir=tmp_path / "empty", mode="strict")
    assert library(EDITED).ran() == library(EDITED.replace("out", "result")).ran() == 64
    with pytest.raises(cachetune.CacheMissError):
        library(EDITED.replace("out", "result")).ran(dtype=torch.int32)
    assert counted.searches == 1


@pytest.mark.parametrize(
    ("fields", "serves"),
    [
        ({"gpu": "Simulated_H100", "dtypes": {"out": "torch.float32"}}, True),
        ({"kernel": "tests.kernels.mark", "device": "sm_90"}, True),
        ({"kernel": "__main__.mark"}, True),
        ({"kernel": "other.mark"}, False),
        ({"gpu": "Simulated H200"}, False),
        ({"device": "sm_90, 66 SMs"}, False),
        ({"dtypes": {"out": "fp16"}}, False),
        ({"options": "debug=True"}, False),
        ({"key": {"n": 5, "m": 1}}, False),
        ({"key": {"n": "5"}}, False),
    ],
)
def test_an_entry_serves_only_its_own_calls(table, fields, serves):
    table(entry(64, **fields))
    assert ran() == (64 if serves else 16)


@pytest.mark.parametrize(
    "config", [{"BLOCK": 128}, {"BLOCK": 64, "num_warps": 8}, {"BLOCK": 64, "maxnreg": 64}]
)
def test_a_config_that_is_not_the_callers_is_never_launched(table, warned, command, config):
    table(entry(0, config=config))
    assert ran() == 16
    [warning] = warned()
    assert "mark: " in warning
    assert "table.json, line 2" in warning
    assert "not among this call's configs" in command("why").out


def test_a_pruned_config_gives_way_to_the_keys_next_entry(table, warned):
    table(entry(32, us=2), entry(64, us=1))
    assert ran() == 64
    assert ran(tuner(prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:2]})) == 32
    assert warned() == []


@triton.jit
def picky(out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 64)
    tl.store(out, BLOCK)


def test_a_config_that_no_longer_compiles_gives_way(table, warned):
    table(entry(64, kernel="picky"))
    assert ran(cachetune.autotune(blocks(16, 32, 64), ["n"])(picky)) == 16
    assert "cannot run this call" in warned()[0]


def test_the_callers_hook_runs_and_tells_equal_configs_apart(simulated, command, tmp_path):
    def slow(values):
        called.append("slow")

    def quick(values):
        called.append("quick")

    called, configs = [], [*blocks(16, pre_hook=slow), *blocks(16, pre_hook=quick)]
    simulated.measure = lambda samples: [2 - (each.candidate.config.pre_hook is quick) for each in samples]
    ran(tuner(configs=configs))
    command("table", "export", tmp_path / "t.json")
    called.clear()
    cachetune.configure(dir=tmp_path / "empty", tables=tmp_path / "t.json")
    assert (ran(tuner(configs=configs)), called) == (16, ["quick"])


def test_buckets_and_tritons_tuners_and_generated_kernels(table, installed):
    table(entry(64, n=8), entry(32, key={}))
    assert ran(tuner(buckets={"n": "pow2"}), n=7) == 64
    theirs = triton.autotune(blocks(16, 32, 64), ["n"])(mark)
    assert (ran(theirs, n=8), theirs.best_config) == (64, theirs.configs[2])
    assert ran(cachetune.cached_autotune(blocks(16, 32, 64))(mark)) == 32


def test_a_package_adds_its_table_after_the_operators(table, tmp_path):
    kernel = tuner()
    assert ran(kernel, n=6) == 16
    (tmp_path / "shipped").mkdir()
    write(tmp_path / "shipped" / "h100.json", entry(32), entry(32, n=6))
    cachetune.add_tables(tmp_path / "shipped")
    cachetune.add_tables(write(tmp_path / "later.json", entry(64, n=6), entry(64, n=7)))
    assert ran(kernel, n=6) == 32
    with table(entry(64)):
        assert [ran(kernel, n=n) for n in (5, 6, 7)] == [64, 32, 64]
    assert ran(kernel) == 32
    cachetune.add_tables(str(tmp_path / "shipped"))
    assert len(settings.current().tables) == 2
    with pytest.raises(FileNotFoundError, match="absent"):
        cachetune.add_tables(tmp_path / "absent")


def test_a_new_table_costs_no_winner_that_only_memory_holds(table, tmp_path, counted):
    (tmp_path / "file").touch()
    cachetune.configure(dir=tmp_path / "file" / "store")
    ran(kernel := tuner())
    table(entry(64, n=6))
    assert (ran(kernel), counted.searches) == (16, 1)


def test_a_bad_table_or_entry_costs_one_warning(simulated, tmp_path, warned):
    (tmp_path / "junk.json").write_bytes(b"\xff\x00PK")
    good = write(tmp_path / "good.json", entry(32, n=6, us="fast"), entry(64))
    cachetune.configure(tables=[tmp_path / "junk.json", tmp_path / "absent.json", good])
    assert (ran(), ran()) == (64, 64)
    assert len(warned()) == 3
    assert "good.json, line 2: the entry of mark" in warned()[2]


VERIFIED = LIBRARY.replace('key=["n"]', 'key=["n"], verify=True').replace("BLOCK + 0", "7 + 0")


def test_under_verify_an_entry_serves_only_the_source_that_passed(
    simulated, library, command, tmp_path, counted
):
    def searches(text):
        counted.reset()
        with cachetune.configure(dir=tmp_path / next(stores), tables=tmp_path / "t.json"):
            library(text).ran()
        return counted.searches

    stores = iter("abc")
    library(VERIFIED).ran()
    command("table", "export", tmp_path / "t.json")
    assert [searches(VERIFIED), searches(VERIFIED.replace("7 + 0", "0 + 7"))] == [0, 1]
    write(tmp_path / "t.json", {**entries_in(tmp_path / "t.json")[0], "verified": False})
    assert searches(VERIFIED) == 1


def test_ls_and_why_say_that_a_table_chose_while_it_does(table, command):
    ran(n=6)
    with table(entry(64, us=12.5)):
        ran()
    winners = command("ls", "--json").data[0]["winners"]
    assert [(each["from"], each["key"]["n"]) for each in winners] == [("table", "5"), ("search", "6")]
    assert "12.5" in command("ls").out
    assert "table.json, line 2" in command("ls").out
    assert "table.json, line 2 chose [BLOCK=64" in command("why", "mark").out
    assert command("verify").code == 0
    ran()
    assert "table" not in command("ls").out + command("why").out


def test_prepare_compiles_its_configs_alone_and_a_bundle_has_them(
    simulated, table, installed, counted, command, tmp_path
):
    simulated.compiles, kernel = True, tuner()
    table(entry(64))
    assert cachetune.prepare(lambda: kernel[(1,)](torch.zeros(1), 5)).complete
    cachetune.wait_for_compiles()
    assert (counted.compiles, ran(kernel), counted.compiles, counted.searches) == (1, 64, 1, 0)
    assert command("export", tmp_path / "warm.zip", "--winners-only").code == 0
    cachetune.configure(dir=tmp_path / "node", mounts=[tmp_path / "warm.zip"], mode="sealed")
    assert ran() == 64


def test_its_choice_is_launched_from_c(driver, tmp_path, counted):
    cachetune.configure(tables=write(tmp_path / "t.json", *(entry(64, n) for n in range(3000))))
    kernel = tuner()
    for _ in range(3):
        ran(kernel)
    assert (counted.direct_launches, counted.table_hits, kernel.best_config.kwargs) == (2, 1, {"BLOCK": 64})


def test_a_misspelt_name_in_a_key_costs_a_warning(table, warned):
    table(entry(64, key={"N": 5}), entry(32, n=6))
    assert ran() == 16
    assert ["line 2: the key of mark has no 'N'" in message for message in warned()] == [True]


def test_equal_numbers_of_two_types_are_two_configs(table):
    kernel = tuner(configs=blocks(1, 1.0))
    table(entry(1.0))
    ran(kernel)
    assert type(kernel.best_config.kwargs["BLOCK"]) is float


def test_a_strict_miss_names_the_nearest_entry(table):
    cachetune.configure(mode="strict")
    near = pytest.raises(cachetune.CacheMissError, match=r"entry, \S*table.json, line 3, is for n=512; no")
    with table(entry(64, n=8), entry(32, n=512)), near:
        ran(n=400)
    other = pytest.raises(cachetune.CacheMissError, match="another GPU, dtype or option: out=fp32")
    with table(entry(64, dtypes={"out": "fp32"})), other:
        ran(dtype=torch.int32)
