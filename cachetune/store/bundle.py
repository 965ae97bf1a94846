"""A bundle is a zip file of entries, with a manifest that gives the format and each entry's kernel."""

import errno
import json
import os
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from cachetune.core import CachetuneError, log
from cachetune.store import entries, files
from cachetune.store.listings import Stamp

FORMAT = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 * 2**20
KINDS = (entries.BINARIES, entries.STAGES, entries.TUNINGS)
_ZIP_ERRORS = (OSError, EOFError, ValueError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error)


class BundleError(CachetuneError):
    """A bundle cannot be read, written or imported. The message says why."""


def _add(archive: zipfile.ZipFile, member: str, data: bytes) -> None:
    # Dated 1980 and not compressed: zlib builds differ in their output.
    info = zipfile.ZipInfo(member)
    info.external_attr = 0o100644 << 16
    archive.writestr(info, data)


def write(file: BinaryIO, contents: Iterable[tuple[str, str, bytes]]) -> None:
    """Write entries, each given as name, kernel and bytes. The same sequence gives the same file."""
    kernels = {}
    with zipfile.ZipFile(file, "w") as archive:
        for name, kernel, data in contents:
            _add(archive, f"{entries.LAYOUT}/{name}", data)
            kernels[name] = kernel
        manifest = json.dumps({"format": FORMAT, "entries": kernels}, indent=0).encode()
        if len(manifest) > MAX_MANIFEST_BYTES:
            raise BundleError(f"{len(kernels)} entries are too many for one bundle; filter them")
        _add(archive, MANIFEST, manifest)


class Reader:
    """An open bundle whose table of contents is sound. Raises `OSError` for all that is wrong with one."""

    def __init__(self, path: Path) -> None:
        self._file = files.open_regular(os.fspath(path))
        self._turn = threading.Lock()
        try:
            self._archive = zipfile.ZipFile(self._file)
            self.kernels = self._read_manifest()
            self._check_members()
        except _ZIP_ERRORS as error:
            self.close()
            raise OSError(errno.EINVAL, files.reason(error)) from None
        self.size = sum(info.file_size for info in self._archive.infolist() if info.filename != MANIFEST)

    def _read_manifest(self) -> dict[str, str]:
        if MANIFEST not in self._archive.namelist():
            raise ValueError("it has no manifest")
        manifest = json.loads(self._member(MANIFEST, MAX_MANIFEST_BYTES))
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("its manifest names no format")
        if version > FORMAT:
            raise ValueError(f"it has format {version}, and this release reads up to {FORMAT}")
        kernels = manifest.get("entries")
        if not isinstance(kernels, dict) or not all(isinstance(kernel, str) for kernel in kernels.values()):
            raise ValueError("its manifest lists no entries")
        return kernels

    def _check_members(self) -> None:
        for name in self.kernels:
            if not entries.is_name(name) or entries.kind_of(name) not in KINDS:
                raise ValueError(f"{name[:200]!r} is not the name of an entry")
        expected = {MANIFEST, *(f"{entries.LAYOUT}/{name}" for name in self.kernels)}
        for member in self._archive.namelist():
            if member not in expected:
                raise ValueError(f"{member[:200]!r} is repeated or is not in its manifest")
            expected.remove(member)
        if expected:
            raise ValueError(f"{min(expected)} is missing")

    def _member(self, member: str, limit: int) -> bytes:
        info = self._archive.getinfo(member)
        if info.file_size > limit:
            raise ValueError(f"{member} is larger than {limit >> 20} MiB")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member} has an unsupported compression")
        with self._turn, self._archive.open(info) as file:
            # Without a count, zipfile inflates before it looks at the size.
            return file.read(info.file_size + 1)

    def read(self, name: str) -> bytes:
        try:
            return self._member(f"{entries.LAYOUT}/{name}", entries.MAX_ENTRY_BYTES)
        except _ZIP_ERRORS as error:
            raise OSError(errno.EINVAL, files.reason(error)) from None

    def close(self) -> None:
        self._file.close()


class MountedBundle:
    """A bundle as a read-only layer. It is opened at the first look-up, and is empty if that fails."""

    def __init__(self, path: Path) -> None:
        self.label = str(path)
        self._readers: dict[int, Reader | None] = {}  # By process: a fork would share the file's position.
        self._failure: str | None = None

    def __del__(self) -> None:
        for reader in filter(None, self._readers.values()):
            reader.close()

    def _reader(self) -> Reader | None:
        pid = os.getpid()
        if pid not in self._readers:
            try:
                reader = Reader(Path(self.label))
            except OSError as error:
                self._failure = files.reason(error)
                message = f"ignoring the mount {self.label}: {self._failure}"
                log.once(("mount", self.label), log.printable(message))
                return self._readers.setdefault(pid, None)
            if self._readers.setdefault(pid, reader) is not reader:  # Another thread was first.
                reader.close()
        return self._readers[pid]

    def _kernels(self) -> dict[str, str]:
        reader = self._reader()
        return reader.kernels if reader else {}

    def read(self, name: str) -> bytes | None:
        reader = self._reader()
        return reader.read(name) if reader and name in reader.kernels else None

    def trouble(self) -> str | None:
        return None if self._reader() else f"the mount {self.label} cannot be read ({self._failure})"

    def names(self, folder: str) -> Iterator[str]:
        return (name for name in self._kernels() if name.startswith(f"{folder}/"))

    def stamp(self, folder: str) -> Stamp:
        return Stamp()

    def children(self, folder: str) -> list[str]:
        return list({name[len(folder) + 1 :].partition("/")[0] for name in self.names(folder)})

    def binary_names(self, kernel: str) -> Iterator[str]:
        kernels = self._kernels()
        return (name for name in self.names(entries.BINARIES) if kernels[name] == kernel)
