"""What a store reads entries from, and reading one without raising."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from cachetune.core import log
from cachetune.store import entries, files
from cachetune.store.folder import Folder
from cachetune.store.listings import Listable

T = TypeVar("T")

_MOST_UNREAD = 1024
_unread: dict[tuple[str, str], str] = {}
"""By a source's label and an entry's name, what was wrong when it was last read."""


class Readable(Protocol):
    label: str

    def read(self, name: str) -> bytes | None: ...
    def trouble(self) -> str | None:
        """Why the whole of it cannot be read, if that is so."""


class Layer(Readable, Listable, Protocol):
    """A folder or a bundle."""

    def names(self, folder: str) -> Iterator[str]: ...
    def binary_names(self, kernel: str) -> Iterator[str]: ...


class _MountedFolder(Folder):
    def trouble(self) -> str | None:
        if os.path.isdir(self.root):
            return None
        fault = "is neither a store nor a bundle" if os.path.exists(self.root) else "does not exist"
        return f"the mount {self.label} {fault}"


def mount(path: Path) -> Layer:
    if os.path.isfile(path):
        from cachetune.store.bundle import MountedBundle

        return MountedBundle(path)
    folder = _MountedFolder(path)
    trouble = folder.trouble()
    if trouble is not None:
        log.once(("mount", path), log.printable(trouble))
    return folder


def warn_unreadable(source: Readable, name: str, error: Exception) -> str:
    """Gives what is wrong."""
    newer = isinstance(error, entries.NewerFormat)
    what = "an entry of a newer cachetune" if newer else "a damaged or unreadable entry"
    trouble = f"{what} in {source.label}: {name} ({files.reason(error)})"
    log.once(("unreadable", source.label, newer), log.printable(f"ignoring {trouble}"))
    return trouble


def trouble_with(source: Readable, names: Iterable[str]) -> str | None:
    """What kept `source` from serving one of these entries, other than that it has none."""
    unread = (_unread.get((source.label, name)) for name in names)
    return source.trouble() or next((f"there is {each}" for each in unread if each), None)


def load_with(decode: Callable[[str, bytes], T], source: Readable, name: str) -> T | None:
    """What `decode` makes of an entry, or None. One that is there and cannot be used gives a warning."""
    _unread.pop((source.label, name), None)
    try:
        data = source.read(name)
        return None if data is None else decode(name, data)
    except (OSError, entries.Damaged, entries.NewerFormat) as error:
        if len(_unread) >= _MOST_UNREAD:
            _unread.clear()
        _unread[source.label, name] = warn_unreadable(source, name, error)
        return None


def load(kind: type[T], source: Readable, name: str) -> T | None:
    record = load_with(entries.decode, source, name)
    return record if isinstance(record, kind) else None
