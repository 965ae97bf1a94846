"""The store as the engine sees it: the local folder, then the mounts, then the remote."""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cachetune.core import Key, log, names, outlines, process
from cachetune.core.keys import NAMELESS, Former
from cachetune.core.records import Binary, Incidents, Miss, TableChoice, Tuning, unpack_stages
from cachetune.core.settings import Settings, current
from cachetune.store import bursts, entries, eviction, index, merging, misses, moves
from cachetune.store.entries import BINARIES, CHOICES, INCIDENTS, STAGES, TUNINGS
from cachetune.store.folder import Folder
from cachetune.store.layers import Layer, Readable, load, load_with, mount, trouble_with, warn_unreadable
from cachetune.store.neighbours import Neighbours
from cachetune.store.outline_files import OutlineFiles
from cachetune.store.remote import Remote
from cachetune.store.signatures import Signatures

Built = TypeVar("Built", Binary, entries.Stages)


def _is_same_kernel(tuning: Tuning, key: Key, name: str) -> bool:
    """In the same scope, and with the same options."""
    differing = key.differences(tuning.key)
    is_same = "source" not in differing or names.may_be_one(tuning.name or key.kernel, name)
    return is_same and "options" not in differing


class Store:
    """No method raises for damage or I/O trouble: a read is then a miss, and either gives one warning.

    What is not found under a key is looked for under its former one, and is then copied to the key.
    """

    def __init__(self, settings: Settings) -> None:
        self.local = Folder(settings.dir, settings.group_shared)
        self.max_size = settings.max_size
        self.layers: list[Layer] = [self.local, *map(mount, settings.mounts)]
        self.outlines = OutlineFiles(self.local)
        self.has_lost_winners = False
        """The local store has refused one."""
        self._neighbours_by_process: dict[int, Neighbours] = {}  # a fork may catch one in use
        self._expected: set[str] = set()
        self._kept: set[str] = set()
        self._originals: dict[str, str] = {}
        """The former digests of binaries that were found under them."""
        self.remote: Remote | None = None
        if settings.remote:
            self.remote = Remote(settings.remote, settings.remote_timeout, settings.remote_read_only)
        self.signatures = Signatures(self.remote)
        self._sources: list[Readable] = [*self.layers, *filter(None, [self.remote])]

    def get_tuning(self, key: Key, answers: Callable[[Tuning], object] = lambda _: True) -> Tuning | None:
        """The first tuning that `answers`, or else all that is known about the key.

        One that was made for another list of configs must not hide a later layer's.
        """
        known = None
        for source, found, former in self._tunings(key):
            if source in self.layers[1:]:
                found = merging.as_mounted(found)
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

    @property
    def _neighbours(self) -> Neighbours:
        made, pid = self._neighbours_by_process, os.getpid()
        return made.get(pid) or made.setdefault(pid, Neighbours(self.layers))

    def nearby_tunings(self, key: Key, *, dangerous: bool = False) -> Iterator[Tuning]:
        """The tunings of this key and of the nearest that differ only in sizes, nearest first.

        Each is read when it is asked for, and the remote is not. With `dangerous`, other keys' tunings
        may be left out unless they have a dangerous failure.
        """
        return self._neighbours.tunings(key, dangerous)

    def related_tunings(self, key: Key, name: str = "", *, only_versions: bool = False) -> list[Tuning]:
        """A few under other keys, the most alike first. Without the kernel's qualified name, namesakes' too.

        With `only_versions`, those for the same call on the same GPU under another source or toolchain.
        """
        found: list[Tuning] = []
        for other in self._neighbours.related(key, only_versions):
            entry = entries.name_for(TUNINGS, other)
            found += filter(None, (load(Tuning, layer, entry) for layer in self.layers))
        own = [each for each in found if not name or _is_same_kernel(each, key, name)]
        return sorted(own, key=lambda each: (key.unlikeness(each.key), -each.created))

    def get_binary(self, key: Key) -> Binary | None:
        name = entries.name_for(BINARIES, key)
        binary = self._get(Binary, name) or self._named_binary(key) or self._former_binary(key)
        if binary is not None or not self._expected & {key.digest, key.former and key.former.key.digest}:
            return binary
        self.local.refresh(name)  # another machine may have just stored it, with the winner
        binary = load(Binary, self.local, name)
        if binary is None:
            warn_unreadable(self.local, name, FileNotFoundError("a winner's binary is gone"))
        return binary

    def _named_binary(self, key: Key) -> Binary | None:
        """A generated kernel's function may have been compiled without its tuner, as from a manifest."""
        if NAMELESS not in key.parts:
            return None
        named = Key({name: text for name, text in key.parts.items() if name != NAMELESS})
        return self._get(Binary, entries.name_for(BINARIES, named))

    def _former_binary(self, key: Key) -> Binary | None:
        if key.former is None:
            return None
        former, plain = key.former.key, Key(key.parts)
        for source in self._sources:
            found = load(Binary, source, entries.name_for(BINARIES, former))
            if found is None or not self._is_sound(source, key.former):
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

    def _is_sound(self, source: Readable, former: Former) -> bool:
        if former.accepts is None:
            return True
        stages = load(entries.Stages, source, entries.name_for(STAGES, former.key))
        try:
            texts = {} if stages is None else unpack_stages(stages.packed)
        except ValueError:
            return False
        return former.accepts(texts)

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
        self.signatures.note(binary.key)

    def keep(self, binary: Binary) -> None:
        """Note that it runs without a search, as a pinned or only config's does. A failure is silent."""
        if not binary.needs_no_winner:
            self.keep_digest(binary.key.digest)

    def keep_digest(self, digest: str) -> None:
        if digest in self._kept:
            return
        self._kept.add(digest)
        name = entries.digest_name(BINARIES, digest)
        stored = next(filter(None, (load(Binary, layer, name) for layer in self.layers)), None)
        if stored is not None and not stored.needs_no_winner:
            self._put(dataclasses.replace(stored, kept=True), quiet=True)

    def get_stages(self, digest: str) -> dict[str, str] | None:
        name = entries.digest_name(STAGES, digest)
        stages = self._get(entries.Stages, name) if entries.is_digest(digest) else None
        if stages is None and digest in self._originals:
            return self.get_stages(self._originals[digest])
        try:
            return None if stages is None else unpack_stages(stages.packed)
        except ValueError as error:
            warn_unreadable(self.local, name, error)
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

    def note_choice(self, choice: TableChoice) -> None:
        if load(TableChoice, self.local, entries.name_of(choice)) != choice:
            self._put(choice, quiet=True)

    def drop_choice(self, key: Key) -> None:
        """No table chooses for this key any more."""
        self.local.remove(entries.name_for(CHOICES, key))

    def note_miss(self, key: Key, reason: str) -> None:
        """Keep this as the latest miss of the key's kernel."""
        bursts.supersede((self.local.root, key.kernel))
        self._put(Miss(key, reason, time.time()))

    def note_compile(self, key: Key) -> None:
        """Note a binary's miss, but spend no time on explaining it."""
        self._put(Miss(key, "", time.time()), quiet=True)

    def note_unknown(self, key: Key) -> None:
        """Explain and note the miss of a key that has no tuning. In a burst of them, not every one."""
        former = None if key.former is None else Former(key.former.key)  # it must keep no tuner alive
        late = functools.partial(self._note_late, Key(key.parts, lambda: former), time.time())
        if not bursts.hold_back((self.local.root, key.kernel), late):
            self.note_miss(key, self.explain_miss(key))

    def _note_late(self, key: Key, when: float) -> None:
        """Unless the store is gone, the key has been tuned, or another process has noted a later miss."""
        noted = load(Miss, self.local, entries.name_for(entries.MISSES, key))
        is_tuned = os.path.exists(self.local.path(entries.name_for(TUNINGS, key)))
        if noted is not None and noted.created <= when and not is_tuned:
            self._put(Miss(key, self.explain_miss(key), when))

    def explain_miss(self, key: Key) -> str:
        """Which parts of a winner's or a binary's key differ from the nearest entry of its kernel."""
        if "signature" in key.parts:
            return misses.explain(key, self.binary_keys(key.kernel, index.MAX_COMPARED), "binary")
        return misses.explain(key, self._neighbours.alike(key), "winner")

    def with_trouble(self, key: Key, reason: str) -> str:
        """The reason for a winner's or a binary's miss, after whatever may have hidden its entry."""
        kind = BINARIES if "signature" in key.parts else TUNINGS
        keys = [key] if key.former is None else [key, key.former.key]
        wanted = [entries.name_for(kind, each) for each in keys]
        if kind == BINARIES:  # one with fewer assumptions might have served
            wanted += [name for layer in self.layers for name in layer.binary_names(key.kernel)]
        troubles = "; ".join(filter(None, (trouble_with(source, wanted) for source in self._sources)))
        return f"{log.printable(troubles)}. In the rest of the store, {reason}" if troubles else reason

    @contextlib.contextmanager
    def lock(self, key: Key, wait: float, *, brief: bool = False) -> Iterator[bool]:
        """`with store.lock(key, wait=seconds) as held:` makes this the one place that works on the key.

        Reads in the block see the tuning and the incidents that the last holder left.
        `brief` says that it is held for no more than a read and a write.
        """
        lease = self.remote.lease(key.digest) if self.remote else None
        with self.local.lock(key.digest, wait, lease, beats=not brief or self.remote is not None) as held:
            self.local.refresh(entries.name_for(TUNINGS, key))
            self.local.refresh(entries.name_for(INCIDENTS, key))
            yield held

    def binary_keys(self, kernel: str, most: int | None = None) -> Iterator[Key]:
        """Those in the local store and the mounts, at `most` so many from each. A remote has no list."""
        for layer in self.layers:
            listed = itertools.islice(layer.binary_names(kernel), most)
            yield from filter(None, (load_with(entries.decode_key, layer, name) for name in listed))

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

    def _write(self, record: entries.Record, name: str, data: bytes) -> int:
        if not isinstance(record, Tuning):
            return self.local.write(name, data, record.key.kernel)
        before = self.local.stamp(os.path.dirname(name))
        searched = len(record.trials) != 1 or record.trials[0].samples > 0
        added = self.local.write(name, data, record.key.kernel, flush=searched)
        self._neighbours.note_own_write(record, before)
        return added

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
            added = self._write(record, name, data)
            if added and entries.kind_of(name) in eviction.CAPPED:
                eviction.account(self.local, added, self.max_size)
        except OSError as error:
            written = False
            self.has_lost_winners |= isinstance(record, Tuning) and not quiet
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
