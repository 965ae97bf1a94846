"""The `.best_config` file that keeps winners beside generated code.

The newest winner is the top-level object. Its `cachetune` member holds the format, the identity that
it was written for, and under `others` the earlier winners of other identities and config lists.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import stat
from pathlib import Path
from typing import Any

from cachetune.core import log
from cachetune.store import files, locks

FORMAT = 1
MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_ENTRIES = 64
_MARKER = "cachetune"

Entry = dict[str, Any]


class _NewerFormat(ValueError):
    pass


def path_for(filename: str | os.PathLike[str]) -> Path:
    """`<filename without extension>.best_config`."""
    return Path(os.path.splitext(filename)[0] + ".best_config")


def _check_depth(text: str) -> None:
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", outside_strings))
    if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _marker(entry: Any) -> Entry:
    marker = entry.get(_MARKER) if isinstance(entry, dict) else None
    if not isinstance(marker, dict) or type(marker.get("format")) is not int:
        raise ValueError("it names no format")
    if marker["format"] > FORMAT:
        raise _NewerFormat(f"it has format {marker['format']}, and this release reads up to {FORMAT}")
    if not isinstance(marker.get("identity"), str):
        raise ValueError("it names no identity")
    return marker


def _load(path: Path) -> list[Entry]:
    """Every entry, newest first. Raises `OSError` or `ValueError`."""
    data = files.read(os.fspath(path), MAX_BYTES)
    if data is None:
        return []
    text = data.decode(json.detect_encoding(data))
    _check_depth(text)
    newest = json.loads(text)
    if not isinstance(newest, dict):
        raise ValueError("it is not a JSON object")
    if _MARKER not in newest:
        return [newest]
    others = _marker(newest).pop("others", [])
    if not isinstance(others, list):
        raise ValueError("its other winners are not a list")
    return [newest, *filter(_marker, others)]


def _warn(path: Path, verb: str, error: Exception) -> None:
    topic = ("best_config", verb, os.path.dirname(path) if verb == "write" else os.fspath(path))
    log.once(topic, log.printable(f"cannot {verb} {path}: {files.reason(error)}"))


def read(path: Path, identity: str | None) -> list[Entry]:
    """The entries written for `identity`, newest first, or another tool's bare one. With None, all."""
    try:
        found = _load(path)
    except (OSError, ValueError) as error:
        _warn(path, "use", error)
        return []
    if identity is None:
        return found
    return [entry for entry in found if _MARKER not in entry or entry[_MARKER]["identity"] == identity]


def _slot(entry: Entry) -> tuple[str, Any]:
    return entry[_MARKER]["identity"], entry.get("configs_hash")


def _render(newest: Entry, others: list[Entry]) -> bytes:
    """The oldest entries are left out until the file is within its limits."""
    for kept in range(min(len(others), MAX_ENTRIES - 1), -1, -1):
        text = json.dumps({**newest, _MARKER: {**newest[_MARKER], "others": others[:kept]}}, indent=2) + "\n"
        with contextlib.suppress(ValueError):
            _check_depth(text)
            if len(text) <= MAX_BYTES:
                return text.encode()
    raise ValueError("the winner is too large or too deeply nested")


def _update(path: Path, newest: Entry) -> None:
    try:
        found = _load(path)
    except _NewerFormat as error:
        _warn(path, "use", error)
        return
    except (OSError, ValueError):
        found = []
    if found[:1] == [newest]:
        return
    if found and _MARKER not in found[0]:
        message = f"{path} is another tool's, so it is left as it is, and the winner is in the store alone"
        log.once(("best_config", "foreign"), log.printable(message), logging.INFO)
        return
    data = _render(newest, [entry for entry in found if _slot(entry) != _slot(newest)])
    mode = stat.S_IMODE(os.stat(path).st_mode) if found else None
    with files.replacing(os.fspath(path), mode=mode) as file:
        file.write(data)


def write(path: Path, identity: str, entry: Entry) -> None:
    """Make `entry` the file's newest winner, in one step, unless the file is another tool's.

    A failure is a warning.
    """
    newest = {**entry, _MARKER: {**entry.get(_MARKER, {}), "identity": identity, "format": FORMAT}}
    try:
        absolute = os.path.abspath(path)
        os.makedirs(os.path.dirname(absolute), exist_ok=True)
        wait = 2 * locks.SILENCE_SECONDS
        with locks.Lock(f"{absolute}.lock", wait, None, lambda error: _warn(path, "write", error)) as held:
            if not held:
                raise TimeoutError("another process keeps it locked")
            _update(path, newest)
    except (OSError, TypeError, ValueError, RecursionError) as error:
        _warn(path, "write", error)
