"""`Table`. Loading and saving one needs neither Triton nor torch."""

import functools
import os
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from cachetune.core import log, names, settings
from cachetune.store.tables import entry as entries, text
from cachetune.store.tables.entry import Entry
from cachetune.store.tables.index import Index, preference

if TYPE_CHECKING:
    from cachetune.runtime.configs import Config

CODE_OPTIONS = frozenset({"ir_override", "extern_libs", "ptx_options", "llvm_fn_attrs", "pre_hook"})
"""With these a table could bring code into a launch."""
_MOST_REMEMBERED = 4096


@functools.cache
def _asking() -> Any:
    from cachetune.tools.tables import asking

    return asking


class Table:
    """Winners as text, from `sweep` or from a file. `len` counts its entries."""

    def __init__(self) -> None:
        self._contents = text.Contents()
        self._path: str | None = None
        self._answers: dict[Hashable, Any] = {}
        self._configured: object = None

    @classmethod
    def _of(cls, listed: Iterable[Entry]) -> "Table":
        table = cls()
        table._contents.entries += listed
        return table

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Table":
        """A file or a folder of them. A bad entry costs a warning. What is no table raises `ValueError`."""
        table = cls()
        table._contents, table._path = text.read(path), os.path.realpath(path)
        table._contents.warn()
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Sorted, with one entry to a line. The file appears whole or not at all.

        It refuses to write over the file that it came from if that has a bad entry.
        """
        if self._contents.faults and os.path.realpath(path) == self._path:
            raise ValueError(f"saving would lose a bad entry. Mend it first: {self._contents.faults[0]}")
        text.write(path, self._contents.entries)

    def __len__(self) -> int:
        return len(self._contents.entries)

    def __repr__(self) -> str:
        return f"<Table of {len(self)} entries>"

    @functools.cached_property
    def _index(self) -> Index:
        return Index(filter(_is_data, self._contents.entries))

    def _nearest(self, name: str, key: dict[str, Any]) -> Entry | None:
        asking = _asking()
        pairs = asking.pairs_of(key)
        found = [*self._index.nearest(name, pairs), *self._index.exact(name, None)]
        samples = self._index.samples(name)
        if samples and not found and all(dict(each.key or ()).keys() != key.keys() for each in samples):
            message = f"Table.lookup: no entry of {name} has a key of just {', '.join(key) or 'nothing'}"
            log.once(message, log.printable(message))
        fitting = asking.for_this_gpu([entry for entry in found if names.may_be_one(entry.kernel, name)])
        nearest = [entry for entry in fitting if entry.key == fitting[0].key]
        return min(nearest, key=lambda e: (e.kernel != name, not e.gpu, preference(e)), default=None)

    def lookup(self, name: str, /, **key: Any) -> "Config | None":
        """The config of the nearest key on the current GPU, as a new `triton.Config`.

        Sizes are near by their ratio. All other values must be equal.

        The key's names must be just the entry's. Without a GPU, any GPU's entries serve. Entries that name
        code, as with `ir_override`, are left out, since there is no list of the caller's to hold them
        against.
        """
        asking = _asking()
        if self._configured is not settings.state["configured"] or len(self._answers) >= _MOST_REMEMBERED:
            self._answers, self._configured = {}, settings.state["configured"]
        slot, answers = asking.slot_of(name, key), self._answers
        if slot not in answers:
            entry = self._nearest(name, key)
            answers[slot] = None if entry is None else asking.config_maker(entry)
        return answers[slot] and answers[slot]()


def _is_data(entry: Entry) -> bool:
    if CODE_OPTIONS.isdisjoint(dict(entry.config)):
        return True
    message = f"{entry.place}: lookup leaves out {entry.kernel} [{entries.as_text(entry.config)}]"
    log.once(message, log.printable(f"{message}, which names code"))
    return False
