"""When this process began to use cachetune, and what the relative paths in its environment meant then."""

import contextlib
import os
import time

from cachetune.core import process

_LIST_VARIABLES = ("CACHETUNE_MOUNTS", "CACHETUNE_TABLES")
_PATH_VARIABLES = ("CACHETUNE_DIR", "CACHETUNE_PREPARE", "XDG_CACHE_HOME", *_LIST_VARIABLES)
_last_seen: dict[str, tuple[str, str]] = {}

started: process.Part[float] = process.Part(time.time, at_fork=lambda _: _note_start())
"""Seconds since the epoch, at the import or at the fork."""


def _note_start() -> None:
    started()


def _absolute(name: str, text: str) -> str:
    paths = text.split(os.pathsep) if name in _LIST_VARIABLES else [text]
    return os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths if path)


def variable(name: str) -> str:
    """An environment variable, or "". Its paths keep the meaning that they had when first seen."""
    text = os.environ.get(name, "")
    if name not in _PATH_VARIABLES:
        return text
    seen = _last_seen.get(name)
    if seen is None or seen[0] != text:
        seen = _last_seen[name] = (text, _absolute(name, text))
    return seen[1]


def path_variables() -> dict[str, str]:
    """Those that are set, for a child process, which may start in another folder."""
    return {name: variable(name) for name in _PATH_VARIABLES if variable(name)}


_note_start()
with contextlib.suppress(FileNotFoundError):  # the working folder is gone
    path_variables()
