"""Finds a table's entries for a call: those for its key, and those for the nearest other keys."""

import dataclasses
import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeGuard

from cachetune.core import log, names, process
from cachetune.store.points import Points, Sizes
from cachetune.store.tables import text
from cachetune.store.tables.entry import Entry, Pairs

_NEAREST = 4


def _is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def _shape_of(key: Pairs) -> Hashable:
    """Keys of one shape differ in sizes alone."""
    return tuple([name if _is_size(value) else (name, value) for name, value in key])


def _sizes(key: Pairs) -> Sizes:
    return tuple([value for _, value in key if _is_size(value)])


@dataclasses.dataclass
class _Family:
    """Entries that differ in their sizes and results alone. Each point's label is its place in `entries`."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    points: Points = dataclasses.field(default_factory=Points)


class Index:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_kernel: dict[str, dict[Pairs | None, list[Entry]]] = {}
        self._families: dict[str, dict[Hashable, list[_Family]]] = {}
        self._samples: dict[str, list[Entry]] = {}
        self._lock = threading.Lock()
        for entry in entries:
            self._by_kernel.setdefault(names.bare(entry.kernel), {}).setdefault(entry.key, []).append(entry)

    def has(self, kernel: str) -> bool:
        return names.bare(kernel) in self._by_kernel

    def samples(self, kernel: str) -> list[Entry]:
        """Like `exact`, one entry for each set of names that keys have."""
        bare = names.bare(kernel)
        if bare not in self._samples:
            listed = (entry for entries in self._by_kernel.get(bare, {}).values() for entry in entries)
            self._samples[bare] = list({(e.kernel, *dict(e.key or ())): e for e in listed}.values())
        return self._samples[bare]

    def exact(self, kernel: str, key: Pairs | None) -> Sequence[Entry]:
        """With those of other modules' kernels of this name, and of any GPU and dtypes."""
        return self._by_kernel.get(names.bare(kernel), {}).get(key, ())

    def _group(self, bare: str) -> dict[Hashable, list[_Family]]:
        by_shape: dict[Hashable, dict[Hashable, _Family]] = {}
        for key, entries in self._by_kernel.get(bare, {}).items():
            if key is not None:
                families, sizes = by_shape.setdefault(_shape_of(key), {}), _sizes(key)
                for entry in sorted(entries, key=preference) if len(entries) > 1 else entries:
                    slot = (entry.kernel, entry.gpu, entry.device, entry.dtypes, entry.options)
                    family = families.get(slot) or families.setdefault(slot, _Family())
                    family.points.add(sizes, f"{len(family.entries):09}")
                    family.entries.append(entry)
        return {shape: list(families.values()) for shape, families in by_shape.items()}

    def nearest(self, kernel: str, key: Pairs) -> list[Entry]:
        """Like `exact`, a few for each GPU and set of dtypes. They come by their distance in doublings."""
        bare, found = names.bare(kernel), []
        with self._lock:
            if bare not in self._families:
                self._families[bare] = self._group(bare)
            for family in self._families[bare].get(_shape_of(key), ()):
                for near in family.points.nearest(_sizes(key), _NEAREST):
                    entry = family.entries[int(near.digest)]
                    found.append(((near.distance, near.sizes, preference(entry)), entry))
        return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def preference(entry: Entry) -> tuple[float, str]:
    """Of equally fitting entries one without a time is first, as a person wrote it. Lines do not count."""
    return entry.us or 0, repr((entry.config, entry.kernel, entry.gpu, entry.dtypes))


_loaded = process.Part(dict[Path, tuple[object, Index]])


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _load(path: Path) -> Index:
    try:
        contents = text.read(path)
    except ValueError as error:
        log.once(("table", str(error)), str(error))
        return Index(())
    contents.warn()
    return Index(contents.entries)


def opened(path: Path) -> Index:
    """It is read again when the file changes. What is wrong with it costs a warning."""
    stamp, known = _stamp(path), _loaded().get(path)
    if known is None or known[0] != stamp:
        known = _loaded()[path] = (stamp, _load(path))
    return known[1]
