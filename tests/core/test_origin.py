import json
import sys
import time

import pytest

from cachetune.core import log, origin
from tests.watching import exit_code

MOVING = """
    import os, cachetune
    from cachetune.core import children, settings
    from tests.core import test_origin
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    test_origin.main("parent.json")
    assert children.start("tests.core.test_origin", ["child.json"], tied=True).wait() == 0
"""


def main(path):
    from cachetune.core import settings

    now = settings.current()
    with open(path, "w") as file:
        json.dump([str(each) for each in (now.dir, *now.mounts)], file)


@pytest.mark.parametrize(
    ("environment", "paths"),
    [
        ({"CACHETUNE_DIR": "store", "CACHETUNE_MOUNTS": "a:./b.zip"}, ["store", "a", "b.zip"]),
        ({"CACHETUNE_DIR": "", "XDG_CACHE_HOME": "cache"}, ["cache/cachetune"]),
    ],
)
def test_relative_paths_keep_their_meaning_after_chdir(script, tmp_path, environment, paths):
    script(MOVING, **environment)
    for name in ("parent.json", "child.json"):
        assert json.loads((tmp_path / "elsewhere" / name).read_text()) == [str(tmp_path / p) for p in paths]


def test_a_path_that_is_set_later_is_relative_to_where_it_is_first_read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CACHETUNE_DIR", "set later")
    assert origin.variable("CACHETUNE_DIR") == str(tmp_path / "set later")
    monkeypatch.chdir(tmp_path.parent)
    assert origin.variable("CACHETUNE_DIR") == str(tmp_path / "set later")


def test_a_fork_is_a_new_start(fork):
    def check():
        assert before <= origin.started() <= time.time()

    before = time.time()
    assert origin.started() < before and exit_code(fork(check)) == 0


def test_a_closed_stderr_fails_no_call(monkeypatch, tmp_path):
    with open(tmp_path / "stderr", "w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    log.to_stderr("lost")
    assert not (tmp_path / "stderr").read_text()
