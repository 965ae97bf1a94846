"""The report on long names, long keys and many keys."""

import pytest

from cachetune.core.records import Trial, Tuning
from tests.store.samples import winner_key
from tests.tools.observe.pages import browser, click, report, rows, texts, traces
from tests.tools.observe.searches import LONG, SHARED, long_search

__all__ = ["browser", "report"]

SIZES = range(16, 816, 16)
OVERFLOWING = """() => [...document.querySelectorAll("html, nav, nav *, .scroll, td, th, h1")]
    .filter(each => each.scrollWidth > each.clientWidth + 1 && each.clientWidth)
    .map(each => `${each.tagName} in ${each.closest("section")?.id}`)"""


def test_entries_and_keys_show_what_differs(report):
    with_state = "q: *bf16, k: *bf16, w: *bf16, dht: *bf16, do: *bf16, dv: *bf16, g: *fp32, h0: *fp32"
    others = [long_search(64, dtypes=with_state), long_search(64, options="num_ctas=2")]
    page = report([long_search(128), long_search(64), *others])
    assert texts(page, "#entries a") == ["no options, h0", "fp32: h0; no options", "num_ctas=2; no h0"]
    assert (
        texts(page, "#key option") == texts(page, "#winners a") == texts(page, "#cost a") == ["V=64", "V=128"]
    )
    assert texts(page, "#shared") == [f"All keys have {SHARED}."]
    assert page.text_content("#setting").endswith("bf16: dht, do, dv, k, q, w; fp32: g")


def test_a_kernels_cost_is_totalled_over_its_entries(report):
    dearest_entry = [long_search(v, kernel="other") for v in (1, 2)]
    page = report([*dearest_entry, *(long_search(1, dtype=dtype) for dtype in ("bf16", "fp16", "fp32"))])
    assert [row[:3] + row[5:8] for row in rows(page, "kernels")] == [
        [LONG, "3", "3", "36.0 s", "1.50 s", "37.5 s"],
        ["other", "1", "2", "24.0 s", "1.00 s", "25.0 s"],
    ]
    click(page, "#kernels a")
    assert rows(page, "entries", "tfoot") == [["Total", "", "36.0 s", "1.50 s", "37.5 s", ""]]


@pytest.mark.parametrize("width", [800, 1100, 1400])
def test_nothing_is_cut_off_or_out_of_sight(report, width):
    earlier = long_search(16, source="7" * 64, created=1.0)
    names = [f"{LONG}_{LONG}", "x" * 90]
    page = report([*map(long_search, SIZES), earlier, *(long_search(1, name) for name in names)], width=width)
    assert texts(page, "nav a") == [LONG, *names]
    assert page.evaluate(OVERFLOWING) == []
    click(page, "nav a")
    assert page.locator("#changes, #configs, #winners, #entries, #trimmed").count() == 5
    assert page.evaluate(OVERFLOWING) == []


def test_each_of_50_keys_has_its_label_and_its_winner(report):
    searches = list(map(long_search, SIZES))
    page = report(searches)
    headings, lines = rows(page, "winners", "thead"), rows(page, "winners")
    assert len(lines) * len(lines[0]) > 1000
    assert [line[0] for line in lines] == [f"V={v}" for v in SIZES]
    for line, search in zip(lines, searches, strict=True):
        [column] = [place for place, cell in enumerate(line[1:]) if "★" in cell]
        assert ", ".join(f"{heading[0]}={heading[column]}" for heading in headings) == search.winner
    assert page.inner_text("#winners tbody").count("★") == 50


def test_ratios_give_way_only_where_there_is_no_room(report):
    page = report(list(map(long_search, SIZES[:16])))
    assert page.locator("#winners .ratio").first.is_visible()
    page.set_viewport_size({"width": 600, "height": 900})
    page.locator("#winners .ratio").first.wait_for(state="hidden")
    assert page.inner_text("#winners tbody").count("★") == 16


def test_a_large_heat_map_keeps_the_winners_mark(report):
    pairs = [(a, b) for a in range(20) for b in range(20)]
    trials = tuple(Trial(f"A={a}, B={b}", {"A": a, "B": b}, 1.0 + a + b) for a, b in pairs)
    page = report([Tuning(winner_key(), "A=0, B=0", trials, {}, 1.0)])
    assert sum(map(len, traces(page, "heat")[0]["z"])) == 400
    assert list(filter(None, texts(page, "#heat .heatmap-label"))) == ["★"]
