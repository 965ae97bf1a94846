"""The manual's examples run, its links lead somewhere, and it covers the public surface."""

import dataclasses
import re

import pytest

import cachetune
from cachetune.core.settings import Settings
from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(script, page):
    assert script("\n".join(examples(page))).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        if "://" not in path:
            target = page.parent / path if path else page
            assert target.exists(), link
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], (
                link
            )


def test_every_public_name_and_setting_is_in_the_reference():
    reference, settings = ((ROOT / "docs" / name).read_text() for name in ("api.md", "settings.md"))
    assert [name for name in cachetune.__all__ if not re.search(rf"`{name}\b", reference)] == []
    assert [field.name for field in dataclasses.fields(Settings) if f"`{field.name}`" not in settings] == []
