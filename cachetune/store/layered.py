"""The store as the engine sees it: the local folder, then the mounts, then the remote."""

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from cachetune.core import Key, log, outlines, process
from cachetune.core.records import Binary, Incidents, Miss, Tuning, unpack_stages
from cachetune.core.settings import Settings, current
from cachetune.store import entries, eviction, files, merging, misses, moves
from cachetune.store.entries import BINARIES, INCIDENTS, STAGES, TUNINGS
from cachetune.store.folder import Folder
from cachetune.store.locks import Lock
from cachetune.store.outline_files import OutlineFiles
from cachetune.store.remote import Remote

MAX_COMPARED = 512
"""The most keys that one layer offers to a search for the nearest."""
MAX_RELATED = 32

T = TypeVar("T")
Built = TypeVar("Built", Binary, entries.Stages)


class Readable(Protocol):
    label: str

    def read(self, name: str) -> bytes | None: ...


class Layer(Readable, Protocol):
    """A folder or a bundle."""

    def names(self, folder: str) -> Iterator[str]: ...
    def binary_names(self, kernel: str) -> Iterator[str]: ...


def _mount(path: Path) -> Layer:
    if os.path.isfile(path):
        from cachetune.store.bundle import MountedBundle

        return MountedBundle(path)
    folder = Folder(path)
    if not os.path.isdir(folder.root):
        log.once(("mount", path), log.printable(f"the mount {path} is neither a store nor a bundle"))
    return folder


def _warn_unreadable(source: Readable, name: str, error: Exception) -> None:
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
        _warn_unreadable(source, name, error)
        return None


def load(kind: type[T], source: Readable, name: str) -> T | None:
    record = load_with(entries.decode, source, name)
    return record if isinstance(record, kind) else None


class Store:
    """No method raises for damage or I/O trouble: a read is then a miss, and either gives one warning.

    What is not found under a key is looked for under its former one, and is then copied to the key.
    """

    def __init__(self, settings: Settings) -> None:
        self.local = Folder(settings.dir, settings.group_shared)
        self.max_size = settings.max_size
        self.layers: list[Layer] = [self.local, *map(_mount, settings.mounts)]
        self.outlines = OutlineFiles(self.local)
        self._expected: set[str] = set()
        self._originals: dict[str, str] = {}
        """The former digests of binaries that were found under them."""
        self.remote: Remote | None = None
        if settings.remote:
            self.remote = Remote(settings.remote, settings.remote_timeout, settings.remote_read_only)
        self._sources: list[Readable] = [*self.layers, *filter(None, [self.remote])]

    def get_tuning(self, key: Key, answers: Callable[[Tuning], object] = lambda _: True) -> Tuning | None:
        """The first tuning that `answers`, or else all that is known about the key.

        One that was made for another list of configs must not hide a later layer's.
        """
        known = None
        for source, found, former in self._tunings(key):
            extended = found if known is None else merging.extend(found, known)
            if former is not None:
                moves.note(self.local, former, key)
            if answers(extended):
                if former is None:
                    self._note_use(source, extended)
                else:
                    self._copy(source, extended)
                return extended
            known = found if known is None else merging.merge(known, found)
        return known

    def _tunings(self, key: Key) -> Iterator[tuple[Readable, Tuning, Key | None]]:
        """Each with its source, and with the former key if it was found under that."""
        for source in self._sources:
            found = load(Tuning, source, entries.name_for(TUNINGS, key))
            if found is not None:
                yield source, found, None
        former = key.former
        if former is None:
            return
        for source in self._sources:
            found = load(Tuning, source, entries.name_for(TUNINGS, former.key))
            if found is not None:
                yield source, moves.renamed_tuning(found, Key(key.parts), former.renames()), former.key

    def put_tuning(self, tuning: Tuning) -> None:
        self._put(tuning, share=True)

    def related_tunings(self, key: Key) -> list[Tuning]:
        """Tunings of the key's family, nearest first, its own included. The remote is not asked."""
        related = {tuning.key: tuning for tuning in self._family(key)}
        former = key.former
        originals = [] if former is None else self._family(former.key)
        if former is not None and originals:
            renames = former.renames()
            for tuning in originals:
                other = former.restated(tuning.key, key)
                related.setdefault(other, moves.renamed_tuning(tuning, other, renames))
        nearest = sorted(related, key=lambda other: (key.distance(other), other.digest))[:MAX_RELATED]
        return [related[other] for other in nearest]

    def _family(self, key: Key) -> list[Tuning]:
        family = os.path.dirname(entries.name_for(TUNINGS, key))
        found = self._keys(lambda layer: layer.names(family))
        nearest = sorted(found, key=lambda other: (key.distance(other), other.digest))[:MAX_RELATED]
        tunings = (load(Tuning, found[other], entries.name_for(TUNINGS, other)) for other in nearest)
        return [tuning for tuning in tunings if tuning is not None]

    def get_binary(self, key: Key) -> Binary | None:
        name = entries.name_for(BINARIES, key)
        binary = self._get(Binary, name) or self._former_binary(key)
        if binary is None and self._expected & {key.digest, key.former and key.former.key.digest}:
            _warn_unreadable(self.local, name, FileNotFoundError("a winner's binary is gone"))
        return binary

    def _former_binary(self, key: Key) -> Binary | None:
        if key.former is None:
            return None
        former, plain = key.former.key, Key(key.parts)
        for source in self._sources:
            found = load(Binary, source, entries.name_for(BINARIES, former))
            if found is None:
                continue
            binary = dataclasses.replace(found, key=plain, metadata={**found.metadata, "hash": key.digest})
            if self._copy(source, binary):
                moves.note(self.local, former, key)
                stages = load(entries.Stages, source, entries.name_for(STAGES, former))
                if stages is not None:
                    self._copy(source, entries.Stages(plain, stages.packed))
            self._originals[key.digest] = former.digest
            return binary
        return None

    def expect_binary(self, digest: str) -> None:
        """Note a stored winner's binary, so that its absence is reported like damage."""
        self._expected.add(digest)

    def has_binary(self, key: Key) -> bool:
        """Whether `get_binary` would find it intact."""
        return self.get_binary(key) is not None

    def put_binary(self, binary: Binary, stages: bytes) -> None:
        """`stages` comes from `pack_stages`, or is empty."""
        if stages:
            self._put(entries.Stages(binary.key, stages), share=True)
        self._put(binary, share=True)

    def get_stages(self, digest: str) -> dict[str, str] | None:
        name = entries.digest_name(STAGES, digest)
        stages = self._get(entries.Stages, name) if entries.is_digest(digest) else None
        if stages is None and digest in self._originals:
            return self.get_stages(self._originals[digest])
        try:
            return None if stages is None else unpack_stages(stages.packed)
        except ValueError as error:
            _warn_unreadable(self.local, name, error)
            return None

    def get_incidents(self, key: Key) -> Incidents | None:
        found = load(Incidents, self.local, entries.name_for(INCIDENTS, key))
        if found is not None or key.former is None:
            return found
        found = load(Incidents, self.local, entries.name_for(INCIDENTS, key.former.key))
        if found is None:
            return None
        moved = moves.renamed_incidents(found, Key(key.parts), key.former.renames())
        if self._copy(self.local, moved):
            self.drop_incidents(found.key)
        return moved

    def put_incidents(self, incidents: Incidents) -> None:
        self._put(incidents)

    def drop_incidents(self, key: Key) -> None:
        self.local.remove(entries.name_for(INCIDENTS, key))

    def note_miss(self, key: Key, reason: str) -> None:
        """Keep this as the latest miss of the key's kernel."""
        self._put(Miss(key, reason, time.time()))

    def explain_miss(self, key: Key) -> str:
        """Which parts of a winner's or a binary's key differ from the nearest entry of its kernel."""
        if "signature" in key.parts:
            return misses.explain(key, self._keys(lambda layer: layer.binary_names(key.kernel)), "binary")
        family = os.path.dirname(entries.name_for(TUNINGS, key))

        def family_first(layer: Layer) -> Iterator[str]:
            yield from layer.names(family)
            yield from (name for name in layer.names(os.path.dirname(family)) if not name.startswith(family))

        return misses.explain(key, self._keys(family_first), "winner")

    def lock(self, key: Key, wait: float) -> Lock:
        """`with store.lock(key, wait=seconds) as held:` makes this the one place that works on the key."""
        return self.local.lock(key.digest, wait, self.remote.lease(key.digest) if self.remote else None)

    def _keys(self, names: Callable[[Layer], Iterable[str]]) -> dict[Key, Layer]:
        found: dict[Key, Layer] = {}
        for layer in self.layers:
            for name in itertools.islice(names(layer), MAX_COMPARED):
                if (key := load_with(entries.decode_key, layer, name)) is not None:
                    found.setdefault(key, layer)
        return found

    def _get(self, kind: type[Built], name: str) -> Built | None:
        for source in self._sources:
            record = load(kind, source, name)
            if record is not None:
                self._note_use(source, record)
                return record
        return None

    def _note_use(self, source: Readable, record: entries.Record) -> None:
        if source is self.local:
            self.local.touch(entries.name_of(record))
        elif source is self.remote:
            self._put(record)

    def _copy(self, source: Readable, record: entries.Record) -> bool:
        """Store what was found under a former key. The original still serves, so a failure is silent."""
        return self._put(record, share=source is self.remote, quiet=True)

    def _put(self, record: entries.Record, share: bool = False, quiet: bool = False) -> bool:
        """Says whether the local store took it."""
        name, kernel = entries.name_of(record), record.key.kernel
        try:
            data = entries.encode(record)
        except (TypeError, ValueError, RecursionError) as error:
            log.once(("unstorable", kernel), log.printable(f"cannot store a result of {kernel}: {error}"))
            return False
        written = True
        try:
            added = self.local.write(name, data, kernel)
            if added and entries.kind_of(name) in eviction.CAPPED:
                eviction.account(self.local, added, self.max_size)
        except OSError as error:
            written = False
            if not quiet:
                self.local.warn_unwritable(error)
        if share and self.remote is not None:
            self.remote.write(name, data)
        return written


_RELEVANT = ("dir", "max_size", "group_shared", "mounts", "remote", "remote_read_only", "remote_timeout")


def _store_for(*values: Any) -> Store:
    return Store(Settings(**dict(zip(_RELEVANT, values, strict=True))))


_stores = process.Part(lambda: functools.lru_cache(maxsize=16)(_store_for), inherited=True)


def open_store(settings: Settings | None = None) -> Store:
    """The store for these settings, or for the current ones. It stays usable after a fork."""
    settings = settings or current()
    recent = _stores()
    return recent(*(getattr(settings, name) for name in _RELEVANT))


outlines.keep_on(lambda: open_store().outlines)
