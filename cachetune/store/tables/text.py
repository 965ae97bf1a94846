"""Reads and writes a table's file. Each entry is read by itself, so that a bad one costs no other."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cachetune.core import log
from cachetune.store import files
from cachetune.store.tables.entry import Entry, Pairs, fields_of, from_fields

FORMAT = 1
MAX_BYTES = 128 * 2**20
MAX_ENTRY_CHARACTERS = 2**15
_FAULTS_SHOWN = 10

_ENTRIES = re.compile(r'"entries"\s*:\s*\[')
_FORMAT = re.compile(r'"format"\s*:\s*(\d{1,9})')
_GAP = re.compile(r"[\s,]*")
_NEXT_ENTRY = re.compile(r"(?:^|\})[ \t\r,]*(?=\{)", re.MULTILINE)
_KERNEL = re.compile(r'"kernel"\s*:\s*"([^"\n,]{1,300})')
_DECODER = json.JSONDecoder()


@dataclasses.dataclass
class Contents:
    entries: list[Entry] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    """Each names its file and line."""

    def warn(self) -> None:
        shown, more = self.faults[:_FAULTS_SHOWN], len(self.faults) - _FAULTS_SHOWN
        for message in [*shown, *[f"and {more} more bad entries"] * (more > 0)]:
            log.once(("table", message), log.printable(message))


class _Reader:
    def __init__(self, path: str, text: str) -> None:
        self._path, self._text = path, text
        self._counted, self._line = 0, 1
        self.contents = Contents()

    def _line_at(self, position: int) -> int:
        """Positions must not go back."""
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line

    def _fault(self, position: int, reason: str, entry: str = "") -> None:
        named = _KERNEL.search(entry)
        whose = f"the entry of {named[1]} is left out: " if named else ""
        self.contents.faults.append(f"{self._path}, line {self._line_at(position)}: {whose}{reason}")

    def _skip(self, start: int, error: Exception) -> int:
        """Past text that is not JSON, to the next entry or to the end of the list."""
        following = _NEXT_ENTRY.search(self._text, start + 1)
        end = following.end() if following else self._text.rfind("]", start + 1)
        end = len(self._text) if end < 0 else end
        position, reason = start, "it is nested too deeply or has too long a number"
        if isinstance(error, json.JSONDecodeError):
            read = self._text[start : min(start + error.pos + 1, end)].rstrip()
            position, reason = start + max(0, len(read) - 1), f"not JSON: {error.msg}"
        if end - start > MAX_ENTRY_CHARACTERS:
            position, reason = start, f"it has over {MAX_ENTRY_CHARACTERS} characters"
        self._fault(position, reason, self._text[start:end])
        return end

    def _entry(self, start: int) -> int:
        """An error's cost grows with its position, so the decoder gets a window and not the whole text."""
        try:
            fields, length = _DECODER.raw_decode(self._text[start : start + MAX_ENTRY_CHARACTERS])
        except (ValueError, RecursionError) as error:
            return self._skip(start, error)
        if type(fields) is not dict:
            return self._skip(start, json.JSONDecodeError("Expecting '{'", "", 0))
        try:
            self.contents.entries.append(from_fields(fields, self._path, self._line_at(start)))
        except ValueError as error:
            self._fault(start, str(error), self._text[start : start + length])
        return start + length

    def read(self) -> Contents:
        text, opening = self._text, _ENTRIES.search(self._text)
        if opening is None:
            raise ValueError(
                'it has no list of "entries". `cachetune table convert` reads other tools\' files'
            )
        position = opening.end()
        while True:
            gap = _GAP.match(text, position)
            position = position if gap is None else gap.end()
            if text[position : position + 1] in ("]", ""):
                break
            position = self._entry(position)
        frame = text[: opening.end()] + text[position:]
        _check_format(frame)
        try:
            json.loads(frame)
        except (ValueError, RecursionError):
            self._fault(position, "the entries end here, but the table around them is not whole JSON")
        return self.contents


def _check_format(frame: str) -> None:
    found = _FORMAT.search(frame)
    if found is None:
        raise ValueError('it names no "format"')
    if not 1 <= int(found[1]) <= FORMAT:
        raise ValueError(f"it has format {found[1]}, and this cachetune reads format {FORMAT}")


def is_table(text: str) -> bool:
    return _ENTRIES.search(text) is not None


def read_text(path: str | os.PathLike[str]) -> str:
    """Of any JSON file. Raises `OSError`."""
    data = files.read(os.fspath(path), MAX_BYTES)
    if data is None:
        raise FileNotFoundError("there is no such file")
    return data.decode(json.detect_encoding(data), "replace")


def _read_file(path: Path) -> Contents:
    try:
        return _Reader(str(path), read_text(path)).read()
    except (OSError, ValueError) as error:
        raise ValueError(log.printable(f"cannot read the table {path}: {files.reason(error)}")) from None


def json_files(folder: Path) -> list[Path]:
    """At any depth. Hidden ones are an editor's or an archive's."""
    found = (path.relative_to(folder) for path in folder.rglob("*.json"))
    return sorted(folder / path for path in found if not any(part[0] == "." for part in path.parts))


def read(path: str | os.PathLike[str]) -> Contents:
    """A file, or all of a folder's. Raises `ValueError` if it is no table."""
    path = Path(path)
    if not path.is_dir():
        return _read_file(path)
    found, contents = json_files(path), Contents()
    if not found:
        raise ValueError(log.printable(f"cannot read the tables in {path}: it has no .json file"))
    for file in found:
        try:
            part = _read_file(file)
        except ValueError as error:
            part = Contents(faults=[str(error)])
        contents.entries += part.entries
        contents.faults += part.faults
    return contents


def _sortable(pairs: Pairs | None) -> list[tuple[Any, ...]]:
    """Numbers sort as numbers."""
    return [
        (name, 0, value) if isinstance(value, (int, float)) else (name, 1, repr(value))
        for name, value in pairs or ()
    ]


def order(entry: Entry) -> tuple[Any, ...]:
    about = (entry.kernel, entry.gpu, entry.device, _sortable(entry.key), _sortable(entry.dtypes))
    return *about, entry.options, entry.us or 0


def _lines(entries: Iterable[Entry]) -> Iterator[str]:
    ranked = sorted((order(entry), json.dumps(fields_of(entry))) for entry in entries)
    for line in dict.fromkeys(line for _, line in ranked):
        if len(line) > MAX_ENTRY_CHARACTERS:
            raise ValueError(f"the entry {line:.80}... has over {MAX_ENTRY_CHARACTERS} characters")
        yield line


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """The file appears whole or not at all. Raises `ValueError`."""
    real = Path(os.path.realpath(path))
    try:
        if real.exists() and not real.is_file():
            raise OSError("it is not a regular file")
        if len(text) > MAX_BYTES:
            raise OSError(f"it would be larger than {MAX_BYTES >> 20} MiB")
        real.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(str(real), sync=True) as file:
            file.write(text.encode())
    except OSError as error:
        raise ValueError(log.printable(f"cannot write {path}: {files.reason(error)}")) from None


def write(path: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
    body = ",\n".join(_lines(entries))
    write_text(path, f'{{"format": {FORMAT}, "entries": [\n{body}\n]}}\n')
