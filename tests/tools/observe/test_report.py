import dataclasses
import sys

import pytest

from cachetune.core.records import AS_CALLED, Failure, FailureKind, Trial, Tuning
from cachetune.store import open_store
from cachetune.tools.cli.main import main
from cachetune.tools.observe.report import content
from tests.store.samples import binary, winner_key
from tests.tools.manifest.conftest import command
from tests.tools.observe.pages import address, browser, choose, click, report, rows, texts, traces
from tests.tools.observe.searches import LARGE, SMALL, search

__all__ = ["browser", "command", "report"]

MARKUP = '</script><!--<img src=x onerror="window.injected=1"><a href="x">a</a><b>&amp; %{y} $style'


def test_a_key_shows_times_spread_resources_and_failures(report):
    page = report([LARGE, SMALL])
    first = ["BLOCK=64, num_warps=4", "10.0 µs", "1.00×", "0", "40", "", "9.00 µs – 12.0 µs", "9"]  # noqa: RUF001
    assert rows(page, "configs")[0][:8] == first
    assert rows(page, "failures") == [
        ["BLOCK=1024, num_warps=8", "resources", "needs 300000 bytes of shared memory"]
    ]
    plain, spilling, winner = traces(page, "times")
    assert (winner["y"], plain["y"], spilling["y"]) == ([10], [11, 12, 15], [30])
    assert spilling["error_y"]["array"] == pytest.approx([6])
    assert spilling["error_y"]["arrayminus"] == pytest.approx([3])
    assert page.locator("#times .point").count() == 5
    choose(page, "Key", "n=4096")
    assert "BLOCK=128, num_warps=4" in page.inner_text("#winner")
    assert traces(page, "times")[2]["y"] == [40]


def test_the_heat_map_follows_the_chosen_parameters(report):
    page = report([SMALL])
    assert traces(page, "heat")[0]["text"] == [
        ["★ 10.0 µs", "12.0 µs", "30.0 µs†"],
        ["11.0 µs", "15.0 µs", ""],
    ]
    assert page.locator("#heat .xtick").all_text_contents()[-3:] == ["64", "128", "1024"]
    choose(page, "Across", "num_warps")
    assert traces(page, "heat")[0]["text"] == [["★ 10.0 µs", ""], ["", "11.0 µs"]]


def test_winners_costs_and_losers_across_shapes(report):
    page = report([LARGE, SMALL])
    assert rows(page, "winners", "thead") == [["BLOCK", "64", "128"]]
    assert rows(page, "winners") == [["n=512", "10.0 µs", "★", "1.20×"], ["n=4096", "40.0 µs", "2.00×", "★"]]  # noqa: RUF001
    assert [row[1:4] for row in rows(page, "cost")] == [["3.00 s", "500 ms", "3.50 s"]] * 2
    assert [(row[0], row[1][:4], row[3]) for row in rows(page, "never")] == [
        ("BLOCK=1024, num_warps=8", "", "2"),
        ("BLOCK=1024, num_warps=4", "2.50", "0"),
        ("BLOCK=128, num_warps=8", "1.25", "0"),
        ("BLOCK=64, num_warps=8", "1.10", "0"),
    ]


def test_a_winner_that_spills_is_marked_wherever_it_shows(report):
    page = report([search(1, [3, 3, 3, 3, 1, None]), SMALL])
    _, spilling, winner = traces(page, "times")
    assert (winner["name"], winner["marker"]["color"]) == ("winner, spills", spilling["marker"]["color"])
    assert texts(page, "#winner .spills") == ["12 spills"]
    assert traces(page, "heat")[0]["text"][0][2] == "★ 1.00 ms†"
    assert [row[2][-2:] for row in rows(page, "winners")] == ["★†", "×†"]  # noqa: RUF001
    choose(page, "Key", "n=512")
    _, spilling, winner = traces(page, "times")
    assert winner["name"] == "winner" and winner["marker"]["color"] != spilling["marker"]["color"]
    assert texts(page, "#winner .spills") == []
    click(page, "#views a")
    assert rows(page, "kernels")[0][:4] == ["add", "1", "2", "1"]


def test_the_heat_map_marks_a_winner_that_is_not_the_fastest_in_its_cell(report):
    page = report(
        [dataclasses.replace(SMALL, winner="BLOCK=64, num_warps=8")], at="#kernel=add&x=BLOCK&y=BLOCK"
    )
    assert traces(page, "heat")[0]["text"][0][0] == "★ 11.0 µs"


def test_winners_with_equal_parameters_are_told_apart(report):
    trials = [Trial(f"BLOCK=64, pre_hook={hook}", {"BLOCK": 64}, 1.0) for hook in ("zero", "fill")]
    page = report([Tuning(winner_key(n), trials[n].config, tuple(trials), {}, 1.0) for n in (0, 1)])
    assert rows(page, "winners", "thead") == [["config", *(each.config for each in trials)]]


def test_one_of_a_thing_is_singular(report, capsys):
    page = report([SMALL])
    assert texts(page, "main > .figures > span")[:4] == ["6 configs", "1 key", "5 timings", "1 failure"]
    assert capsys.readouterr().out.endswith(": 1 kernel, 1 key\n")
    click(page, "#views a")
    assert texts(page, "main > .figures > span")[:2] == ["1 kernel", "1 key"]


def test_the_trimmed_list_is_that_of_table_trim(report, command):
    close = search(1, [1.02, 2, 1, 2, 2, None])
    too_far = search(2, [1.04, 1, 1.04, 2, 2, None], dtypes="fp16")
    superseded = search(3, [2, 2, 2, 2, 1, None], source="s0", created=1.0)
    page = report([SMALL, close, too_far, superseded])
    printed = command("table", "trim").out
    assert page.text_content("#trimmed pre") == printed[printed.index("configs = [") :].strip()
    assert "2 of 6 configs, at most 2.0% slower on 3 keys" in printed
    assert texts(page, "#trimmed .figures > span")[:2] == ["2 of 6 configs", "2% slower at most, on 3 keys"]


def test_the_dark_theme_reaches_the_plots(report):
    def lightness():
        read = "([selector, name]) => getComputedStyle(document.querySelector(selector))[name]"
        grounds = [
            ("body", "backgroundColor"),
            *((f"#{x} .main-svg", "backgroundColor") for x in ("times", "heat")),
        ]
        inks = [("h1", "color"), ("#times .xtick text", "fill"), ("#times .legendtext", "fill")]
        colors = [page.evaluate(read, list(each)) for each in grounds + inks]
        return [int(color.split(",")[1]) > 128 for color in colors]

    page = report([SMALL])
    assert lightness() == [True] * 3 + [False] * 3
    page.evaluate("document.querySelector('h1').id = 'stale'")
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("h1:not(#stale)")
    assert lightness() == [False] * 3 + [True] * 3


def test_markup_stays_text(report, tmp_path, command):
    trials = (
        Trial(MARKUP, {MARKUP: MARKUP, "__proto__": 1}, 0.5, 0.4, 0.6, 3),
        Trial("plain\udc80", {MARKUP: "<i>2</i>", "__proto__": 2}, 0.7, 0.6, 0.8, 3),
        Trial("failing", {}, failure=Failure(FailureKind.COMPILE, MARKUP)),
    )
    odd = f"{MARKUP}#&key.n=1+%41\udc80"
    for value, dtypes in [("1", "fp32"), (odd, "fp32"), ("1", MARKUP), ("2", MARKUP), ("3", MARKUP)]:
        key = winner_key(value, kernel=MARKUP, gpu=MARKUP, dtypes=dtypes, options=MARKUP)
        open_store().put_tuning(Tuning(key, MARKUP, trials, {}, 1000.0, False, 1.0, 1.0, name=MARKUP))
    command("export", tmp_path / "<i>.zip")
    page = report([SMALL], "--before", tmp_path / "<i>.zip")
    foreign = "img, i, svg a, svg tspan[style*=bold]"
    assert rows(page, "kernels")[0][0] == MARKUP
    click(page, "nav a")
    click(page, "#entries tbody tr:last-child a")
    click(page, "#winners tbody tr:last-child a")
    chosen = address(page)
    page.reload()
    assert (address(page), page.locator("#notice").count()) == (chosen, 0)
    assert page.text_content("#key :checked").startswith(f"n={odd[:-1]}")
    assert page.text_content("h1") == rows(page, "configs")[0][0] == rows(page, "failures")[0][2] == MARKUP
    assert page.text_content("#heat .xtitle") == MARKUP
    assert "<i>2</i>" in texts(page, "#heat .xtick")
    page.locator("#times .point").last.hover(force=True)
    assert MARKUP in page.text_content("#times .hovertext")
    assert page.locator(foreign).count() == 0
    click(page, "#views > a")
    page.locator("#shifts .point").last.hover(force=True)
    assert MARKUP in page.text_content("#shifts .hovertext")
    page.get_by_label("Filter kernels").fill("<i>nothing")
    assert "<i>nothing" in page.text_content("main .empty")
    assert page.locator(foreign).count() == 0
    assert page.evaluate("window.injected") is None


def test_300_kernels_draw_only_the_one_on_show(report, tmp_path):
    page = report(
        [search(n, [1, 2, 3, 4, 5, None], kernel=f"kernel_{i}") for i in range(300) for n in (1, 2)]
    )
    assert (page.locator("nav a").count(), page.locator(".js-plotly-plot").count()) == (300, 0)
    page.get_by_label("Filter kernels").fill("KERNEL_29")
    assert page.locator("nav a:visible").count() == 11
    for name in ("kernel_297", "kernel_299"):
        page.locator("nav a", has_text=name).click()
        page.locator("h1", has_text=name).wait_for()
        assert page.locator(".js-plotly-plot").count() == 2
    assert (tmp_path / "report.html").stat().st_size < 7e6


def test_a_kernel_with_one_untimed_config(report):
    only = Tuning(winner_key(kernel="lone"), "BLOCK=64", (Trial("BLOCK=64", {"BLOCK": 64}),), {}, 1000.0)
    page = report([only, SMALL], "lo*")
    assert page.locator("nav b").all_text_contents() == ["lone"]
    assert rows(page, "configs")[0][:2] == ["BLOCK=64", "not timed"]


def test_plain_kernels_are_listed_with_or_without_searches(report):
    for stored in (binary(64, kernel="norm"), binary(128, kernel="norm")):
        open_store().put_binary(dataclasses.replace(stored, config=AS_CALLED, compile_ms=200.0), b"")
    open_store().put_binary(binary(), b"")
    assert rows(report([]), "plain") == [["norm", "sm_90", "2", "400 ms"]]
    page = report([SMALL])
    assert len(rows(page, "plain")) == len(rows(page, "kernels")) == 1


def test_a_config_that_wins_elsewhere_is_not_offered_for_deletion():
    other_gpu = search(512, [2, 1, 2, 2, 2, None], gpu="A100")
    other_list = dataclasses.replace(SMALL, decisions={"shorter list": "BLOCK=128, num_warps=8"})
    other_source = search(512, [2, 2, 1, 2, 2, None], source="s2")
    [kernel] = content.kernels([other_list, other_gpu, other_source], [])
    [ours] = [entry for entry in kernel["entries"] if entry["label"] == "H100; source s1"]
    assert {row["config"] for row in ours["never"]} == {
        "BLOCK=128, num_warps=4",
        "BLOCK=1024, num_warps=4",
        "BLOCK=1024, num_warps=8",
    }


def test_errors_leave_an_earlier_report_alone(tmp_path, capsys, monkeypatch):
    (path := tmp_path / "report.html").write_text("earlier")
    assert main(["report", "-o", str(path)]) == 1
    assert "nothing to report" in capsys.readouterr().err
    open_store().put_tuning(SMALL)
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert main(["report", "-o", str(path)]) == 1
    assert "cachetune[report]" in capsys.readouterr().err
    assert path.read_text() == "earlier"
