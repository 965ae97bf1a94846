import dataclasses
import shutil
import sys

import pytest

from cachetune.core.records import AS_CALLED, Failure, FailureKind, Trial, Tuning
from cachetune.store import open_store
from cachetune.tools.cli.main import main
from cachetune.tools.observe.report import content
from tests.store.samples import binary, winner_key

MARKUP = '</script><!--<img src=x onerror="window.injected=1"><a href="x">a</a><b>&amp; %{y} $style'


def trial(block, warps, ms):
    name, params = f"BLOCK={block}, num_warps={warps}", {"BLOCK": block, "num_warps": warps}
    if ms is None:
        return Trial(
            name, params, failure=Failure(FailureKind.RESOURCES, "needs 300000 bytes of shared memory")
        )
    spills = 12 if block == 1024 else 0
    return Trial(name, params, ms, 0.9 * ms, 1.2 * ms, 9, compile_ms=250.0, registers=40, spills=spills)


def search(n, times, **parts):
    """`times` are those of BLOCK 64, 128 and 1024, each with 4 warps and then 8."""
    trials = tuple(map(trial, [64, 64, 128, 128, 1024, 1024], [4, 8] * 3, times))
    winner = min((each for each in trials if each.ms), key=lambda each: each.ms).config
    return Tuning(winner_key(n, **parts), winner, trials, {"list": winner}, 1000.0, False, 3.0, 0.5)


SMALL = search(512, [0.010, 0.011, 0.012, 0.015, 0.030, None])
LARGE = search(4096, [0.080, 0.060, 0.040, 0.050, 0.100, None])


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium: run .ci/install-browser")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def report(browser, tmp_path):
    """`report(tunings)` stores them and opens their report. Any script error or request fails the test."""
    pytest.importorskip("plotly")
    page, path, problems = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))

    def show(tunings, *patterns):
        for tuning in tunings:
            open_store().put_tuning(tuning)
        assert main(["report", "-o", str(path), *patterns]) == 0
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def rows(page, section):
    return [row.locator("td").all_text_contents() for row in page.locator(f"#{section} tbody tr").all()]


def traces(page, section):
    page.wait_for_selector(f"#{section} .main-svg")
    return page.eval_on_selector(f"#{section} .js-plotly-plot", "plot => plot.data")


def test_a_key_shows_times_spread_resources_and_failures(report):
    page = report([LARGE, SMALL])
    first = ["BLOCK=64, num_warps=4", "10.0 µs", "9.00 µs – 12.0 µs", "1.00×", "9", "40", "0"]  # noqa: RUF001
    assert rows(page, "configs")[0][:7] == first
    assert rows(page, "failures") == [
        ["BLOCK=1024, num_warps=8", "resources", "needs 300000 bytes of shared memory"]
    ]
    plain, spilling, winner = traces(page, "times")
    assert (winner["y"], plain["y"], spilling["y"]) == ([10], [11, 12, 15], [30])
    assert spilling["error_y"]["array"] == pytest.approx([6])
    assert spilling["error_y"]["arrayminus"] == pytest.approx([3])
    assert page.locator("#times .point").count() == 5
    page.get_by_label("Key").select_option("n=4096")
    assert "BLOCK=128, num_warps=4" in page.inner_text("#winner")
    assert traces(page, "times")[2]["y"] == [40]


def test_the_heat_map_follows_the_chosen_parameters(report):
    page = report([SMALL])
    assert traces(page, "heat")[0]["text"] == [
        ["★ 10.0 µs", "12.0 µs", "30.0 µs"],
        ["11.0 µs", "15.0 µs", ""],
    ]
    assert page.locator("#heat .xtick").all_text_contents()[-3:] == ["64", "128", "1024"]
    page.get_by_label("Across").select_option("num_warps")
    assert traces(page, "heat")[0]["text"] == [["★ 10.0 µs", ""], ["", "11.0 µs"]]


def test_winners_costs_and_losers_across_shapes(report):
    page = report([LARGE, SMALL])
    assert traces(page, "winners")[0]["z"] == [pytest.approx([1, 2]), pytest.approx([1.2, 1])]
    assert [(bars["name"], bars["x"]) for bars in traces(page, "cost")] == [
        ("compiling", [3, 3]),
        ("timing", [0.5, 0.5]),
    ]
    assert [(row[0], row[1][:4], row[3]) for row in rows(page, "never")] == [
        ("BLOCK=1024, num_warps=8", "", "2"),
        ("BLOCK=1024, num_warps=4", "2.50", "0"),
        ("BLOCK=128, num_warps=8", "1.25", "0"),
        ("BLOCK=64, num_warps=8", "1.10", "0"),
    ]


def test_markup_stays_text(report):
    trials = (
        Trial(MARKUP, {MARKUP: MARKUP, "__proto__": 1}, 0.5, 0.4, 0.6, 3),
        Trial("plain\udc80", {MARKUP: "<i>2</i>", "__proto__": 2}, 0.7, 0.6, 0.8, 3),
        Trial("failing", {}, failure=Failure(FailureKind.COMPILE, MARKUP)),
    )
    key = winner_key(MARKUP, kernel=MARKUP, gpu=MARKUP, dtypes=MARKUP, options=MARKUP)
    page = report([Tuning(key, MARKUP, trials, {}, 1000.0, False, 1.0, 1.0), SMALL])
    foreign = "img, i, svg a, svg tspan[style*=bold]"
    assert MARKUP[:30] in "".join(page.locator("#cost .ytick").all_text_contents())
    assert page.locator(foreign).count() == 0
    page.locator("nav a").first.click()
    page.wait_for_selector("#winners .main-svg")
    assert page.text_content("h1") == rows(page, "configs")[0][0] == rows(page, "failures")[0][2] == MARKUP
    assert page.text_content("#heat .xtitle") == MARKUP
    assert "<i>2</i>" in page.locator("#heat .xtick").all_text_contents()
    page.locator("#times .point").last.hover(force=True)
    assert MARKUP in page.text_content("#times .hovertext")
    assert page.locator(foreign).count() == 0
    assert page.evaluate("window.injected") is None


def test_300_kernels_draw_only_the_one_on_show(report, tmp_path):
    page = report(
        [search(n, [1, 2, 3, 4, 5, None], kernel=f"kernel_{i}") for i in range(300) for n in (1, 2)]
    )
    assert (page.locator("nav a").count(), page.locator(".js-plotly-plot").count()) == (300, 1)
    page.get_by_label("Filter kernels").fill("KERNEL_29")
    assert page.locator("nav a:visible").count() == 11
    for name in ("kernel_297", "kernel_299"):
        page.locator("nav a", has_text=name).click()
        page.locator("h1", has_text=name).wait_for()
        assert page.locator(".js-plotly-plot").count() == 4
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
    other_dtype = search(512, [2, 1, 2, 2, 2, None], dtypes="fp16")
    other_list = dataclasses.replace(SMALL, decisions={"shorter list": "BLOCK=128, num_warps=8"})
    other_source = search(512, [2, 2, 1, 2, 2, None], source="s2")
    kernels = content.kernels([other_list, other_dtype, other_source])
    ours = next(kernel for kernel in kernels if (kernel["dtypes"], kernel["source"]) == ("fp32", "s1"))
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
