"""What a store reads entries from, and reading one without raising."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from cachetune.core import log
from cachetune.store import entries, files
from cachetune.store.folder import Folder
from cachetune.store.listings import Listable

T = TypeVar("T")


class Readable(Protocol):
    label: str

    def read(self, name: str) -> bytes | None: ...


class Layer(Readable, Listable, Protocol):
    """A folder or a bundle."""

    def names(self, folder: str) -> Iterator[str]: ...
    def binary_names(self, kernel: str) -> Iterator[str]: ...


def mount(path: Path) -> Layer:
    if os.path.isfile(path):
        from cachetune.store.bundle import MountedBundle

        return MountedBundle(path)
    folder = Folder(path)
    if not os.path.isdir(folder.root):
        log.once(("mount", path), log.printable(f"the mount {path} is neither a store nor a bundle"))
    return folder


def warn_unreadable(source: Readable, name: str, error: Exception) -> None:
    newer = isinstance(error, entries.NewerFormat)
    what = "an entry of a newer cachetune" if newer else "a damaged or unreadable entry"
    message = f"ignoring {what} in {source.label}: {name} ({files.reason(error)})"
    log.once(("unreadable", source.label, newer), log.printable(message))


def load_with(decode: Callable[[str, bytes], T], source: Readable, name: str) -> T | None:
    """What `decode` makes of an entry, or None. One that is there and cannot be used gives a warning."""
    try:
        data = source.read(name)
        return None if data is None else decode(name, data)
    except (OSError, entries.Damaged, entries.NewerFormat) as error:
        warn_unreadable(source, name, error)
        return None


def load(kind: type[T], source: Readable, name: str) -> T | None:
    record = load_with(entries.decode, source, name)
    return record if isinstance(record, kind) else None
