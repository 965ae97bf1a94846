import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.conftest import ROOT, has_gpu
from tests.tools.manifest.conftest import calls_in

REPORT = """
import json, sys
heavy = sorted({"triton", "torch", "cachetune"} & sys.modules.keys())
customised = getattr(sys.modules.get("sitecustomize"), "MARK", None)
print(json.dumps([__name__, sys.argv, sys.path, heavy, customised, sys.stdin.read()]))
sys.exit(7)
"""

PROGRAM = """
import os, torch, triton, triton.language as tl

@triton.autotune([triton.Config({}, num_warps=w) for w in (1, 2)], key=["n"])
@triton.jit
def put(out, n):
    tl.store(out, n)

rank = int(os.environ.get("RANK", 0))
out = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
put[(1,)](out, 5)
put[(1,)](out, 10 + rank)
assert out.item() == 10 + rank
"""


@pytest.fixture
def python(tmp_path):
    def run(*words):
        search = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]
        return subprocess.run(
            [sys.executable, *map(str, words)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search)},
            cwd=tmp_path,
            input="typed",
            capture_output=True,
            text=True,
            timeout=200,
        )

    return run


RUN = ("-m", "cachetune", "run")


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
@pytest.mark.parametrize("customised", [False, True])
def test_a_program_sees_what_plain_python_gives_it(tmp_path, python, program, customised):
    (tmp_path / "app.py").write_text(REPORT)
    if customised:
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    words = [*program, "--mode", "-m", "a b", "--", "--help", "--dir", "--"]
    plain, ours = python(*words), python(*RUN, "--verify", *words)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, plain.stderr)
    assert json.loads(ours.stdout)[3:] == [[], "theirs" if customised else None, "typed"]


@pytest.mark.parametrize(("options", "recorded"), [((), ["plain"]), (("--no-jit",), [])])
def test_plain_kernels_are_recorded_unless_left_to_triton(tmp_path, python, options, recorded):
    work = tmp_path / "work.jsonl"
    plain = "\n".join(line for line in PROGRAM.splitlines() if "autotune" not in line and "10" not in line)
    (tmp_path / "app.py").write_text(plain)
    result = python(*RUN, *options, "--record", work, "app.py")
    assert [call["kind"] for call in calls_in(work)] == recorded
    assert (result.returncode == 0) == bool(recorded or has_gpu()), "Triton itself needs a GPU"


def test_a_signal_ends_the_command_as_it_does_the_program(tmp_path, python):
    (tmp_path / "app.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert python(*RUN, "app.py").returncode == -signal.SIGTERM


def test_options_reach_the_children_of_any_command(tmp_path, python, monkeypatch):
    show = (
        "from cachetune.core import settings; now = settings.current(); print(now.mode, now.verify, now.dir)"
    )
    show += "; print(*now.mounts)"
    monkeypatch.setenv("CACHETUNE_MOUNTS", "warm.zip")
    shell = ["sh", "-c", 'cd / && "$0" -c "$1"', sys.executable, show]
    result = python(*RUN, "--mode", "frozen", "--verify", "--dir", "here", *shell)
    assert result.stdout.split() == ["frozen", "True", str(tmp_path / "here"), str(tmp_path / "warm.zip")]


def test_torchrun_ranks_record_into_one_manifest(tmp_path, python, command):
    (tmp_path / "app.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = python(*RUN, "--record", "work.jsonl", *launcher, "app.py")
    assert result.returncode == 0, result.stderr
    assert sorted(call["arguments"]["n"] for call in calls_in(tmp_path / "work.jsonl")) == [5, 10, 11]
    assert len(command("ls", "--json").data[0]["winners"]) == 3


def test_dump_wraps_a_program_that_imports_cachetune_first(tmp_path, python):
    (tmp_path / "app.py").write_text(
        "from cachetune import autotune\n"
        "from tests.doubles.simulated import SimulatedGpu\n"
        "SimulatedGpu(compiles=True).plug_in()\n" + PROGRAM.replace('"cuda"', '"cpu"')
    )
    result = python(*RUN, "--dump", "ir", "app.py")
    assert result.returncode == 0, result.stderr
    assert list((tmp_path / "ir").glob("*/put/*.ttgir"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "nothing to run"),
        (["no-such-command"], "no-such-command"),
        (["--mode", "fast", "app.py"], "mode must be one of"),
        (["--record", ".", "app.py"], "directory"),
        (["--record-contents", "app.py"], "needs --record"),
        (["--profile", "p", "--profile-mode", "nonsense", "app.py"], "nonsense"),
        (["--dump", "app.py", "app.py"], "app.py"),
        (["--dir", "app.py", "app.py"], "CACHETUNE_MOUNTS"),
    ],
)
def test_bad_arguments_give_one_line(tmp_path, python, words, cause):
    (tmp_path / "app.py").write_text("import triton")
    result = python(*RUN, *words)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1


def test_a_misspelt_setting_is_named(tmp_path, python, monkeypatch):
    monkeypatch.setenv("CACHETUNE_MOD", "strict")
    (tmp_path / "app.py").touch()
    result = python(*RUN, "app.py")
    assert result.returncode == 0 and "no such setting: CACHETUNE_MOD" in result.stderr


def test_help_loads_nothing_heavy(python):
    result = python("-X", "importtime", "-m", "cachetune", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "precompile" in result.stdout and "argparse" in imported
    assert not imported & {"torch", "triton", "rich", "numpy", "ray"}
