"""Tells the entries that a tuner wrote to an `Autotuner`'s `cache` from those that others put there."""

from collections.abc import Hashable, MutableMapping
from typing import Any, NamedTuple

from cachetune.core.guards import Guard, watch
from cachetune.runtime.configs import Config
from cachetune.runtime.launcher import MAX_REMEMBERED


class _Entry(NamedTuple):
    config: Config
    stamp: object


class Published:
    def __init__(self, cache: MutableMapping[Any, Config], previous: "Published | None") -> None:
        """`previous` is that of the cache which this one replaces, and may be a copy of."""
        self.cache = cache
        entries = {} if previous is None else previous._entries.copy()
        self._entries: dict[Hashable, _Entry] = {key: each for key, each in entries.items() if key in cache}

    def stamp(self, key: Hashable) -> object:
        """An object that stays the same until someone else removes or replaces the entry. Then `None`."""
        entry = self._entries.get(key)
        return entry.stamp if entry is not None and self.cache.get(key) is entry.config else None

    def guard(self, key: Hashable) -> Guard:
        """Fails once the entry has been written again, even with the same config."""
        return watch(self._entries, key)

    def put(self, key: Hashable, config: Config) -> None:
        if len(self._entries) >= MAX_REMEMBERED:
            self._withdraw_all()
        stamp = self.stamp(key)
        if stamp is None or self.cache.get(key) is not config:
            self._entries[key] = _Entry(config, stamp or object())
            self.cache[key] = config

    def _withdraw_all(self) -> None:
        for key in list(self._entries):
            if self.stamp(key) is not None:
                self.cache.pop(key, None)
        self._entries.clear()
