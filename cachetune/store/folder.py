"""A folder of entries: the local store, or a mounted one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from cachetune.core import log
from cachetune.store import entries, files
from cachetune.store.listings import Stamp
from cachetune.store.locks import Lease, Lock

BLOCK = 4096
"""Sizes are counted in whole blocks of this many bytes."""
BY_KERNEL = "by-kernel"
"""Holds an empty file per binary, under its kernel's id."""
SCRATCH = "tmp"
LOCKS = "locks"


def blocks(size: int) -> int:
    return -(-size // BLOCK)


class Folder:
    """Entries as files. Methods raise `OSError`, and nothing is created before the first write."""

    def __init__(self, directory: Path, group_shared: bool = False) -> None:
        self.label = str(directory)
        self.root = os.path.join(directory, entries.LAYOUT)
        self._group_shared = group_shared
        self._mode = 0o660 if group_shared else 0o600

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def read(self, name: str) -> bytes | None:
        return files.read(self.path(name), entries.MAX_ENTRY_BYTES)

    def trouble(self) -> str | None:
        return None

    def refresh(self, name: str) -> None:
        """Make the next read of an entry see what other machines have written.

        An NFS client remembers that a name is missing until it learns that its folder has changed, for
        which it may not ask for a minute. Opening the folder makes it ask.
        """
        folder = self.root
        with contextlib.suppress(OSError):
            for part in name.split("/"):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                folder = f"{folder}/{part}"

    def names(self, folder: str) -> Iterator[str]:
        return filter(entries.is_name, files.walk(self.root, folder))

    def stamp(self, folder: str) -> Stamp:
        try:
            status = os.stat(self.path(folder))
        except OSError:
            return Stamp()
        return Stamp(status.st_ino, status.st_ctime_ns)

    def children(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.path(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def binary_names(self, kernel: str) -> Iterator[str]:
        for marker in files.walk(self.root, f"{BY_KERNEL}/{entries.kernel_id(kernel)}"):
            if entries.is_digest(digest := os.path.basename(marker)):
                yield entries.digest_name(entries.BINARIES, digest)

    def touch(self, name: str) -> None:
        """Note a use, for eviction."""
        with contextlib.suppress(OSError):
            os.utime(self.path(name))

    def write(self, name: str, data: bytes, kernel: str, *, flush: bool = True) -> int:
        """Store an entry unless one of a newer format has its name. Returns the blocks that it added.

        A winner is worth a flush unless it took no search. Anything else that a power cut tears is a miss
        that is cheap to redo.
        """
        old = b""
        with contextlib.suppress(OSError):
            old = self.read(name) or b""
        if entries.is_newer(old):
            return 0
        try:
            self._place(name, data, kernel, flush)
        except FileNotFoundError:  # A prune took away a folder while it was empty.
            self._place(name, data, kernel, flush)
        return max(0, blocks(len(data)) - blocks(len(old)))

    def _place(self, name: str, data: bytes, kernel: str, flush: bool) -> None:
        kind, path, scratch = entries.kind_of(name), self.path(name), self.path(SCRATCH)
        self._make_folder(scratch)
        self._make_folder(os.path.dirname(path))
        if kind == entries.BINARIES:
            self.mark(f"{BY_KERNEL}/{entries.kernel_id(kernel)}/{os.path.basename(name)}")
        sync = flush and kind == entries.TUNINGS
        with files.replacing(path, mode=self._mode, scratch=scratch, sync=sync) as file:
            file.write(data)
            if kind == entries.MISSES:  # ext4 flushes a file that replaces another, which takes milliseconds
                files.remove(path)

    def mark(self, name: str) -> None:
        """Make an empty file, unless there is one of that name."""
        self._make_folder(os.path.dirname(self.path(name)))
        with contextlib.suppress(FileExistsError):
            os.close(files.create(self.path(name), os.O_WRONLY, self._mode))

    def append(self, name: str, data: bytes, limit: int) -> None:
        """Add to a file that is no entry. If it would outgrow `limit` bytes it is emptied first."""
        self.mark(name)
        with open(self._open_to_append(name), "ab", buffering=0) as file:
            if file.tell() + len(data) > limit:
                file.truncate(0)
            file.write(data)

    def remove(self, name: str) -> bool:
        """Delete an entry unless it has a newer format, and say whether it went."""
        with contextlib.suppress(OSError):
            if entries.is_newer(self.read(name) or b""):
                return False
        return files.remove(self.path(name))

    def clear(self, folder: str, older_than: float) -> None:
        """Remove the files, which are no entries, that were last touched before this time."""
        for name in files.walk(self.root, folder):
            with contextlib.suppress(OSError):
                if os.lstat(self.path(name)).st_mtime <= older_than:
                    files.remove(self.path(name))

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if path == self.label:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        else:
            self._make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o770 if self._group_shared else 0o700)
            if self._group_shared:
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    os.chmod(path, 0o2770)

    def lock(self, name: str, wait: float, lease: Lease | None = None, *, beats: bool = True) -> Lock:
        try:
            self._make_folder(self.path(LOCKS))
        except OSError as error:
            self.warn_unwritable(error)
        return Lock(self.path(f"{LOCKS}/{name}"), wait, self._mode, self.warn_unwritable, lease, beats)

    def warn_unwritable(self, error: BaseException) -> None:
        message = f"cannot write to the store {self.label} ({files.reason(error)}); results are not saved"
        log.once(("unwritable", self.label), log.printable(message))

    # The length of the file `usage` is the store's size in blocks. Appending needs no lock and no scan,
    # and the file has no content that could be damaged.

    def add_usage(self, added: int) -> int | None:
        """Count more blocks and return the total, or None where the count was lost and must be redone."""
        try:
            descriptor = self._open_to_append("usage")
        except FileNotFoundError:
            return None
        try:
            os.write(descriptor, bytes(added))
            return os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)

    def set_usage(self, total: int) -> None:
        with contextlib.suppress(FileExistsError):
            os.close(files.create(self.path("usage"), os.O_WRONLY, self._mode))
        with open(self._open_to_append("usage"), "ab") as file:
            file.truncate(total)

    def _open_to_append(self, name: str) -> int:
        return os.open(self.path(name), os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
