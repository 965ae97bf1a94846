"""Opens reports in Chromium, and reads them."""

import shutil

import pytest

from cachetune.store import open_store
from cachetune.tools.cli.main import main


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
    page.set_default_timeout(120_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))

    def show(tunings, *words, at="", width=1400):
        for tuning in tunings:
            open_store().put_tuning(tuning)
        assert main(["report", "-o", str(path), *map(str, words)]) == 0
        page.goto("about:blank")
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(path.as_uri() + at)
        return page

    yield show
    page.close()
    assert problems == []


def after(page, action):
    """Does something that changes the address, and waits until the page has followed."""
    page.evaluate("window.followed = false; addEventListener('hashchange', () => followed = true); 0")
    action()
    page.wait_for_function("() => followed")


def choose(page, menu, label):
    after(page, lambda: page.get_by_label(menu, exact=True).select_option(label=label))


def click(page, selector):
    after(page, page.locator(selector).first.click)


def visit(page, address):
    after(page, lambda: page.evaluate("address => location.hash = address", address))


def address(page):
    return page.evaluate("location.hash")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def rows(page, section, part="tbody"):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f"#{section} {part} tr", cells)


def traces(page, section):
    page.wait_for_selector(f"#{section} .main-svg")
    return page.eval_on_selector(f"#{section} .js-plotly-plot", "plot => plot.data")
