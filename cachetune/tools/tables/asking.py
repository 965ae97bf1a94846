"""The parts of `Table.lookup` that need Triton or torch."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from cachetune._triton.fingerprint import describe
from cachetune.core import settings
from cachetune.runtime.backends import selection
from cachetune.runtime.configs import Config, from_flat
from cachetune.store.tables import entry as entries
from cachetune.store.tables.entry import Entry, Pairs
from cachetune.tuning import tables
from cachetune.tuning.problem import device_of

_QUICK = (int, str, torch.dtype)


def pairs_of(key: Mapping[str, Any]) -> Pairs:
    return entries.by_name({name: entries.value_of(describe(value)) for name, value in key.items()})


def slot_of(name: str, key: Mapping[str, Any]) -> Hashable:
    """Equal for look-ups with the same answer."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    values = [value if type(value) in _QUICK else (describe(value),) for value in key.values()]
    return name, device, *key, *values


def for_this_gpu(found: Sequence[Entry]) -> list[Entry]:
    """Its own, and those for any. In the interpreter every config runs, so any GPU's will do."""
    backend = selection.select(None, settings.current().backend)
    fitting = [entry for entry in found if tables.is_for_gpu(entry, backend.name, device_of(backend))]
    if not fitting and backend.name == "interpreter":
        return list(found)
    return fitting


def config_maker(entry: Entry) -> Callable[[], Config]:
    """Each caller gets a config of its own to edit."""
    return functools.partial(from_flat, dict(entry.config))
