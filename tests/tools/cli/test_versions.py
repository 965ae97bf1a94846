import pytest

import cachetune
from tests.tables import EDITED, LIBRARY, entries_in, favouring
from tests.tools.manifest.conftest import library

__all__ = ["library"]


@pytest.fixture
def sources(simulated, library, command):
    """The old source, with two keys, and the new one."""
    simulated.compiles, simulated.cost = True, favouring(64)
    old = library(LIBRARY)
    old.ran(5), old.ran(6)
    simulated.cost = favouring(32)
    library(EDITED).ran(5)
    new, old = command("ls", "--json").data[0]["versions"]
    assert (old["superseded"], new["superseded"]) == (True, False)
    return old["source"], new["source"]


def stored(command, *words):
    [kernel] = command(*words, "ls", "--json").data
    return sorted(each["source"] for each in kernel["winners"]), kernel["binaries"]["sm_90"]


def test_listings_tell_them_apart(sources, command):
    old, new = sources
    for words in (["ls"], ["show", "kernel"], ["inspect", "kernel"]):
        lines = command(*words).out.splitlines()
        assert {"superseded" in line for line in lines if f"{old}, triton 3." in line} == {True}
        assert {"superseded" in line for line in lines if f"{new}, triton 3." in line} == {False}
    assert command("inspect", "kernel", "winner").code == 1
    assert command("inspect", "kernel", "winner,latest", "--json").data[0]["source"] == new
    assert command("inspect", "kernel", f"BLOCK=16,source={old}", "--json").data[0]["superseded"]


def test_export_filters_by_them(sources, command, tmp_path):
    old, new = sources
    for number, (words, wanted) in enumerate([(["--latest"], [new]), (["--source", old[:5]], [old] * 2)]):
        assert command("export", tmp_path / f"{number}.zip", *words).code == 0
        with cachetune.configure(dir=tmp_path / "node", mounts=[tmp_path / f"{number}.zip"]):
            assert stored(command) == (wanted, 3)
    assert "has nothing of Triton 2.1" in command("export", tmp_path / "no.zip", "--triton", "2.1").err


def test_prune_filters_by_them(sources, command):
    assert command("prune", "--source", "nothing").code == 1
    assert command("prune", "--superseded").code == 0
    assert stored(command) == ([sources[1]], 3)
    assert command("prune", "--superseded", "--json").data["entries"] == 0
    assert command("prune", "--triton", "3").code == 0
    assert command("ls", "--json").data == []


def test_a_table_leaves_superseded_sources_out(sources, command, tmp_path):
    assert "left out 2 of superseded" in command("table", "export", tmp_path / "t.json").out
    [entry] = entries_in(tmp_path / "t.json")
    assert (entry["source"][:8], entry["config"]["BLOCK"]) == (sources[1], 32)
    command("table", "export", tmp_path / "t.json", "--source", sources[0])
    assert [each["config"]["BLOCK"] for each in entries_in(tmp_path / "t.json")] == [64, 64]


def test_a_namesake_or_a_search_on_another_gpu_supersedes_nothing(
    simulated, library, command, tmp_path, monkeypatch
):
    library(LIBRARY).ran()
    (tmp_path / "other_namesake.py").write_text("if True:" + LIBRARY.replace("+ 0", "- 0"))
    monkeypatch.syspath_prepend(tmp_path)
    __import__("other_namesake").ran()
    simulated.name = "Simulated H200"
    library(EDITED).ran()
    assert command("prune", "--superseded", "--json").data["entries"] == 0
    assert command("table", "export", tmp_path / "t.json", "--json").data["entries"] == 3
