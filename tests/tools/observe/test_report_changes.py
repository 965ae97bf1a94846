"""The report's view of before and after."""

import collections
import dataclasses

import pytest

from tests.store.samples import make_store
from tests.tools.manifest.conftest import command
from tests.tools.observe.pages import browser, choose, click, report, rows, texts, traces
from tests.tools.observe.searches import LARGE, LARGE_TIMES, SMALL, SMALL_TIMES, search

__all__ = ["browser", "command", "report"]


def scaled(n, factor, shapes="a", **parts):
    return dataclasses.replace(search(n, [ms and factor * ms for ms in SMALL_TIMES], **parts), shapes=shapes)


BEFORE = [*(scaled(n, 1) for n in (0, 1, 2, 3, 4, 5)), scaled(1, 1, kernel="mul")]
AFTER = [
    scaled(1, 1.04),
    scaled(2, 1.06),
    search(3, LARGE_TIMES),
    scaled(4, 0.5),
    scaled(5, 9, shapes="b"),
    scaled(6, 1),
    scaled(1, 1, kernel="mul"),
]
WINNER = "BLOCK=64, num_warps=4, num_stages=3"
ROWS = [
    ["n=1", "10.0 µs", "10.4 µs", "+4%", WINNER],
    ["n=2", "10.0 µs", "10.6 µs", "+6%", WINNER],
    ["n=3", "10.0 µs", "40.0 µs", "+300%", "BLOCK=64 → BLOCK=128"],
    ["n=4", "10.0 µs", "5.00 µs", "\N{MINUS SIGN}50%", WINNER],
    ["n=5", "10.0 µs", "90.0 µs", "+800%other sizes", WINNER],
    ["n=0", "10.0 µs", "", "removed", WINNER],
    ["n=6", "", "10.0 µs", "added", WINNER],
]


@pytest.fixture
def sources(tmp_path, command):
    """`before` and `after`, each as a store, a bundle and a table."""
    for name, tunings in (("before", BEFORE), ("after", AFTER)):
        store = make_store(tmp_path / name)
        for tuning in tunings:
            store.put_tuning(tuning)
        command("--dir", tmp_path / name, "export", tmp_path / f"{name}.zip")
        command("--dir", tmp_path / name, "table", "export", tmp_path / f"{name}.json")
    return tmp_path


@pytest.mark.parametrize("before", ["before", "before.zip", "before.json"])
def test_the_store_against_another_source(report, sources, before):
    page = report(AFTER, "--before", sources / before, at="#view=changes")
    assert traces(page, "shifts")[1]["y"] == [300]
    click(page, "h2 a")
    assert texts(page, "h1") == ["add"] and rows(page, "changes") == ROWS
    assert texts(page, "#changes :is(.slower, .faster)") == [row[3] for row in ROWS[1:4]]


def test_two_paths_give_the_counts_of_table_diff(report, sources, command):
    paths = sources / "before.zip", sources / "after.json"
    page = report([], "--before", paths[0], "--after", paths[1])
    found = command("table", "diff", *paths, "--json").data
    wanted = collections.Counter(each["change"] for each in found["differences"]) | {"same": found["same"]}
    mean, *counts = texts(page, ".figures > span")
    counts = [text.replace("with another config", "changed").split() for text in counts]
    assert {kind: int(count) for count, kind in counts} == wanted and len(wanted) == 6
    assert mean == f"+{(1.04 * 1.06 * 4 * 0.5 * 1) ** (1 / 5) - 1:.1%} in time (geometric mean of 5 keys)"
    page.get_by_label("Filter kernels").fill("mul")
    assert texts(page, "h2")[1:] == ["lib.mul"]


def test_patterns_limit_both_sides(report, sources):
    page = report(AFTER, "m*", "--before", sources / "before.json", at="#view=changes")
    assert texts(page, "h2")[1:] == ["lib.mul"]


def test_versions_in_one_store_are_compared_with_the_latest(report):
    edited = scaled(512, 2, source="s0", created=2.0)
    older_triton = scaled(512, 4, toolchain="t0", created=1.0)
    elsewhere = scaled(512, 8, source="s9", gpu="A100", created=3.0)
    page = report([SMALL, LARGE, edited, older_triton, elsewhere])
    assert texts(page, "#before option") == ["source s0", "t0"]
    assert "From source s0 to source s1" in page.text_content("#changes")
    assert [row[:3] for row in rows(page, "changes")] == [
        ["n=512", "20.0 µs", "10.0 µs"],
        ["n=4096", "", "40.0 µs"],
    ]
    choose(page, "Before", "t0")
    page.reload()
    assert rows(page, "changes")[0][1] == "40.0 µs"
    assert [row[0].endswith("superseded") for row in rows(page, "entries")] == [False, False, False, True]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--after", "after.zip"], "--after needs --before"),
        (["--before", "typo.zip", "--after", "after.zip"], "typo.zip"),
        (["--before", "before", "--after", "typo.json"], "typo.json"),
        (["sub", "--before", "before", "--after", "after"], "hold no winner for 'sub'"),
    ],
)
def test_a_bad_source_is_named_and_nothing_is_written(sources, command, monkeypatch, words, cause):
    monkeypatch.chdir(sources)
    result = command("report", *words)
    assert result.code == 1 and cause in result.err and not (sources / "report.html").exists()
