"""Process-wide settings: `configure()` wins over `CACHETUNE_<NAME>`, which wins over the default."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cachetune.core import origin

SEARCHES = ("exhaustive", "staged", "coordinate_descent", "model_guided")


def _default_dir() -> Path:
    return Path(origin.variable("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cachetune"


def _choice(*allowed: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        text = str(value).strip().lower()
        if text not in allowed:
            raise ValueError("one of " + ", ".join(allowed))
        return text

    return parse


def _flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return text in ("1", "true", "yes", "on")


def _count(value: Any) -> int:
    if not re.fullmatch(r"[0-9]+", str(value).strip()) or int(value) < 1:
        raise ValueError("a whole number, 1 or more")
    return int(value)


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError("a positive number of seconds")
    return seconds


def parse_size(value: Any) -> int:
    """Bytes from a number, or from text such as `500M` or `2 GiB` (powers of 1024)."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if match is None:
        raise ValueError("a size such as 500M or 2GiB")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _path(value: Any) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError("a path")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _paths(value: Any) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = [part for part in value.split(os.pathsep) if part]
    return tuple(map(_path, value if isinstance(value, (list, tuple)) else [value]))


def _setting(default: Any, parse: Callable[[Any], Any], **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse}, **options)


@dataclasses.dataclass(frozen=True)
class Settings:
    """One consistent view of every setting. docs/settings.md describes them."""

    dir: Path = dataclasses.field(default_factory=_default_dir, metadata={"parse": _path})
    mode: str = _setting("tune", _choice("tune", "background", "frozen", "strict", "sealed"))
    search: str = _setting("exhaustive", _choice(*SEARCHES))
    prepare: Path | None = dataclasses.field(default=None, metadata={"parse": _path})
    backend: str = _setting("auto", _choice("auto", "gpu", "interpreter"))
    jit: bool = _setting(True, _flag)
    inductor: bool = _setting(False, _flag)
    jobs: int | None = _setting(None, _count)
    log: str = _setting("info", _choice("error", "warning", "info", "debug"))
    max_autotune: bool = _setting(False, _flag)
    autotune_pointwise: bool = _setting(True, _flag)
    verify: bool = _setting(False, _flag)
    isolate: bool = _setting(False, _flag)
    full_sweep: bool = _setting(False, _flag)
    compile_timeout: float = _setting(300.0, _seconds)
    trial_timeout: float = _setting(30.0, _seconds)
    lock_timeout: float = _setting(900.0, _seconds)
    max_size: int = _setting(10 * 2**30, parse_size)
    group_shared: bool = _setting(False, _flag)
    mounts: tuple[Path, ...] = _setting((), _paths)
    tables: tuple[Path, ...] = _setting((), _paths)
    """The operator's, and then those of `add_tables`."""
    preload: bool = _setting(False, _flag)
    remote: str | None = _setting(None, str, repr=False)  # may hold a password
    remote_read_only: bool = _setting(False, _flag)
    remote_timeout: float = _setting(5.0, _seconds)

    @property
    def strict(self) -> bool:
        """Whether a tuned kernel's missing winner or binary is an error."""
        return self.mode in ("strict", "sealed")


_PARSERS = {field.name: field.metadata["parse"] for field in dataclasses.fields(Settings)}

# The value is replaced on every change, never edited, so that tuners can watch it by identity.
state: dict[str, dict[str, Any]] = {"configured": {}}
added_tables: list[Path] = []


def _parse(name: str, value: Any, spelled: str) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as wanted:
        raise ValueError(f"{spelled} must be {wanted}, not {value!r}") from None


def current() -> Settings:
    """The settings now in force. This reads the environment, so keep it off warm launches."""
    values = dict(state["configured"])
    for name in _PARSERS.keys() - values.keys():
        variable = f"CACHETUNE_{name.upper()}"
        text = origin.variable(variable)
        if text:
            values[name] = _parse(name, text, variable)
    if added_tables:
        values["tables"] = tuple(dict.fromkeys([*values.get("tables", ()), *added_tables]))
    return Settings(**values)


def _apply(changes: dict[str, Any]) -> None:
    merged = {**state["configured"], **changes}
    state["configured"] = {name: value for name, value in merged.items() if value is not None}


def configure(**settings: Any) -> contextlib.AbstractContextManager[object]:
    """Change settings for the whole process, or for a block when used as a context manager.

    `None` gives a setting back to the environment or its default.
    """
    if unknown := sorted(settings.keys() - _PARSERS.keys()):
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(_PARSERS)}")
    changes = {name: None if value is None else _parse(name, value, name) for name, value in settings.items()}
    undo = contextlib.ExitStack()
    undo.callback(_apply, {name: state["configured"].get(name) for name in changes})
    _apply(changes)
    return undo


def add_tables(path: str | os.PathLike[str]) -> None:
    """Let a table, or a folder of them, serve after those of the `tables` setting and of earlier calls.

    It is read when a kernel first needs a config.
    """
    found = _parse("dir", path, "the argument of add_tables")
    if not found.exists():
        raise FileNotFoundError(f"add_tables: there is no file or folder {found}")
    if found not in added_tables:
        added_tables.append(found)
        _apply({})
