"""File operations that hold up under kills, odd files and network file systems."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

TEMPORARY_PREFIX = ".cachetune-"


def reason(error: BaseException) -> str:
    """An error's cause in a few words."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def open_regular(path: str) -> BinaryIO:
    """Open a file for reading. A pipe or a device is an `OSError`, not a wait."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "it is not a regular file")
    return file


def _read_once(path: str, limit: int) -> bytes | None:
    try:
        with open_regular(path) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise OSError(errno.EFBIG, f"it is larger than {limit >> 20} MiB")
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def read(path: str, limit: int) -> bytes | None:
    """A file's bytes, or None where there is no such file."""
    try:
        return _read_once(path, limit)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    return _read_once(path, limit)  # Another NFS client replaced it, and opening again finds the new one.


def remove(path: str) -> bool:
    """Delete a file if that is possible, and say whether it was."""
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def create(path: str, flags: int, mode: int | None) -> int:
    """Open a file that must be new, with exactly `mode`, or with what the umask leaves if that is None."""
    descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
    if mode is not None:
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.fchmod(descriptor, mode)
    return descriptor


@contextlib.contextmanager
def replacing(
    path: str, *, mode: int | None = None, scratch: str | None = None, sync: bool = False
) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` whole or not at all. It starts in the folder `scratch`."""
    temporary = os.path.join(scratch or os.path.dirname(path), f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}.tmp")
    try:
        with open(create(temporary, os.O_WRONLY, mode), "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        remove(temporary)
        raise


def walk(root: str, folder: str) -> Iterator[str]:
    """The files under `root/folder`, lazily and relative to `root`. Links to folders are not followed."""
    with contextlib.suppress(OSError), os.scandir(f"{root}/{folder}") as listing:
        for item in listing:
            if item.is_dir(follow_symlinks=False):
                yield from walk(root, f"{folder}/{item.name}")
            else:
                yield f"{folder}/{item.name}"
