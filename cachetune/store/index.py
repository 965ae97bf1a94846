"""What a process remembers of one layer's winners, so that a miss need not read them all again.

Only their keys' values are kept. An answer is always read from the layer, and what has gone is forgotten.
"""

import itertools
import os
from collections.abc import Collection, Iterator

from cachetune.core import Key, Tuning
from cachetune.core.keys import Shape
from cachetune.store import entries
from cachetune.store.entries import TUNINGS
from cachetune.store.layers import Layer, load_with
from cachetune.store.listings import Listing, Stamp
from cachetune.store.points import Near, Points

MAX_COMPARED = 512
"""The most keys that are read only to explain a miss, in one family or of one kernel's binaries."""
_MOST_SHAPES = 64
_MOST_FAMILIES = 8
_REMEMBERED = 4096


def folder_of(key: Key) -> str:
    return os.path.dirname(entries.name_for(TUNINGS, key))


def _skim(name: str, data: bytes) -> tuple[Key, bool]:
    return entries.decode_key(name, data), entries.mentions_danger(data)


class Family:
    """The winners in one folder, whose keys differ in their values alone."""

    def __init__(self, layer: Layer, folder: str) -> None:
        self.layer, self._folder = layer, folder
        self._listing = Listing(layer, folder)
        self._points: dict[Shape, Points] = {}
        self._unread: list[str] = []
        self._read: dict[str, int] = {}
        """By digest, the listing in force when the entry was read. After another it may be a new one."""
        self._listings = 0
        self._dangerous: set[str] = set()

    def name(self, digest: str) -> str:
        return f"{self._folder}/{digest}"

    def refresh(self, enough: int | None = None) -> None:
        """Catch up with the folder, but read no further entry once there are `enough`."""
        children = self._listing.changed()
        if children is not None:
            self._listings += 1
            self._forget(self._read.keys() - children)
            self._unread = sorted(filter(entries.is_digest, set(children).difference(self._read)))
            self._listing.accept()
        while self._unread and (enough is None or len(self._read) < enough):
            self._read_entry(self._unread[-1])
            self._unread.pop()

    def _read_entry(self, digest: str) -> None:
        found = load_with(_skim, self.layer, self.name(digest))
        if found is None:
            self._listing.retry_soon()
        else:
            self._add(*found)

    def _add(self, key: Key, dangerous: bool) -> None:
        if key.digest not in self._read:
            self._points.setdefault(key.shape, Points()).add(key.sizes, key.digest)
        if dangerous:
            self._dangerous.add(key.digest)
        self._read[key.digest] = self._listings

    def note_own_write(self, tuning: Tuning, before: Stamp) -> None:
        self._add(tuning.key, any(trial.failure and trial.failure.kind.dangerous for trial in tuning.trials))
        self._listing.note_own_write(before)

    def note_unreadable(self, digests: Collection[str]) -> None:
        self._forget(digests)
        self._listing.retry_soon()

    def _forget(self, digests: Collection[str]) -> None:
        if digests:
            kept = {shape: points.without(digests) for shape, points in self._points.items()}
            self._points = {shape: points for shape, points in kept.items() if points}
            self._read = {digest: when for digest, when in self._read.items() if digest not in digests}
            self._dangerous.difference_update(digests)

    def nearest(self, key: Key, count: int) -> list[Near]:
        points = self._points.get(key.shape)
        return points.nearest(key.sizes, count) if points else []

    def may_be_dangerous(self, digest: str) -> bool:
        """Whether the entry may know of a config that must not stand in."""
        if self._read.get(digest) != self._listings:
            self._read_entry(digest)
        return digest in self._dangerous or self._read.get(digest) != self._listings

    def _most_alike(self, key: Key) -> list[str]:
        ours = set(key.shape)
        others = [shape for shape in itertools.islice(self._points, _MOST_SHAPES) if shape != key.shape]
        shapes = [key.shape, *sorted(others, key=lambda shape: len(ours.symmetric_difference(shape)))[:1]]
        found = (self._points.get(shape) for shape in shapes)
        return [points.most_alike(key.sizes) for points in found if points]

    def alike(self, key: Key, enough: int = MAX_COMPARED) -> list[Key]:
        """The one or two keys whose values differ least from this one's."""
        self.refresh(enough)
        while True:
            names = {digest: self.name(digest) for digest in self._most_alike(key)}
            keys = {digest: load_with(entries.decode_key, self.layer, name) for digest, name in names.items()}
            if all(keys.values()):
                return list(filter(None, keys.values()))
            self.note_unreadable({digest for digest, found in keys.items() if found is None})


class _Kernel:
    """One kernel's families, each by one of its keys."""

    def __init__(self, layer: Layer, folder: str) -> None:
        self._layer, self._folder = layer, folder
        self._listing = Listing(layer, folder)
        self._samples: dict[str, Key | None] = {}
        self._ranked: dict[str, list[str]] = {}

    def _sample(self, folder: str) -> Key | None:
        keys = (load_with(entries.decode_key, self._layer, name) for name in self._layer.names(folder))
        return next(filter(None, keys), None)

    def families_like(self, keys: list[Key]) -> list[str]:
        """The folders of the other families that differ least from one of these keys'."""
        children = self._listing.changed()
        if children is not None:
            folders = [f"{self._folder}/{child}" for child in sorted(children)[:MAX_COMPARED]]
            self._samples = {each: self._samples.get(each) or self._sample(each) for each in folders}
            self._ranked = {}
            if not all(self._samples.values()):
                self._listing.retry_soon()
            self._listing.accept()
        if keys[0].family not in self._ranked:
            own = set(map(folder_of, keys))
            ranks = [
                (min(len(key.common.items() ^ sample.common.items()) for key in keys), folder)
                for folder, sample in self._samples.items()
                if sample is not None and folder not in own
            ]
            self._ranked[keys[0].family] = [folder for _, folder in sorted(ranks)[:_MOST_FAMILIES]]
        return self._ranked[keys[0].family]


class Index:
    """For one thread at a time."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self.families: dict[str, Family] = {}
        self._kernels: dict[str, _Kernel] = {}

    def family(self, folder: str) -> Family:
        if folder not in self.families:
            if len(self.families) >= _REMEMBERED:
                self.families.clear()
                self._kernels.clear()
            self.families[folder] = Family(self._layer, folder)
        return self.families[folder]

    def alike_in_other_families(self, keys: list[Key]) -> Iterator[Key]:
        """`keys` are a key and its former one."""
        folder = os.path.dirname(folder_of(keys[0]))
        if folder not in self._kernels:
            self._kernels[folder] = _Kernel(self._layer, folder)
        for place, family in enumerate(self._kernels[folder].families_like(keys)):
            yield from self.family(family).alike(keys[0], MAX_COMPARED >> place)
