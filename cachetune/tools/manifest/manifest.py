"""The manifest: one JSON object a line, each a distinct call of a kernel.

A line's `id` is a digest of the call, and its `key` is shared by the calls with the same winner. Its `kernel`
has the module, name and file, the `text` given to `load_source`, digests of the source, files and configs,
the globals that it reads, its `triton.jit` arguments and the toolchain.

For a `tuned` or `warmup` call, `precompile` builds every config left after pruning, and for a `pinned` or
`plain` one only what ran. `tune` searches the `tuned` calls, and builds the others without launching them.
"""

import codecs
import contextlib
import dataclasses
import fcntl
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cachetune.tools.manifest.varying import Variation, integers_of

FORMAT = 2
"""Format 1 has no `kind`, and only tuned kernels."""
KINDS = TUNED, PINNED, WARMUP, PLAIN = "tuned", "pinned", "warmup", "plain"

_CALL = {"kernel": dict, "key": str, "arguments": dict, "positional": int, "configs": list}
_KERNEL = {
    **dict.fromkeys(("source", "config_list", "toolchain"), str),
    **dict.fromkeys(("functions", "files", "globals", "jit"), dict),
}
_CONFIG = {"name": str, "values": dict, "options": dict}


class Unusable(Exception):
    """A call cannot be recorded or replayed. The message says why."""


@dataclasses.dataclass(frozen=True)
class Line:
    """One line of a manifest. With a `fault` it has no `fields`, except perhaps the kernel's name."""

    path: str
    number: int
    fields: Mapping[str, Any]
    fault: str | None = None
    general: tuple[str, ...] = ()
    """The integers and pointers about which its binaries are to assume nothing."""
    named: bool = False
    """The user has named some of those."""

    @property
    def kind(self) -> str:
        return self.fields.get("kind", TUNED)

    @property
    def optional(self) -> bool:
        """Nobody asked for its general binaries, so it is no problem if they cannot be built."""
        return bool(self.general) and not self.named

    @property
    def label(self) -> str:
        name = self.fields.get("name")
        return f"{self.path}, line {self.number}" + (f": {name}" if name else "")


def _require(fields: Any, kinds: Mapping[str, type], what: str) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{what} is not a JSON object")
    for name, kind in kinds.items():
        if type(fields.get(name)) is not kind:
            raise ValueError(f"{what} needs {name!r}, of type {kind.__name__}")


def _parse(path: str, number: int, text: str) -> Line:
    try:
        _require(fields := json.loads(text), {"format": int}, "a call")
        if not 1 <= fields["format"] <= FORMAT:
            raise ValueError(f"it has format {fields['format']}, and this cachetune reads 1 to {FORMAT}")
        _require(fields, {"name": str}, "a call")
        if "unusable" in fields:
            return Line(path, number, {"name": fields["name"]}, f"was not recorded: {fields['unusable']}")
        _require(fields, _CALL, "a call")
        if fields.get("kind", TUNED) not in KINDS:
            raise ValueError(f"its 'kind' is {fields['kind']!r}, and not one of {', '.join(KINDS)}")
        _require(fields["kernel"], _KERNEL, "its kernel")
        for config in fields["configs"] or [None]:
            _require(config, _CONFIG, "a config")
    except json.JSONDecodeError as error:
        return Line(path, number, {}, f"not JSON: {error.msg} (column {error.colno})")
    except (ValueError, RecursionError) as error:
        return Line(path, number, {}, str(error))
    return Line(path, number, fields)


def read(path: str | os.PathLike[str]) -> Iterator[Line]:
    """Every line that is not blank, one at a time."""
    if os.path.isdir(path):
        raise ValueError(
            f"{os.fspath(path)} is a folder, not a manifest: `cachetune run --record` writes one"
        )
    with open(path, "rb") as raw:
        if raw.peek(2)[:2] == b"PK":
            raise ValueError(
                f"{os.fspath(path)} is a zip file, not a manifest: bundles go to `cachetune import`"
            )
        wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        lines = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", errors="replace")
        for number, line in enumerate(lines, 1):
            if text := line.removeprefix("\ufeff").strip():
                yield _parse(os.fspath(path), number, text)


class Appender:
    """Adds calls to a manifest that other processes may be adding to.

    An `id` is repeated only by a call that is the first to show that one of the kernel's integers varies.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))
        self._ids: set[str] = set()
        self._offset = 0
        self.variation = Variation()
        """Of the lines that the file had after the latest `add`."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b") as file:
            file.seek(0)
            start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
        if start[:1] not in (b"", b"{"):
            raise ValueError(f"{self.path} exists, and is not a UTF-8 manifest")

    def add(self, fields: Mapping[str, Any], former_id: Callable[[], str] = str) -> None:
        """`former_id` gives the `id` that the first release gave the same call."""
        with open(self.path, "a+b") as file:
            with contextlib.suppress(OSError):  # without locks, the worst outcome is a repeated line
                fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) < self._offset:
                self._ids, self._offset, self.variation = set(), 0, Variation()
            file.seek(self._offset)
            torn = False
            for line in file:
                if not (torn := not line.endswith(b"\n")):
                    self._offset += len(line)
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    self._note(json.loads(line))
            if not self._has(fields, former_id):
                text = json.dumps({"format": FORMAT, **fields}, separators=(",", ":"), allow_nan=False)
                file.write(b"\n" * torn + text.encode() + b"\n")
                self._note(fields)

    def _note(self, fields: Mapping[str, Any]) -> None:
        self._ids.add(fields["id"])
        if "kernel" in fields:
            self.variation.add(fields)

    def _has(self, fields: Mapping[str, Any], former_id: Callable[[], str]) -> bool:
        if "kernel" in fields and self.variation.newly_varied(fields["kernel"], integers_of(fields)):
            return False
        return bool(self._ids) and (fields["id"] in self._ids or former_id() in self._ids)
