"""What the writer and the tests share."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import cachetune

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = sorted(FIXTURES.glob("release-*"))
MODULE = "release_kernels"

INSTALLED = "site-packages"
"""A manifest names a module in such a folder without its path, so its lines are the same anywhere."""


def python(*arguments, cwd=None):
    """The output of a Python command, which must succeed."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search_path, "COLUMNS": "1000", "NO_COLOR": "1"},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command(*arguments):
    return python("-m", "cachetune", *arguments)


@contextlib.contextmanager
def imported(folder):
    """The cases of the folder's kernels, imported afresh, with `cachetune.install()` in force."""
    spec = importlib.util.spec_from_file_location(MODULE, folder / f"{MODULE}.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[MODULE] = module
    cachetune.install()
    try:
        spec.loader.exec_module(module)
        yield module.CASES
    finally:
        cachetune.uninstall()
        del sys.modules[MODULE]
