"""Keeps the local store under its size cap, and clears away what killed processes left."""

import contextlib
import os
import time
from typing import NamedTuple

from cachetune.store import entries, files, moves
from cachetune.store.folder import BLOCK, BY_KERNEL, LOCKS, SCRATCH, Folder, blocks

CAPPED = (entries.TUNINGS, entries.BINARIES, entries.STAGES, entries.CHOICES)
REFILL = 0.8
"""A full store is cut to this share of its cap, so that scans are rare."""
LITTER_SECONDS = 3600.0
LOCK_NAME = "eviction"
TRIM_WAIT_SECONDS = 60.0


class _Item(NamedTuple):
    """A winner, or a binary with its stages. Items sort in the order in which they are evicted."""

    is_winner: bool
    used: float
    sizes: dict[str, int]


def _items(folder: Folder) -> list[_Item]:
    found: dict[str, _Item] = {}
    for kind in CAPPED:
        for name in folder.names(kind):
            with contextlib.suppress(OSError):
                status = os.lstat(folder.path(name))
                item = _Item(kind == entries.TUNINGS, status.st_mtime, {})
                found.setdefault(name.partition("/")[2], item).sizes[name] = blocks(status.st_size)
    return sorted(found.values(), key=lambda item: item[:2])


def evict(folder: Folder, cap: int, refill: float = REFILL) -> list[int]:
    """Count the store again and, if it is over `cap` bytes, cut it. Returns each removed entry's blocks."""
    before = folder.add_usage(0) or 0
    items = _items(folder)
    total = sum(sum(item.sizes.values()) for item in items)
    removed = []
    if total * BLOCK > cap:
        # Winners cost a search each, so none goes while they fit by themselves.
        winners_fit = BLOCK * sum(sum(item.sizes.values()) for item in items if item.is_winner) <= cap
        for item in items:
            if total * BLOCK <= cap * refill or (item.is_winner and winners_fit):
                break
            removed += [size for name, size in item.sizes.items() if folder.remove(name)]
            total -= sum(item.sizes.values())  # What cannot be removed is not ours to count.
    written_meanwhile = max(0, (folder.add_usage(0) or 0) - before)
    folder.set_usage(total + written_meanwhile)
    return removed


def sweep(folder: Folder) -> None:
    """Remove old temporary and lock files, markers of binaries that are gone, and empty folders."""
    old = time.time() - LITTER_SECONDS
    for name in [*files.walk(folder.root, SCRATCH), *files.walk(folder.root, LOCKS)]:
        base = os.path.basename(name)
        if base.startswith(files.TEMPORARY_PREFIX) or entries.is_digest(base):
            with contextlib.suppress(OSError):
                if os.lstat(folder.path(name)).st_mtime < old:
                    files.remove(folder.path(name))
    for marker in files.walk(folder.root, BY_KERNEL):
        digest = os.path.basename(marker)
        binary = folder.path(entries.digest_name(entries.BINARIES, digest))
        if entries.is_digest(digest) and not os.path.exists(binary):
            files.remove(folder.path(marker))
    moves.sweep(folder)
    for top in (entries.TUNINGS, BY_KERNEL):
        for parent, children, _ in os.walk(folder.path(top), topdown=False):
            for child in children:
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(parent, child))


def account(folder: Folder, added: int, cap: int) -> None:
    """Count a write of `added` blocks, and evict if it took the store over `cap` bytes."""
    total = folder.add_usage(added)
    if total is not None and total * BLOCK <= cap:
        return
    with folder.lock(LOCK_NAME, wait=0) as held:
        if held and evict(folder, cap):
            sweep(folder)


def trim(folder: Folder, cap: int) -> list[int]:
    """Evict down to `cap` bytes and no further. Returns each removed entry's blocks."""
    with folder.lock(LOCK_NAME, wait=TRIM_WAIT_SECONDS):  # Going on without it can only evict too much.
        removed = evict(folder, cap, refill=1.0)
        sweep(folder)
    return removed
