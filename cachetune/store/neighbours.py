"""Finds the stored winners that are nearest to a key, in all layers and under its former key too."""

import threading
from collections.abc import Iterator, Sequence

from cachetune.core import Key, Tuning
from cachetune.store import moves
from cachetune.store.index import Family, Index, folder_of
from cachetune.store.layers import Layer, load
from cachetune.store.listings import Stamp
from cachetune.store.points import Near, Sizes

MAX_RELATED = 32


def _with_former(key: Key) -> list[Key]:
    return [key] if key.former is None else [key, key.former.key]


class Neighbours:
    """The first layer is the local one."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._indexes = [Index(layer) for layer in layers]
        self._lock = threading.RLock()

    def note_own_write(self, tuning: Tuning, before: Stamp) -> None:
        with self._lock:
            family = self._indexes[0].families.get(folder_of(tuning.key))
            if family is not None:
                family.note_own_write(tuning, before)

    def _ranked(self, key: Key, *, refresh: bool) -> list[tuple[Near, Family, bool]]:
        """Each with its family, and whether that is the former key's. Of equals the first one counts."""
        found = []
        for asked in _with_former(key):
            folder = folder_of(asked)
            with self._lock:
                for index in self._indexes:
                    family = index.family(folder)
                    if refresh:
                        family.refresh()
                    found += [(near, family, asked is not key) for near in family.nearest(asked, MAX_RELATED)]
        return sorted(found, key=lambda each: each[0][:2])

    def _is_harmless(self, near: Near, family: Family) -> bool:
        with self._lock:
            return not family.may_be_dangerous(near.digest)

    def tunings(self, key: Key, dangerous: bool) -> Iterator[Tuning]:
        """See `Store.nearby_tunings`."""
        passed: set[Sizes] = set()
        ranked = self._ranked(key, refresh=True)
        while ranked and len(passed) < MAX_RELATED:
            near, family, is_former = ranked.pop(0)
            if near.sizes in passed:
                continue
            if dangerous and near.distance and self._is_harmless(near, family):
                passed.add(near.sizes)
                continue
            tuning = load(Tuning, family.layer, family.name(near.digest))
            if tuning is None:
                with self._lock:
                    family.note_unreadable({near.digest})
                ranked = self._ranked(key, refresh=False)
                continue
            passed.add(near.sizes)
            if is_former and key.former is not None:
                restated = key.former.restated(tuning.key, key)
                tuning = moves.renamed_tuning(tuning, restated, key.former.renames())
            yield tuning

    def alike(self, key: Key) -> list[Key]:
        """A few stored keys, among which is the one that best explains a miss."""
        asked = _with_former(key)
        with self._lock:
            found, close = [], False
            for each in asked:
                folder = folder_of(each)
                keys = [other for index in self._indexes for other in index.family(folder).alike(each)]
                close |= any(len(each.differences(other)) <= 1 for other in keys)
                found += keys
            if not close:
                found += [other for index in self._indexes for other in index.alike_in_other_families(asked)]
        return found

    def related(self, key: Key, only_versions: bool) -> list[Key]:
        """See `Store.related_tunings`."""
        with self._lock:
            found = [other for index in self._indexes for other in index.alike_in_other_families([key])]
            for index in () if only_versions else self._indexes:
                found += index.family(folder_of(key)).alike(key)
        others = [other for other in dict.fromkeys(found) if other != key]
        return [other for other in others if not only_versions or key.is_version_of(other)]
