"""Tells the errors that a machine causes during a compile from those that the config does."""

import contextlib
import errno
import os
import re
import subprocess
from collections.abc import Iterator

from cachetune.core.records import Failure, FailureKind

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EAGAIN)
_STORAGE_FAULTS = (errno.EIO, errno.ESTALE, errno.EROFS)
_FILES_NEEDED = 8
_REFUSED = (1, 255)
"""The exit statuses of a tool that has read its input and found it wrong."""

# Triton and ptxas have only words for these.
_MACHINE_WORDS = re.compile(
    "Cannot find ptxas|No space left on device|Disk quota exceeded|Too many open files|"
    "Cannot allocate memory|Memory allocation failure|(Output|Input) file .* could not be opened"
)
# Release 0.1 stored these as the config's own.
_OLDER_WORDS = re.compile(
    r"^cancelled$|^it could not be sent to a worker|MemoryError|OSError|\[Errno \d+\]|"
    r"`ptxas` raised SIG|`ptxas` failed with error code (-\d+|1[2-5]\d)\b"
)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _short_of_files() -> bool:
    """LLVM and MLIR do not say why they could not read a file."""
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(_FILES_NEEDED):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return False


def kind_of(error: BaseException, otherwise: FailureKind) -> FailureKind:
    """The kind of failure that a compile's error is. `otherwise` if the config alone explains it."""
    if _MACHINE_WORDS.search(str(error)) or _short_of_files():
        return FailureKind.MACHINE
    for link in _chain(error):
        if isinstance(link, OSError) and link.errno in (*_SHORTAGES, *_STORAGE_FAULTS):
            return FailureKind.MACHINE
        if isinstance(link, MemoryError):  # some configs need more than any machine has
            return FailureKind.COMPILER_CRASH
        if isinstance(link, subprocess.CalledProcessError) and link.returncode not in _REFUSED:
            return FailureKind.COMPILER_CRASH
    return FailureKind.COMPILER_CRASH if isinstance(error, OSError) else otherwise


def stored_kind(failure: Failure) -> FailureKind:
    """The kind that a stored failure would be given today."""
    if failure.kind not in (FailureKind.COMPILE, FailureKind.FRONT_END):
        return failure.kind
    # A front end's reason quotes the kernel's source before its last line.
    text = failure.reason if failure.kind is FailureKind.COMPILE else failure.summary
    accident = _MACHINE_WORDS.search(text) or _OLDER_WORDS.search(text)
    return FailureKind.COMPILER_CRASH if accident else failure.kind
