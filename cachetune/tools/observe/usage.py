"""The record behind a dump: which variants each process launched, and their stages.

It is on disk before each launch starts, so it outlives a process that a kernel brings down.
"""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cachetune.core import log
from cachetune.store import files

FORMAT = 1
RECORDS = ".records"


@dataclasses.dataclass(frozen=True)
class VariantFacts:
    """One compiled form of a kernel, as plain JSON values."""

    kernel: str
    cache_hash: str
    num_warps: int
    num_stages: int
    constexprs: dict[str, Any]
    specializations: dict[str, str]
    signature: dict[str, Any]

    def __post_init__(self) -> None:
        texts = all(isinstance(text, str) for text in (self.kernel, self.cache_hash))
        tables = all(isinstance(t, dict) for t in (self.constexprs, self.specializations, self.signature))
        if not (texts and tables and re.fullmatch(r"\w+", self.cache_hash)):
            raise ValueError("not a variant's description")


@dataclasses.dataclass
class Usage:
    """How often one variant was launched under one label."""

    shape: str
    variant: VariantFacts
    launches: int = 0
    sweep_launches: int = 0

    def counts(self) -> bytes:
        """The start of its line in a journal. The width is fixed, so that it can be rewritten in place."""
        return f'{{"launches": {self.launches:15d}, "sweep_launches": {self.sweep_launches:15d}, '.encode()


class DumpJournal:
    """One process's file of usages, with one JSON line for each."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / RECORDS / f"{os.getpid()}-{os.urandom(4).hex()}.jsonl"
        self._descriptor: int | None = None
        self._lines: dict[tuple[str, str], tuple[int, Usage]] = {}
        self._size = 0

    def count(self, shape: str, variant: VariantFacts, *, trial: bool) -> None:
        if self._descriptor is None:
            self._descriptor = files.create(str(self._path), os.O_WRONLY, None)
        if (slot := (shape, variant.cache_hash)) not in self._lines:
            usage = Usage(shape, variant)
            rest = json.dumps({"format": FORMAT, "shape": shape, "variant": dataclasses.asdict(variant)})
            written = os.pwrite(self._descriptor, usage.counts() + rest[1:].encode() + b"\n", self._size)
            self._lines[slot] = (self._size, usage)
            self._size += written
        offset, usage = self._lines[slot]
        usage.sweep_launches += trial
        usage.launches += not trial
        os.pwrite(self._descriptor, usage.counts(), offset)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _usages_in(path: Path) -> Iterator[Usage]:
    for line in path.read_bytes().split(b"\n")[:-1]:  # what follows the last newline is being written
        try:
            found = json.loads(line)
            if found["format"] != FORMAT:
                raise ValueError(f"format {found['format']!r} is unknown")
            variant = VariantFacts(**found["variant"])
            yield Usage(str(found["shape"]), variant, int(found["launches"]), int(found["sweep_launches"]))
        except (ValueError, KeyError, TypeError) as error:
            log.once(("journal", path), f"the dump leaves out a line of {path}: {error}")


def read_usages(directory: Path) -> list[Usage]:
    """The sum of all processes' journals."""
    total: dict[tuple[str, str], Usage] = {}
    for path in sorted((directory / RECORDS).glob("*.jsonl")):
        for usage in _usages_in(path):
            slot = (usage.shape, usage.variant.cache_hash)
            known = total.setdefault(slot, Usage(usage.shape, usage.variant))
            known.launches += usage.launches
            known.sweep_launches += usage.sweep_launches
    return list(total.values())


def keep_stages(directory: Path, variant: VariantFacts, stages: Mapping[str, str | bytes]) -> None:
    for stage, content in stages.items():
        with files.replacing(str(directory / RECORDS / f"{variant.cache_hash}.{stage}")) as file:
            file.write(content if isinstance(content, bytes) else content.encode())


def kept_stages(directory: Path) -> dict[str, list[Path]]:
    """The stage files by their variant's hash."""
    found: dict[str, list[Path]] = {}
    for path in sorted((directory / RECORDS).iterdir()):
        found.setdefault(path.stem, []).append(path)
    return found
