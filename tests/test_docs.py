"""The manual's examples run, its links lead somewhere, and it covers the public surface."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cachetune
from cachetune.core.settings import Settings
from cachetune.tools.cli.main import COMMANDS
from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(script, page):
    assert script("\n".join(examples(page))).returncode == 0


def test_the_deployment_pages_commands_end_in_a_sealed_run(tmp_path):
    page = ROOT / "docs/deployment.md"
    (tmp_path / "app.py").write_text(examples(page, "py")[0])
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for number, step in enumerate(examples(page, "sh")[0].split("\n\n")):
        environment["CACHETUNE_DIR"] = str(tmp_path / f"machine-{number}")
        done = subprocess.run(
            ["bash", "-ec", step], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    assert "--mode sealed" in step
    assert done.stdout == "2048.0\n"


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


def test_every_command_is_in_the_reference():
    table = (ROOT / "docs/command-line.md").read_text().partition("| Command |")[2].partition("\n\n")[0]
    assert [name for name in COMMANDS if f"`{name}`" not in table] == []


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("cachetune/**/*.py"), *ROOT.glob("heuristics/*.py"), *ROOT.glob("examples/*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_table_of_packages_is_the_import_contract():
    layers = re.search(r"layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    packages = [name for name in re.findall(r"\w+", layers) if (ROOT / "cachetune" / name).is_dir()]
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == packages
    assert [name for name in packages if not (ROOT / "tests" / name).is_dir()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_and_tests_that_a_page_names_exist(page):
    packages = "|".join(path.name for path in (ROOT / "cachetune").iterdir() if path.is_dir())
    named = re.findall(rf"[` ](tests/[\w/.-]*\w|(?:{packages})/[\w/]+\.py)", page.read_text())
    assert [
        name for name in named if not ((ROOT / name).exists() or (ROOT / "cachetune" / name).exists())
    ] == []
