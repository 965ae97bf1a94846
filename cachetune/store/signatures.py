"""A remote cannot be listed, so it keeps for each kernel the signatures and attributes of its binaries.

They are only hints at keys to ask for. Of two machines that add one at the same moment, one's may be lost.
"""

import json
import threading

from cachetune.core import Key, process
from cachetune.store import entries
from cachetune.store.remote import Remote

FORMAT = 1
PARTS = ("signature", "attributes")
_MOST = 1024

_turn = process.Part(threading.Lock)


def _name(kernel: str) -> str:
    return f"signatures/{entries.kernel_id(kernel)}"


def _is_sound(item: object) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(part), str) for part in PARTS)


def _read(remote: Remote, kernel: str) -> list[dict[str, str]] | None:
    """`None` if a later release wrote them. What is damaged counts as empty, and the next write mends it."""
    try:
        found = json.loads(remote.read(_name(kernel)) or b"{}")
        return None if found["format"] > FORMAT else list(filter(_is_sound, found["binaries"]))[-_MOST:]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []


class Signatures:
    def __init__(self, remote: Remote | None) -> None:
        self._remote = remote
        self._noted: set[tuple[str, ...]] = set()

    def of(self, kernel: str) -> list[dict[str, str]]:
        """Each has exactly the `PARTS`."""
        items = None if self._remote is None else _read(self._remote, kernel)
        return [{part: item[part] for part in PARTS} for item in items or ()]

    def note(self, key: Key) -> None:
        """For a binary that has gone to the remote. A kernel's configs mostly share one note."""
        item = {part: key.parts.get(part, "") for part in PARTS}
        slot = (key.kernel, *item.values())
        if self._remote is None or not self._remote.writable or slot in self._noted:
            return
        self._noted.add(slot)
        with _turn():
            known = _read(self._remote, key.kernel)
            if known is not None and item not in known:
                text = json.dumps({"format": FORMAT, "binaries": [*known, item][-_MOST:]})
                self._remote.write(_name(key.kernel), text.encode())
