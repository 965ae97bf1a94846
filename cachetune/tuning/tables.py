"""What the tables say of one call: the entries that serve it, and those that are only near."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cachetune._triton.fingerprint import describe
from cachetune._triton.kernel import pointer_type
from cachetune.core import Key, names
from cachetune.runtime import configs
from cachetune.runtime.configs import Config
from cachetune.store import versions
from cachetune.store.tables import entry as entries, index
from cachetune.store.tables.entry import Entry, Pairs

Described = tuple[Pairs, Pairs]
"""A call's key values and dtypes."""


def is_for_gpu(entry: Entry, gpu: str, device: str) -> bool:
    same_model = not entry.gpu or entries.model(entry.gpu) == entries.model(gpu)
    return same_model and entry.device in ("", device)


def tritons_key(key_names: Iterable[str], given: Mapping[str, Any]) -> Described:
    """As the files of Triton and fla describe a call."""
    values = [entries.value_of(describe(given[name])) for name in key_names if name in given]
    dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
    return entries.split_tritons_key([*values, *dtypes])


def _types(dtypes: Pairs) -> dict[str, str]:
    return {name: pointer_type(str(kind).lstrip("*")) for name, kind in dtypes}


def _may_be_edited_into(theirs: dict[str, str], ours: dict[str, str]) -> bool:
    """Whether renaming, adding or removing arguments explains the difference."""
    common = theirs.keys() & ours.keys()
    if any(theirs[name] != ours[name] for name in common):
        return False
    left, right = (sorted(each[name] for name in each.keys() - common) for each in (theirs, ours))
    return left == right or (bool(common) and not (left and right))


class Question:
    """`key` is the call's key in the store. `unnamed` gives `tritons_key`."""

    def __init__(
        self, paths: Sequence[Path], kernel: str, key: Key, unnamed: Callable[[], Described] | None = None
    ) -> None:
        self._tables = [table for table in map(index.opened, paths) if table.has(kernel)]
        self._kernel, self._key, self._unnamed = kernel, key, unnamed

    @functools.cached_property
    def _forms(self) -> list[Described]:
        named = (entries.key_of(self._key), entries.dtypes_of(self._key))
        return [named] if self._unnamed is None else [named, self._unnamed()]

    @functools.cached_property
    def _keys(self) -> list[Pairs]:
        return list(dict.fromkeys(key for key, _ in self._forms))

    def has_same_source(self, entry: Entry) -> bool:
        return bool(entry.source) and versions.source_of(self._key).startswith(entry.source)

    def _is_this_kernels(self, entry: Entry) -> bool:
        """Equal sources are one kernel, in whichever module."""
        return names.may_be_one(entry.kernel, self._kernel) or self.has_same_source(entry)

    def _both_dtypes(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        _, ours = self._forms[-1 if entries.is_positional(entry.dtypes) else 0]
        return _types(entry.dtypes), _types(ours)

    def _fits_dtypes(self, entry: Entry) -> bool:
        theirs, ours = self._both_dtypes(entry)
        if not theirs or theirs == ours:
            return True
        return not self.has_same_source(entry) and _may_be_edited_into(theirs, ours)

    def _fits(self, entry: Entry) -> bool:
        """In all but its key values. An entry that no search of ours made knows nothing of options."""
        parts = self._key.parts
        same_options = entry.options == parts["options"] or not (entry.options or entry.source)
        on_this_gpu = is_for_gpu(entry, parts["gpu"], parts["device"])
        return same_options and on_this_gpu and self._is_this_kernels(entry) and self._fits_dtypes(entry)

    def _rank(self, entry: Entry) -> tuple[object, ...]:
        theirs, ours = self._both_dtypes(entry)
        is_outdated = bool(entry.source) and not self.has_same_source(entry)
        vagueness = (entry.kernel != self._kernel, not entry.gpu, theirs != ours)
        return *vagueness, entry.options != self._key.parts["options"], is_outdated, index.preference(entry)

    def serving(self) -> Iterator[Entry]:
        """The best first: by table, and in each those for this key before those for any."""
        for table in self._tables:
            for key in [*self._keys, None]:
                yield from sorted(filter(self._fits, table.exact(self._kernel, key)), key=self._rank)

    def nearby(self, *, fitting: bool) -> Iterator[Entry]:
        """Those for the nearest sizes, with this GPU and these dtypes if `fitting`, and else with others."""
        for table in self._tables:
            nearest = [entry for key in self._keys for entry in table.nearest(self._kernel, key)]
            for entry in [*nearest, *table.exact(self._kernel, None)]:
                if self._is_this_kernels(entry) and self._fits(entry) == fitting:
                    yield entry

    def misnamed(self, key_names: Collection[str]) -> Iterator[tuple[Entry, str]]:
        """Entries that can never serve, each with a name in its key that the kernel's key lacks."""
        for table in self._tables:
            for entry in filter(self._is_this_kernels, table.samples(self._kernel)):
                strays = [name for name, _ in entry.key or () if name not in key_names]
                if strays and not entries.is_positional(entry.key or ()):
                    yield entry, strays[0]

    def vouches(self, entry: Entry, reference: str | None) -> bool:
        """Whether its config passed this output check, with this source and this Triton."""
        is_current = self.has_same_source(entry) and entry.triton == versions.triton_of(self._key)
        return is_current and bool(entry.verified) and reference in (None, entry.verified)


def candidate_for(entry: Entry, candidates: Mapping[str, Config]) -> str | None:
    """The first with the entry's values. An entry names a hook only where that tells configs apart."""
    wanted = dict(entry.config)
    hook = wanted.pop("pre_hook", None)
    found = {}
    for name, config in candidates.items():
        if config.num_warps == wanted["num_warps"] and config.num_stages == wanted["num_stages"]:
            values = dict(entries.config_of_trial(configs.parameters(config)))
            if values == wanted and hook in (None, names.hook_in(name)):
                found[name] = repr(values) != repr(wanted)  # some tools write 1.0 as 1
    return min(found, key=found.__getitem__, default=None)


def matched(listed: Iterable[Entry], candidates: Mapping[str, Config]) -> Iterator[tuple[Entry, str]]:
    """The entries whose configs are among the candidates, each with its candidate."""
    for entry in listed:
        name = candidate_for(entry, candidates)
        if name is not None:
            yield entry, name
