"""The `prepare` setting."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import cachetune
from cachetune.compiler import feed
from cachetune.core import events
from tests.conftest import ROOT
from tests.tables import write

LIBRARY = """
    import triton, triton.language as tl
    STEP = tl.constexpr(1)

    @triton.autotune([triton.Config({"B": b}, num_stages=s) for b in (1, 2, 4) for s in (2, 3, 4)], [])
    @triton.jit
    def tuned(out, B: tl.constexpr):
        tl.store(out, B + STEP)

    @triton.jit
    def plain(out):
        tl.store(out + 1, 7)

    def step(out):
        tuned[(1,)](out)
        plain[(1,)](out)
        return out
"""


@pytest.fixture
def recorded(simulated, installed, library, work, monkeypatch):
    """The library, as imported by a new process, after its step was recorded without a compile."""
    monkeypatch.setattr(feed, "CHILD", "tests.doubles.ahead_child")
    with cachetune.record(work):
        cachetune.prepare(library(LIBRARY).step, torch.zeros(2))
    simulated.compiles, simulated.cost = True, lambda settings: 1 / settings["B"] + settings["num_stages"]
    return library(LIBRARY)


def prepare_from(manifest, **settings):
    cachetune.configure(prepare=manifest, **settings)
    cachetune.install()
    assert cachetune.wait_for_compiles(200)


def test_the_programs_calls_find_their_binaries(recorded, work, counted, warned):
    prepare_from(work)
    assert (counted.compiles, counted.jit_compiles) == (9, 1)
    assert recorded.step(torch.zeros(2)).tolist() == [5, 7]
    assert (counted.compiles, counted.jit_compiles, counted.searches, warned()) == (9, 1, 1, [])


def test_it_compiles_no_loser_of_a_stored_search(simulated, recorded, work, counted):
    simulated.compiles = False
    recorded.step(torch.zeros(2))
    prepare_from(work)
    assert (counted.compiles, counted.jit_compiles) == (1, 1)


def test_a_staged_search_gets_each_tile_first(recorded, work):
    finished = []
    stop = events.subscribe(
        lambda event: isinstance(event, events.CompileFinished) and finished.append(event)
    )
    try:
        prepare_from(work, search="staged", jobs=1)
    finally:
        stop()
    stages = [event.started.options["num_stages"] for event in finished if event.started.kernel == "tuned"]
    assert stages[:3] == [3, 3, 3] and len(stages) == 9


def test_the_programs_globals_stay_its_own(recorded, work, counted):
    import triton.language as tl

    recorded.STEP = step = tl.constexpr(10)
    cachetune.configure(prepare=work)
    assert recorded.step(torch.zeros(2)).tolist() == [14, 7]
    assert cachetune.wait_for_compiles(200) and recorded.STEP is step
    assert recorded.step(torch.zeros(2)).tolist() == [14, 7]


def test_a_stale_manifest_costs_a_warning(recorded, work, library, counted, warned):
    edited = library(LIBRARY.replace("B + STEP", "B * 10"))
    prepare_from(work)
    [warning] = warned()
    assert "1 of its 2 calls are left out, such as line 1: tuned: has changed" in warning
    assert (counted.compiles, counted.jit_compiles) == (0, 1) and edited.step(torch.zeros(2)).tolist() == [
        40,
        7,
    ]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda work: work.unlink(), "there is no such file"),
        (lambda work: work.write_bytes(b"PK\3\4"), "is a zip file"),
        (lambda work: work.write_text("train.py\n"), "line 1: not JSON"),
        (lambda work: work.write_text(work.read_text().replace("fleet_library", "gone")), "No module named"),
    ],
)
def test_a_bad_manifest_costs_a_warning(recorded, work, warned, spoil, said):
    spoil(work)
    prepare_from(work)
    assert [said in warning for warning in warned()] == [True]
    assert recorded.step(torch.zeros(2)).tolist() == [5, 7]


def test_a_module_that_ends_the_child_costs_a_warning(recorded, work, warned):
    with open(recorded.__file__, "a") as file:
        file.write("import os, sys; print('no licence', file=sys.stderr); os._exit(1)\n")
    prepare_from(work)
    assert ["its process ended early: no licence" in warning for warning in warned()] == [True]


def test_a_sealed_process_starts_nothing(recorded, work, counted):
    prepare_from(work, mode="sealed")
    assert (counted.compiles, counted.jit_compiles) == (0, 0)


def test_run_prepares_a_scripts_kernels_without_running_the_script_twice(tmp_path):
    start = """
        import os, sys, torch, cachetune
        from tests.doubles.simulated import SimulatedGpu
        with open("starts", "a") as file:
            file.write("x")
    """
    end = """
        if not torch.cuda.is_available():
            SimulatedGpu(compiles=True).plug_in()
        out = torch.zeros(2, device="cuda" if torch.cuda.is_available() else "cpu")
        if sys.argv[1] == "dry":
            cachetune.configure(mode="sealed")
            sys.exit(not cachetune.prepare(step, out).complete)
        cachetune.wait_for_compiles()
        ahead = cachetune.stats().compiles
        print(step(out)[1].item(), ahead, cachetune.stats().compiles, os.environ["CACHETUNE_SEARCH"])
    """
    (tmp_path / "train.py").write_text("".join(map(textwrap.dedent, (start, LIBRARY, end))))
    if not torch.cuda.is_available():
        patch = "from cachetune.compiler import feed\nfeed.CHILD = 'tests.doubles.ahead_child'\n"
        (tmp_path / "sitecustomize.py").write_text(patch)

    def run(*words):
        search = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH"), str(ROOT)]))
        command = [sys.executable, "-m", "cachetune", "run", *words]
        environment = {**os.environ, "PYTHONPATH": search}
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("--record", "work.jsonl", "train.py", "dry")
    assert run("--prepare", "work.jsonl", "--search", "staged", "train.py", "real") == "7.0 9 9 staged\n"
    assert (tmp_path / "starts").read_text() == "xx"


def test_it_compiles_only_what_a_table_chooses(recorded, work, counted, tmp_path):
    table = write(tmp_path / "t.json", {"kernel": "tuned", "config": {"B": 2, "num_stages": 4}})
    prepare_from(work, tables=table)
    assert recorded.step(torch.zeros(2)).tolist() == [3, 7]
    assert (counted.compiles, counted.searches) == (1, 0)
