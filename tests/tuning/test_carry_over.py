"""On a miss, the kernel's winner from elsewhere is the stand-in and the first candidate."""

import pytest
import torch

import cachetune
from tests.tables import EDITED, LIBRARY, entry, favouring, ran, write
from tests.tools.manifest.conftest import command, library

__all__ = ["command", "library"]


@pytest.fixture(params=["source", "toolchain", "dtype", "gpu"])
def changed(request, simulated, library, monkeypatch):
    """Makes the call after one change. Before that, 64 has won."""
    simulated.cost = favouring(64)
    library(LIBRARY).ran()
    simulated.cost = favouring(32)
    simulated.timed.clear()
    if request.param == "toolchain":
        monkeypatch.setattr("cachetune._triton.toolchain.toolchain", lambda: "triton 9.9.9 abc")
    if request.param == "gpu":
        simulated.name = "Simulated H200"
    module = library(EDITED if request.param == "source" else LIBRARY)
    return lambda: module.ran(dtype=torch.int32 if request.param == "dtype" else torch.float32)


@pytest.mark.parametrize("mode", ["frozen", "background"])
def test_it_stands_in(changed, mode, warned, command):
    cachetune.configure(mode=mode)
    assert (changed(), warned()) == (64, [])
    assert len(command("ls", "--json").data[0]["winners"]) == 1


@pytest.mark.parametrize("search", ["exhaustive", "staged", "coordinate_descent"])
def test_it_is_the_first_candidate(simulated, changed, search):
    cachetune.configure(search=search)
    assert changed() == 32
    assert simulated.timed[0].kwargs == {"BLOCK": 64}


def test_strict_still_raises(changed):
    with cachetune.configure(mode="strict"), pytest.raises(cachetune.CacheMissError):
        changed()


def test_the_same_sizes_under_the_latest_source_go_before_other_sizes(simulated, library):
    for number, (block, n) in enumerate([(16, 5), (16, 5), (64, 5), (32, 6)]):
        simulated.cost = favouring(block)
        module = library(LIBRARY.replace("+ 0", f"+ {number} - {number}"))
        module.ran(n)
    cachetune.configure(mode="frozen")
    assert (module.ran(5), module.ran(7)) == (64, 32)


def test_a_namesake_in_another_module_is_no_version(simulated, library, tmp_path, monkeypatch):
    simulated.cost = favouring(64)
    library(LIBRARY).ran()
    (tmp_path / "namesake.py").write_text("if True:" + EDITED)
    monkeypatch.syspath_prepend(tmp_path)
    cachetune.configure(mode="frozen")
    assert __import__("namesake").ran() == 16


def test_a_tables_nearest_sizes_go_before_the_stores_and_its_other_gpus_after(simulated, tmp_path):
    table = write(tmp_path / "t.json", entry(32, n=100), entry(16, n=5, gpu="A100"), entry(32, dtypes=["x"]))
    elsewhere = write(tmp_path / "other.json", entry(32, gpu="A100"))
    with cachetune.configure(mode="frozen", tables=elsewhere):
        assert ran() == 32
    simulated.cost = favouring(64)
    ran(n=6)
    with cachetune.configure(mode="frozen", tables=table):
        assert ran() == 32
    with cachetune.configure(mode="frozen", tables=elsewhere):
        assert ran() == 64


def test_frozen_warns_once_if_it_has_only_the_first_config(simulated, warned):
    cachetune.configure(mode="frozen")
    assert (ran(), ran(n=6)) == (16, 16)
    [warning] = warned()
    assert "mark" in warning
    assert "first config [BLOCK=16" in warning
