"""What the command line does to a store: list, verify and prune."""

import contextlib
import dataclasses
import errno
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from cachetune.core import CachetuneError, log
from cachetune.core.records import Binary, Incidents, Miss, TableChoice, Tuning
from cachetune.store import bundle, entries, eviction, files, misses, moves, outline_files, source_files
from cachetune.store.entries import BINARIES, CHOICES, INCIDENTS, MISSES, STAGES, TUNINGS
from cachetune.store.folder import BLOCK, Folder, blocks
from cachetune.store.layered import Store
from cachetune.store.layers import Layer, load, load_with
from cachetune.store.transfer import matches
from cachetune.store.versions import ALL, Versions

_KINDS = (TUNINGS, BINARIES, STAGES, INCIDENTS, MISSES, CHOICES)
_FIRST = "it was the kernel's first binary"


@dataclasses.dataclass(frozen=True)
class Listed:
    record: Tuning | Binary | Incidents
    location: str
    """The folder or bundle that holds it."""
    size: int


@dataclasses.dataclass(frozen=True)
class Fault:
    location: str
    name: str
    """The entry's path within `location`. Empty where the whole of it cannot be read."""
    reason: str
    removed: bool = False


@dataclasses.dataclass(frozen=True)
class Verified:
    intact: int
    newer: int
    """Entries of a later release, which are neither judged nor removed."""
    problems: tuple[Fault, ...]


@dataclasses.dataclass(frozen=True)
class Pruned:
    entries: int
    size: int
    """Bytes freed, in whole blocks."""


def _names(layer: Layer, kinds: Collection[str]) -> Iterator[str]:
    return (name for kind in kinds for name in sorted(layer.names(kind)))


def _sized(name: str, data: bytes) -> tuple[entries.Record, int]:
    return entries.decode(name, data), len(data)


def list_entries(store: Store, kernels: Collection[str] = (), *, binaries: bool = True) -> Iterator[Listed]:
    """Winners, binaries and incidents of the local store and the mounts, each once. This is not a use.

    `kernels` are shell patterns, here and below.
    """
    seen, copies = set(), moves.copies(store.layers)
    for layer in store.layers:
        for name in _names(layer, (TUNINGS, BINARIES, INCIDENTS) if binaries else (TUNINGS, INCIDENTS)):
            listed = name in seen or (os.path.basename(name) in copies and entries.kind_of(name) != INCIDENTS)
            found = None if listed else load_with(_sized, layer, name)
            record, length = found or (None, 0)
            if isinstance(record, Tuning) and copies:
                record = moves.renamed_tuning(record, record.key, copies)
            if isinstance(record, (Tuning, Binary, Incidents)) and matches(record.key, kernels):
                seen.add(name)
                yield Listed(record, layer.label, length)


def tunings(store: Store, kernels: Collection[str] = ()) -> list[Tuning]:
    records = (listed.record for listed in list_entries(store, kernels, binaries=False))
    return [record for record in records if isinstance(record, Tuning)]


def table_choices(store: Store, kernels: Collection[str] = ()) -> list[TableChoice]:
    """The keys for which a table chose when they were last called, newest first."""
    found = filter(None, (load(TableChoice, store.local, name) for name in store.local.names(CHOICES)))
    return sorted((each for each in found if matches(each.key, kernels)), key=lambda each: -each.created)


def check_versions(store: Store, sources: Collection[str], tritons: Collection[str]) -> None:
    """Raises `ValueError` for one that fits nothing."""
    unseen = {f"the source {each}": Versions(sources=[each]) for each in sources}
    unseen |= {f"Triton {each}": Versions(tritons=[each]) for each in tritons}
    for listed in list_entries(store) if unseen else ():
        unseen = {name: wanted for name, wanted in unseen.items() if not wanted.takes(listed.record.key)}
        if not unseen:
            return
    if unseen:
        raise ValueError(f"{store.local.label} has nothing of {min(unseen)}; `cachetune ls` shows versions")


def no_such_kernel(store: Store, patterns: Collection[str]) -> ValueError:
    hint = "; to read a bundle, name it in CACHETUNE_MOUNTS" if any(map(os.path.isfile, patterns)) else ""
    return ValueError(f"no kernel in {store.local.label} matches {' or '.join(patterns)}{hint}")


def check_filters(store: Store, kernels: Collection[str], targets: Collection[str] = ()) -> None:
    """Raises `ValueError` for a pattern or a target that fits nothing, as a misspelt one does."""
    if not (kernels or targets):
        return
    listed = (entry.record.key for entry in list_entries(store, kernels))
    keys = {(key.kernel, key.parts.get("target")): key for key in listed}
    for pattern in kernels:
        if not any(matches(key, [pattern]) for key in keys.values()):
            raise no_such_kernel(store, [pattern])
    if absent := set(targets) - {target for _, target in keys}:
        raise ValueError(f"{store.local.label} has no binary for {min(absent)} that fits")


def incidents_of(store: Store, kernel: str) -> list[Incidents]:
    found = filter(None, (load(Incidents, store.local, name) for name in store.local.names(INCIDENTS)))
    return [incidents for incidents in found if incidents.key.kernel == kernel]


def _explained(store: Store, miss: Miss) -> Miss:
    if miss.reason:
        return miss
    others = [key for key in store.binary_keys(miss.key.kernel) if key != miss.key]
    return dataclasses.replace(miss, reason=misses.explain(miss.key, others, "binary") if others else _FIRST)


def latest_misses(store: Store, kernels: Collection[str] = ()) -> list[Miss]:
    """Each kernel's latest miss, newest first."""
    found = filter(None, (load(Miss, store.local, name) for name in store.local.names(MISSES)))
    fitting = [_explained(store, miss) for miss in found if matches(miss.key, kernels)]
    return sorted(fitting, key=lambda miss: -miss.created)


def _blocks(folder: Folder, name: str) -> int:
    with contextlib.suppress(OSError):
        return blocks(os.lstat(folder.path(name)).st_size)
    return 0


def size(store: Store) -> int:
    """The local store's bytes, as its cap counts them."""
    return BLOCK * sum(_blocks(store.local, name) for name in _names(store.local, eviction.CAPPED))


def _why_unusable(store: Store, layer: Layer) -> str | None:
    try:
        if isinstance(layer, Folder):
            os.listdir(layer.root)
        else:
            bundle.Reader(Path(layer.label)).close()
    except OSError as error:
        unused = layer is store.local and isinstance(error, FileNotFoundError)
        return None if unused else files.reason(error)
    return None


def _is_damage(error: Exception) -> bool:
    """An entry that merely could not be read may well be intact."""
    return not isinstance(error, OSError) or error.errno in (errno.EFBIG, errno.EINVAL)


def verify(store: Store, *, repair: bool = False, mounts_only: bool = False) -> Verified:
    """Check every entry of the local store and the mounts. `repair` removes the damaged local ones."""
    intact = newer = 0
    problems = []
    for layer in store.layers[1:] if mounts_only else store.layers:
        if reason := _why_unusable(store, layer):
            problems.append(Fault(layer.label, "", reason))
            continue
        for name in _names(layer, _KINDS):
            try:
                if (data := layer.read(name)) is not None:
                    entries.decode(name, data)
                    intact += 1
            except entries.NewerFormat:
                newer += 1
            except (OSError, entries.Damaged) as error:
                removed = repair and layer is store.local and _is_damage(error) and store.local.remove(name)
                problems.append(Fault(layer.label, f"{entries.LAYOUT}/{name}", files.reason(error), removed))
    return Verified(intact, newer, tuple(problems))


def _doomed(
    folder: Folder, name: str, kernels: Collection[str], versions: Versions, older_than: float | None
) -> bool:
    if older_than is not None:
        dated = name.replace(STAGES, BINARIES)  # Stages are as old as their binary's last use.
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(folder.path(dated)).st_mtime < older_than:
                return False
    if not (kernels or versions):
        return True
    key = load_with(entries.decode_key, folder, name)
    return key is not None and matches(key, kernels) and versions.takes(key)


def prune(
    store: Store,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    kernels: Collection[str] = (),
    versions: Versions = ALL,
) -> Pruned:
    """Remove local entries, and what killed processes left. Raises `CachetuneError` where it cannot write.

    First go the entries that fit `kernels`, `versions` and `older_than` (seconds since their last use), if
    any is given. Then the least recently used go until the store fits `max_size`, by default its cap.
    """
    folder, removed = store.local, []
    if not os.path.lexists(folder.root):
        return Pruned(0, 0)
    try:
        folder.add_usage(0)  # Raises in a store that is read-only.
        if kernels or versions or older_than is not None:
            for name in _names(folder, _KINDS):
                taken = _blocks(folder, name)
                if _doomed(folder, name, kernels, versions, older_than) and folder.remove(name):
                    removed.append(taken)
        if not (kernels or versions) and (older_than is not None or max_size == 0):
            for kind in (outline_files.OUTLINES, source_files.SOURCES):
                folder.clear(kind, time.time() - (older_than or 0))
        removed += eviction.trim(folder, store.max_size if max_size is None else max_size)
    except OSError as error:
        raise CachetuneError(log.printable(f"cannot prune {folder.label}: {files.reason(error)}")) from None
    return Pruned(len(removed), BLOCK * sum(removed))
