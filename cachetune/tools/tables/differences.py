"""Compares the winners of two tables, stores or bundles."""

import dataclasses
from collections.abc import Hashable, Iterable
from pathlib import Path

from cachetune.core import Settings
from cachetune.store import Store, bundle, entries as store_entries, files
from cachetune.store.tables import index, text
from cachetune.store.tables.entry import Entry
from cachetune.store.tables.text import Contents
from cachetune.tools.tables import exports

WITHIN = 0.05
"""By default, times of one config that differ by no more than this share are the same."""


@dataclasses.dataclass(frozen=True)
class Difference:
    before: Entry | None
    after: Entry | None

    @property
    def entry(self) -> Entry:
        entry = self.after or self.before
        assert entry is not None
        return entry

    @property
    def change(self) -> float | None:
        """Of the time, as a share."""
        if self.before and self.after and self.before.us and self.after.us:
            return self.after.us / self.before.us - 1
        return None

    def kind(self, within: float) -> str:
        if self.before is None or self.after is None:
            return "added" if self.before is None else "removed"
        if self.before.config != self.after.config:
            return "changed"
        if self.change is None or abs(self.change) <= within:
            return "same"
        return "slower" if self.change > 0 else "faster"


def _require_bundle(path: Path) -> None:
    """A mount would only warn."""
    try:
        bundle.Reader(path).close()
    except OSError as error:
        raise ValueError(f"cannot read the bundle {path}: {files.reason(error)}") from None


def contents_of(path: Path) -> Contents:
    """Of a store or a bundle, what `table export` would write."""
    if (path / store_entries.LAYOUT / store_entries.TUNINGS).is_dir() or path.suffix == ".zip":
        if path.suffix == ".zip" and not path.is_dir():
            _require_bundle(path)
        store = Store(Settings(dir=path) if path.is_dir() else Settings(dir=path, mounts=(path,)))
        return Contents(exports.searches(store).entries)
    return text.read(path)


def _winners(listed: Iterable[Entry]) -> dict[Hashable, Entry]:
    return {entry.slot: entry for entry in sorted(listed, key=index.preference, reverse=True)}


def between(before: Iterable[Entry], after: Iterable[Entry]) -> list[Difference]:
    """One for each call that either has."""
    old, new = _winners(before), _winners(after)
    found = [Difference(old.get(slot), new.get(slot)) for slot in old | new]
    return sorted(found, key=lambda difference: text.order(difference.entry))
