"""`cachetune check` and `tune --force`."""

import itertools
import random

import pytest

import cachetune
from cachetune.tools.manifest.tune import Plan, Searcher
from cachetune.tools.manifest.workload import Workload
from tests.tables import EDITED, LIBRARY, entries_in, favouring, write


@pytest.fixture
def check(simulated, library, work, command, tmp_path):
    """32 has won with 1 ms, on the first of two calls with one key."""
    simulated.cost = favouring(32)
    module = library(LIBRARY)
    with cachetune.record(work):
        module.ran(size=1), module.ran(size=9)
    command("table", "export", tmp_path / "t.json")
    simulated.executes = False

    def run(*words):
        result = command("check", work, "--table", tmp_path / "t.json", "--json", *words)
        return result.code, [each["status"] for each in result.data["keys"]]

    return run


def test_it_passes_on_a_noisy_clock_and_stores_no_winner(simulated, check, command):
    rng, before = random.Random(0), command("show", "kernel").out

    def noisy(values):
        return favouring(32)(values) * rng.gauss(1, 0.02) * (3 if rng.random() < 0.1 else 1)

    simulated.cost = noisy
    assert [check() for _ in range(10)] == [(0, ["ok"])] * 10
    assert command("show", "kernel").out == before


def test_it_outlasts_a_slow_spell(simulated, check):
    samples = itertools.count()
    simulated.cost = lambda values: favouring(32)(values) * (1.3 if next(samples) < 25 else 1)
    assert check() == (0, ["ok"])


def test_it_fails_for_an_edit_that_made_the_kernel_slower(simulated, check, library, command, work, tmp_path):
    library(EDITED)
    assert check() == (0, ["ok"])
    simulated.cost = lambda values: 1.15 * favouring(32)(values)
    assert check() == (1, ["slower"])
    assert check("--tolerance", "20%") == (0, ["ok"])
    assert "15% longer than the table says" in command("check", work, "--table", tmp_path / "t.json").out


def test_it_fails_if_another_config_now_wins_by_more_than_the_tolerance(simulated, check, library):
    simulated.cost = lambda values: {16: 0.97, 32: 1.0, 64: 2.0, 128: 0.8}[values["BLOCK"]]
    assert check() == (0, ["ok"])
    library(LIBRARY.replace("32, 64", "32, 64, 128"))
    assert check() == (1, ["beaten"])


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("16, 32, 64", "16, 64", "unusable"),
        ("tl.store(", "tl.static_assert(BLOCK != 32); tl.store(", "unusable"),
        ("tl.store(", "tl.static_assert(False); tl.store(", "unusable"),
        ("out", "result", "skipped"),
        ("out, n, BLOCK", "out, n, more, BLOCK", "skipped"),
        ('key=["n"]', 'key=["n"], pre_hook=lambda values: values["gone"]', "skipped"),
        ("def kernel", "def other", "skipped"),
    ],
)
def test_it_fails_for_what_can_no_longer_be_timed(check, library, old, new, status):
    library(LIBRARY.replace(old, new))
    assert check() == (1, [status])


def test_it_times_the_call_that_the_table_did(simulated, check, work, tmp_path):
    first, second = work.read_text().splitlines()
    work.write_text(f"{second}\n{first}\n")
    simulated.launched.clear()
    assert check() == (0, ["ok"])
    assert {len(values["out"]) for values in simulated.launched} == {1}
    work.write_text(second)
    simulated.cost = lambda values: 9 * favouring(32)(values)
    assert check() == (1, ["untimed"])


def test_a_list_that_was_cut_to_its_winner_is_still_timed(simulated, check, library):
    library(LIBRARY.replace("16, 32, 64", "32,"))
    assert check() == (0, ["ok"])
    simulated.cost = lambda values: 1.2
    assert check() == (1, ["slower"])


def test_a_call_without_an_entry_passes_unless_all_are_such(simulated, check, library, work, tmp_path):
    with cachetune.record(work):
        library(LIBRARY).ran(n=6)
    assert check() == (0, ["ok", "unlisted"])
    write(tmp_path / "t.json", *entries_in(tmp_path / "t.json"), "{oops}")
    assert check() == (1, ["ok", "unlisted"])
    write(tmp_path / "t.json", {"kernel": "other", "config": {"BLOCK": 1}})
    assert check() == (1, ["unlisted", "unlisted"])


def test_force_searches_each_key_once_more(simulated, check, work, counted, tmp_path, library):
    def statuses(force):
        return [outcome.status for outcome in Searcher(Plan([], force=force)).search(Workload([work]))]

    simulated.cost, simulated.executes = favouring(64), True
    with cachetune.configure(tables=tmp_path / "t.json"):
        assert [statuses(False), statuses(True)] == [["stored", "stored"], ["tuned", "stored"]]
    assert library(LIBRARY).ran() == 64
    library(EDITED)
    assert [statuses(False), statuses(True)] == [["skipped", "skipped"], ["tuned", "stored"]]


def test_both_commands_in_processes_of_their_own(library, work, command, tmp_path, device):
    module = library(LIBRARY.replace("dtype=dtype", f"dtype=dtype, device={device!r}"))
    with cachetune.record(work):
        module.ran()
    assert command("tune", work, "--json").data["tuned"] == 0
    assert command("tune", work, "--force", "--json").data["tuned"] == 1
    command("table", "export", tmp_path / "t.json")
    [listed] = entries_in(tmp_path / "t.json")
    assert command("check", work, "--table", tmp_path / "t.json", "--tolerance", "900%").code == 0
    write(tmp_path / "t.json", {**listed, "us": 0.1})
    assert "slower" in command("check", work, "--table", tmp_path / "t.json").out
