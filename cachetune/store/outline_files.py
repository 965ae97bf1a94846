"""Keeps the outlines of parsed functions in the local store, so that later processes need not parse.

`outlines/<format>-<first digit of the digest>` has a line for each function:

    <SHA-256 of the raw source> <CRC-32 of that and the outline> <the outline, as JSON>

They are no entries: they are never listed, verified or exported, and trouble with them only costs time.
"""

import contextlib
import json
import zlib

from cachetune.core import outlines
from cachetune.core.outlines import Outline
from cachetune.store import files
from cachetune.store.folder import Folder

OUTLINES = "outlines"
MAX_FILE_BYTES = 2**18
"""A file that would outgrow this starts afresh. There are 16 files."""


def _checksum(digest: bytes, body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(digest + body)


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _decode(body: bytes) -> Outline | None:
    try:
        outline = Outline(*json.loads(body))
        imports_fit = all(_is_texts(each) and len(each) == 3 for each in outline.imports)
    except (ValueError, TypeError, RecursionError):
        return None
    return outline if imports_fit and all(map(_is_texts, [[outline.digest], *outline[1:-1]])) else None


class OutlineFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._contents: dict[str, bytes] = {}

    def _name(self, digest: str) -> str:
        return f"{OUTLINES}/{outlines.FORMAT}-{digest[0]}"

    def get(self, digest: str) -> Outline | None:
        name = self._name(digest)
        if name not in self._contents:
            self._contents[name] = b""
            with contextlib.suppress(OSError):
                self._contents[name] = files.read(self._folder.path(name), 2 * MAX_FILE_BYTES) or b""
        data, wanted = self._contents[name], digest.encode()
        start = data.rfind(b"\n" + wanted + b" ")  # the last one, as an earlier one may be damaged
        if start < 0:
            return None
        line = data[start + len(wanted) + 2 : data.find(b"\n", start + 1)]
        checksum, _, body = line.partition(b" ")
        return _decode(body) if checksum == _checksum(wanted, body) else None

    def put(self, digest: str, outline: Outline) -> None:
        body = json.dumps(outline, separators=(",", ":")).encode()
        line = b"\n%s %s %s\n" % (digest.encode(), _checksum(digest.encode(), body), body)
        with contextlib.suppress(OSError):
            self._folder.append(self._name(digest), line, MAX_FILE_BYTES)
