"""Export of the store to a bundle, and import from one."""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from cachetune.core import Binary, Key, Tuning, log
from cachetune.core.keys import NAMELESS
from cachetune.store import bundle, entries, eviction, files, merging, moves
from cachetune.store.bundle import BundleError
from cachetune.store.entries import BINARIES, STAGES, TUNINGS
from cachetune.store.folder import Folder
from cachetune.store.layered import Store
from cachetune.store.layers import load, load_with
from cachetune.store.versions import ALL, Versions


@dataclasses.dataclass(frozen=True)
class Transferred:
    """How many entries were written. `unchanged` counts those that an import found in the store already."""

    tunings: int = 0
    binaries: int = 0
    stages: int = 0
    unchanged: int = 0
    left_out: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The kernels that have binaries, of which an export of winners took none."""


def matches(key: Key, kernels: Collection[str]) -> bool:
    """Whether the key's kernel fits one of these shell patterns or qualified names. With none, all do."""
    is_named = any(each == key.kernel or each.endswith(f".{key.kernel}") for each in kernels)
    return not kernels or is_named or any(fnmatch.fnmatchcase(key.kernel, each) for each in kernels)


def _record(store: Store, name: str, copies: Mapping[str, str]) -> entries.Record | None:
    """An entry of the local store or a mount. Tunings of several are merged."""
    if os.path.basename(name) in copies:
        return None
    if entries.kind_of(name) != TUNINGS:
        return next(filter(None, (load_with(entries.decode, layer, name) for layer in store.layers)), None)
    tunings = list(filter(None, (load(Tuning, layer, name) for layer in store.layers)))
    if not tunings:
        return None
    return moves.renamed_tuning(functools.reduce(merging.merge, tunings), tunings[0].key, copies)


def _names(store: Store, kind: str) -> set[str]:
    return {name for layer in store.layers for name in layer.names(kind)}


def _renamed_sources(store: Store, copies: Mapping[str, str]) -> dict[str, str]:
    """Today's digest for each source of which only some entries may have been copied to it yet."""
    sources = {}
    for layer in store.layers if copies else ():
        for name in (*layer.names(TUNINGS), *layer.names(BINARIES)):
            key = load_with(entries.decode_key, layer, name)
            if key is not None:
                sources[key.digest] = key.parts.get("source", "")
    return {sources[old]: sources[new] for old, new in copies.items() if old in sources and new in sources}


def _select(
    store: Store,
    wanted: Callable[[Key], bool],
    targets: Collection[str],
    winners_only: bool,
    copies: Mapping[str, str],
) -> tuple[list[str], tuple[str, ...]]:
    """Names to export, and kernels left out. Only small facts are held, not the store's bytes."""
    binaries: dict[str, tuple[str, str, bool]] = {}  # By digest: source, config, and whether the target fits.
    shared: dict[str, tuple[str, str, bool]] = {}  # Those of other kernels that wanted ones may have used.
    kernels: dict[str, str] = {}  # By the digest of a wanted binary whose target fits.
    winning_configs: set[tuple[str, str]] = set()
    renamed = _renamed_sources(store, copies) if winners_only else {}

    def source_of(key: Key) -> str:
        source = key.parts.get("source", "")
        return renamed.get(source, source)

    for name in _names(store, BINARIES):
        binary = _record(store, name, copies)
        if not isinstance(binary, Binary):
            continue
        fits = not targets or binary.key.parts.get("target") in targets
        facts = (source_of(binary.key), binary.config, fits)
        if wanted(binary.key):
            binaries[binary.key.digest] = facts
            if fits:
                kernels[binary.key.digest] = binary.key.kernel
            if binary.needs_no_winner:
                winning_configs.add((source_of(binary.key), binary.config))
        elif NAMELESS in binary.key.parts:
            shared[binary.key.digest] = facts
    names: list[str] = []
    winning_digests: set[str | None] = set()
    for name in _names(store, TUNINGS):
        tuning = _record(store, name, copies)
        if not isinstance(tuning, Tuning) or not wanted(tuning.key):
            continue
        binaries |= {trial.binary: shared[trial.binary] for trial in tuning.trials if trial.binary in shared}
        # A winner's key names a GPU model and no target, so its trials' binaries speak for it.
        fitting = [binaries[trial.binary][2] for trial in tuning.trials if trial.binary in binaries]
        if any(fitting) or not fitting:
            names.append(name)
            winners = {tuning.winner, *tuning.decisions.values()}
            winning_configs.update((source_of(tuning.key), config) for config in winners)
            winning_digests.update(trial.binary for trial in tuning.trials if trial.config in winners)
    for digest, (source, config, fits) in binaries.items():
        if fits and not winners_only:
            names += [entries.digest_name(BINARIES, digest), entries.digest_name(STAGES, digest)]
        elif fits and ((source, config) in winning_configs or digest in winning_digests):
            names.append(entries.digest_name(BINARIES, digest))
    taken = {kernels.get(os.path.basename(name)) for name in names}
    return sorted(names), tuple(sorted(set(kernels.values()) - taken))


def export_bundle(
    store: Store,
    path: str | os.PathLike[str],
    *,
    kernels: Collection[str] = (),
    targets: Collection[str] = (),
    winners_only: bool = False,
    versions: Versions = ALL,
) -> Transferred:
    """Write the intact entries of the store and its mounts to a bundle, which appears whole or not at all.

    `kernels` are shell patterns and `targets` names such as `sm_90`. `winners_only` leaves out all
    stages, and the binaries of configs that need a search and have won none. Where nothing fits, `path`
    is left alone. Raises `BundleError`.
    """
    copies = moves.copies(store.layers)
    names, left_out = _select(
        store, lambda key: matches(key, kernels) and versions.takes(key), targets, winners_only, copies
    )
    if not names:
        return Transferred(left_out=left_out)
    counts: collections.Counter[str] = collections.Counter()

    def contents() -> Iterator[tuple[str, str, bytes]]:
        for name in names:
            if (record := _record(store, name, copies)) is not None:
                counts[entries.kind_of(name)] += 1
                yield name, record.key.kernel, entries.encode(record)

    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("it is not a regular file")
        with files.replacing(os.fspath(path), sync=True) as file:
            bundle.write(file, contents())
    except OSError as error:
        raise BundleError(log.printable(f"cannot write {path}: {files.reason(error)}")) from None
    return Transferred(counts[TUNINGS], counts[BINARIES], counts[STAGES], left_out=left_out)


def _import_entry(folder: Folder, name: str, data: bytes) -> bool:
    """Whether the store changed."""
    record = entries.decode(name, data)
    try:
        stored = folder.read(name)
        ours = None if stored is None else entries.decode(name, stored)
    except entries.NewerFormat:
        return False
    except (OSError, entries.Damaged):
        ours = None
    if isinstance(ours, Tuning) and isinstance(record, Tuning):
        record = merging.merge(ours, record)
    elif isinstance(ours, Binary) and isinstance(record, Binary) and record.kept:
        record = dataclasses.replace(ours, kept=True)
    elif ours is not None:
        record = ours
    if ours == record:
        folder.touch(name)
        return False
    folder.write(name, data if ours is None else entries.encode(record), record.key.kernel)
    return True


def _check(reader: bundle.Reader, cap: int) -> None:
    if reader.size > cap:
        raise ValueError(f"it holds {reader.size} bytes, and max_size is {cap}")
    for name in reader.kernels:
        try:
            entries.decode(name, reader.read(name))
        except (OSError, ValueError) as error:
            raise ValueError(f"{name}: {files.reason(error)}") from None


def import_bundle(store: Store, path: str | os.PathLike[str]) -> Transferred:
    """Merge a bundle into the local store. A bad one raises `BundleError` before anything is written."""
    counts: collections.Counter[str] = collections.Counter()
    failure = f"refusing {path}"
    try:
        with contextlib.closing(bundle.Reader(Path(path))) as reader:
            _check(reader, store.max_size)
            failure = f"the import of {path} into {store.local.label} stopped midway"
            for name in sorted(reader.kernels):  # Binaries come before the winners that need them.
                changed = _import_entry(store.local, name, reader.read(name))
                counts[entries.kind_of(name) if changed else "unchanged"] += 1
            if counts.keys() - {"unchanged"}:
                eviction.trim(store.local, store.max_size)
    except (OSError, ValueError) as error:
        raise BundleError(log.printable(f"{failure}: {files.reason(error)}")) from None
    return Transferred(counts[TUNINGS], counts[BINARIES], counts[STAGES], counts["unchanged"])
