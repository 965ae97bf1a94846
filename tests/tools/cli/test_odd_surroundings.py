"""Commands whose store is a file, or whose output goes nowhere."""

import os
import subprocess
import sys

import pytest

from cachetune.tools.cli.main import main

COMMAND = [sys.executable, "-m", "cachetune"]
WORDS = [
    "ls",
    "why",
    "verify",
    "prune",
    "show k",
    "inspect k",
    "export b",
    "import b",
    "precompile m",
    "tune m",
]


@pytest.mark.parametrize("words", WORDS)
@pytest.mark.parametrize("below", ["", "inside"])
def test_a_store_that_is_a_file_is_an_error(monkeypatch, tmp_path, capsys, words, below):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CACHETUNE_DIR", str(tmp_path / "file" / below))
    assert main(words.split()) == 1
    printed = capsys.readouterr()
    assert f"{tmp_path / 'file'} is a file" in printed.err and not printed.out


def test_a_program_runs_although_its_store_is_a_file(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CACHETUNE_DIR", str(tmp_path / "file"))
    assert subprocess.run([*COMMAND, "run", "echo", "ran"], capture_output=True).stdout == b"ran\n"


@pytest.mark.parametrize("words", ["ls", "verify --json", "ls --help"])
def test_a_closed_stdout_or_a_broken_pipe_ends_quietly(words):
    command = [*COMMAND, *words.split()]
    closed = subprocess.run(["sh", "-c", 'exec "$@" >&-', "sh", *command], stderr=subprocess.PIPE)
    assert (closed.returncode, closed.stderr) == (0, b"")
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    broken = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=buffered)
    os.close(writer)
    assert (broken.returncode, broken.stderr) == (141, b"")
