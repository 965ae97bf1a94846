"""Matches the entries of a `.best_config` file with a list of configs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cachetune.core import Key, Trial
from cachetune.runtime import configs as config_lists
from cachetune.runtime.configs import CONFIG_OPTIONS, RARE_OPTIONS, Config
from cachetune.store import best_config_file
from cachetune.store.best_config_file import Entry


def _fields(config: Config) -> Entry:
    return {**RARE_OPTIONS, **config_lists.parameters(config)}


def _fits(entry: Entry, config: Config, tuned: set[str]) -> bool:
    ours = _fields(config)
    names = tuned | (entry.keys() & CONFIG_OPTIONS)
    return all((name in ours) == (name in entry) and ours.get(name) == entry.get(name) for name in names)


def _pick(entries: Iterable[Entry], configs_hash: str, configs: Sequence[Config]) -> Config | None:
    """The one config that the entries name, if there is exactly one."""
    named = config_lists.by_identity(configs)
    tuned = {name for config in configs for name in config.kwargs}
    picked: set[str] = set()
    for entry in entries:
        if entry.get("configs_hash") == configs_hash:
            fitting = {name for name, config in named.items() if _fits(entry, config, tuned)}
            exact = {name for name in fitting if name == entry.get("cachetune", {}).get("config")}
            picked |= exact or fitting
    return named[picked.pop()] if len(picked) == 1 else None


def _passed(entry: Entry, reference: str | None) -> bool:
    """`verified` holds the digest of the reference that the winner passed, or else true or false."""
    verified = entry.get("cachetune", {}).get("verified")
    return bool(verified) and reference in (None, verified)


def _renamed(entry: Entry, renames: Mapping[str, str]) -> Entry:
    def today(value: Any) -> Any:
        if isinstance(value, dict):
            return _renamed(value, renames)
        return renames.get(value, value) if isinstance(value, str) else value

    return {name: today(value) for name, value in entry.items()}


def _former_entries(path: Path, key: Key, configs_hash: str) -> list[Entry]:
    """Those that the first release wrote for this key. They are copied to it if the file can be written."""
    if not best_config_file.read(path, None) or key.former is None:
        return []
    found = best_config_file.read(path, key.former.key.digest)
    renames = key.former.renames() if found else {}
    entries = [_renamed(entry, renames) for entry in found if entry.get("configs_hash") == configs_hash]
    if entries and "cachetune" in entries[0] and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        best_config_file.write(path, key.digest, entries[0])
    return entries


def read(
    path: Path, key: Key, configs: Sequence[Config], verify: bool, reference: str | None
) -> Config | None:
    configs_hash = config_lists.hash_configs(configs)
    entries = best_config_file.read(path, key.digest)
    if not any(entry.get("configs_hash") == configs_hash for entry in entries):
        entries = _former_entries(path, key, configs_hash)
    if verify:
        entries = [entry for entry in entries if _passed(entry, reference)]
    return _pick(entries, configs_hash, configs)


def write(path: Path, key: Key, configs: Sequence[Config], winner: Config, trial: Trial) -> None:
    notes = {"config": trial.config, "verified": trial.verified and (trial.reference or True)}
    entry = {**_fields(winner), "configs_hash": config_lists.hash_configs(configs), "cachetune": notes}
    best_config_file.write(path, key.digest, entry)


def load_cached_autotuning(
    cache_filename: str | os.PathLike[str], configs_hash: str, configs: Iterable[Config]
) -> Config | None:
    """The member of `configs` that a `.best_config` file names.

    Gives `None` if the file is missing, damaged, stale or ambiguous.
    """
    listed = config_lists.checked(configs)
    renames = config_lists.renames(listed)
    entries = [_renamed(entry, renames) for entry in best_config_file.read(Path(cache_filename), None)]
    return _pick(entries, configs_hash, listed)
