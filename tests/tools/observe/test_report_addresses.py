"""The report's addresses and its filter."""

import pytest

from tests.tools.observe.pages import address, after, browser, choose, click, report, rows, texts, visit
from tests.tools.observe.searches import LARGE, LARGE_TIMES, SMALL, SMALL_TIMES, search

__all__ = ["browser", "report"]

NAMESAKE = search(7, LARGE_TIMES, module="other.ops", source="s2")


def chosen(page):
    fields = [page.input_value(f"#{name}") for name in ("key", "across", "up", "filter")]
    return [page.text_content("h1"), *fields]


def test_an_address_keeps_its_meaning_in_a_later_report(report):
    page = report([SMALL, LARGE, search(1, SMALL_TIMES, kernel="mul")])
    page.get_by_label("Filter kernels").fill("ad")
    click(page, "nav a")
    untouched = address(page)
    choose(page, "Key", "n=4096")
    choose(page, "Across", "num_warps")
    choose(page, "Up", "BLOCK")
    wanted, kept = ["add", "n=4096", "num_warps", "BLOCK", "ad"], address(page)
    page.reload()
    assert chosen(page) == wanted
    in_front = [search(n, LARGE_TIMES, gpu="A100") for n in (1, 2, 512, 4096)]
    more = [search(1, SMALL_TIMES, kernel="abs"), search(8, SMALL_TIMES), NAMESAKE, *in_front]
    page = report(more, at=kept)
    assert chosen(page) == wanted and texts(page, "#entries .current a") == ["H100"]
    assert texts(page, "nav a") == ["addlib", "addother.ops"] and not texts(page, "#notice")
    visit(page, untouched)
    assert chosen(page)[1] == "n=512" and texts(page, "#entries .current a") == ["H100"]


def test_back_and_forward_retrace_the_choices(report):
    page = report([SMALL, LARGE, search(1, SMALL_TIMES, kernel="mul")])
    click(page, "nav a")
    page.get_by_label("Filter kernels").press_sequentially("add")
    choose(page, "Key", "n=4096")
    choose(page, "Across", "num_warps")
    after(page, page.go_back)
    assert chosen(page) == ["add", "n=4096", "BLOCK", "num_warps", "add"]
    after(page, page.go_back)
    assert chosen(page)[1] == "n=512"
    after(page, page.go_back)
    assert (texts(page, "h1"), page.input_value("#filter")) == (["All kernels"], "")
    after(page, page.go_forward)
    assert chosen(page) == ["add", "n=512", "BLOCK", "num_warps", "add"]


def test_a_choice_keeps_the_focus_and_the_place(report):
    page = report([search(n, SMALL_TIMES) for n in range(50)])
    page.focus("#key")
    for _ in range(2):
        after(page, lambda: page.keyboard.press("ArrowDown"))
    assert page.input_value("#key") == "n=2"
    place = "[scrollY, document.querySelector('#winners .scroll').scrollTop]"
    page.locator("#winners a").last.scroll_into_view_if_needed()
    before = page.evaluate(place)
    after(page, lambda: page.locator("#winners a").last.dispatch_event("click"))
    assert page.input_value("#key") == "n=49"
    assert page.evaluate(place) == before and min(before) > 0


def test_namesakes_have_an_address_each(report):
    without_modules = [search(n, SMALL_TIMES, module="", source=f"s{n}") for n in (3, 4)]
    page = report([SMALL, NAMESAKE, *without_modules], at="#kernel=add")
    assert "Several kernels are named add" in page.text_content("#notice")
    assert texts(page, "#notice a") == ["add@s3", "add@s4", "lib.add", "other.ops.add"]
    assert texts(page, "nav small") == ["source s3", "source s4", "lib", "other.ops"]
    for name, n in [("other.ops.add", 7), ("add@s4", 4), ("lib.add", 512)]:
        visit(page, f"#kernel={name}")
        assert texts(page, "#shared") == [f"The only key is n={n}."]


def test_a_short_address_is_enough(report):
    page = report([SMALL, LARGE, search(9, SMALL_TIMES, gpu="A100")], at="#kernel=add&key.n=9")
    assert texts(page, "#entries .current a") == ["A100"] and not texts(page, "#notice")
    assert address(page).startswith("#kernel=lib.add&entry=")


def test_an_address_that_no_longer_fits_says_so(report):
    page = report([SMALL, LARGE])
    for stale, words, title in [
        ("#12", "names no kernel", "All kernels"),
        ("#kernel=lib.gone", "no kernel lib.gone", "All kernels"),
        ("#kernel=moved.add", "no kernel moved.add. It has: lib.add", "All kernels"),
        ("#kernel=%zz<b>", "no kernel %zz<b>", "All kernels"),
        ("#kernel=lib.add&key.n=3", "no key n=3", "add"),
        ("#kernel=lib.add&x=BK", "no parameter BK", "add"),
        ("#kernel=lib.add&before=abc", "no earlier version abc", "add"),
        ("#view=changes", "compares nothing", "All kernels"),
        ("#kernel=lib.add&entry=abc&key.n=4096", "no entry abc", "add"),
    ]:
        visit(page, stale)
        assert words in page.text_content("#notice") and texts(page, "h1") == [title]
    page.reload()
    assert "no entry abc" in page.text_content("#notice") and page.input_value("#key") == "n=4096"
    choose(page, "Key", "n=512")
    assert not texts(page, "#notice")


@pytest.fixture
def library(report):
    kernels = ["chunk_fwd_kernel_h", "chunk_kda_bwd_kernel", "chunk_kda_fwd_kernel_h_o"]
    return report([search(1, SMALL_TIMES, module="hidden", kernel=name) for name in kernels])


def test_the_filter_takes_words_and_patterns(library):
    plain, backward, forward = texts(library, "nav a")
    for typed, wanted in [
        ("kda ", [backward, forward]),
        ("*kda*", [backward, forward]),
        (" FWD  kda", [forward]),
        ("*_h", [plain]),
        ("chunk_???_kernel*", [plain]),
        (" ", [plain, backward, forward]),
    ]:
        library.get_by_label("Filter kernels").fill(typed)
        assert texts(library, "nav a") == [row[0] for row in rows(library, "kernels")] == wanted


def test_the_filter_fits_only_what_shows_and_says_when_nothing_does(library):
    for typed in ("H100", "fp32", "hidden", "chunk.fwd", "([\\"):
        library.get_by_label("Filter kernels").fill(typed)
        assert texts(library, "nav a") == []
        assert texts(library, ".empty") == [f"No {x} matches “{typed}”." for x in ("tuned kernel", "kernel")]
