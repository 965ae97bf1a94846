import json
import sys
import textwrap
import types

import pytest

import cachetune
from cachetune.tools.cli.main import main
from cachetune.tools.manifest.tune import Plan, Searcher
from cachetune.tools.manifest.workload import Workload


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work.jsonl"


@pytest.fixture
def command(capsys, monkeypatch):
    """`command("ls")` runs the command line in this process. With `--json`, `.data` is what it printed."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        capsys.readouterr()
        code = main(list(map(str, words)))
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in words and out else None
        return types.SimpleNamespace(code=code, out=out, err=err, data=data)

    return run


@pytest.fixture
def library(tmp_path, monkeypatch):
    """`library(text)` imports a module afresh, always under one name, as another machine would."""
    folders = iter(range(100))

    def load(text):
        (folder := tmp_path / f"site{next(folders)}").mkdir()
        (folder / "fleet_library.py").write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("fleet_library", None)
        return __import__("fleet_library")

    yield load
    sys.modules.pop("fleet_library", None)


@pytest.fixture
def installed():
    cachetune.install()
    yield
    cachetune.uninstall()


@pytest.fixture
def deployed(command, tmp_path):
    """Within `with deployed():` calls are sealed, and have only the store's winners-only bundle."""

    def deploy():
        assert command("export", tmp_path / "warm.zip", "--winners-only").code == 0
        return cachetune.configure(dir=tmp_path / "node", mounts=[tmp_path / "warm.zip"], mode="sealed")

    return deploy


def search(work, inputs=None, vary=()):
    """What `tune` does, in this process and so on its doubles."""
    return list(Searcher(Plan([], inputs)).search(Workload([work], vary)))


def calls_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
