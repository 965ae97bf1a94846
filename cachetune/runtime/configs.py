"""Naming, comparing and hashing `triton.Config` objects."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cachetune._triton.fingerprint import describe
from cachetune._triton.toolchain import file_digest
from cachetune.store import best_config_file as best_config

Config = Any
"""A `triton.Config`."""

CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_RARE_OPTIONS = {"num_ctas": 1, "maxnreg": None, "ir_override": None}


def _rare_options(config: Config) -> dict[str, Any]:
    values = {name: getattr(config, name, default) for name, default in _RARE_OPTIONS.items()}
    return {name: value for name, value in values.items() if value not in (None, _RARE_OPTIONS[name])}


def _settings(config: Config) -> dict[str, Any]:
    kwargs = dict(sorted(config.kwargs.items()))
    return {**kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages, **_rare_options(config)}


def checked(configs: Iterable[Config]) -> list[Config]:
    """`configs` as a list, refusing anything that is not a collection of configs."""
    if not isinstance(configs, Iterable) or isinstance(configs, (str, Mapping)):
        raise TypeError(f"configs must be a list of triton.Config, not {type(configs).__name__}")
    listed = list(configs)
    for position, config in enumerate(listed):
        if not isinstance(getattr(config, "kwargs", None), Mapping) or not hasattr(config, "num_warps"):
            raise TypeError(f"configs[{position}] must be a triton.Config, not {config!r}")
    return listed


def hash_configs(configs: Iterable[Config]) -> str:
    """SHA-256 hex digest of a list of configs, in order."""
    digest = hashlib.sha256()
    for config in checked(configs):
        rare = "".join(f" {name}={value}" for name, value in _rare_options(config).items())
        digest.update(
            f"{sorted(config.kwargs.items())} {config.num_warps} {config.num_stages}{rare}\n".encode()
        )
    return digest.hexdigest()


def unique_configs(configs: Iterable[Config]) -> list[Config]:
    """`configs` in order, without exact repeats."""
    unique: dict[object, Config] = {}
    for config in checked(configs):
        values = tuple((name, type(value), repr(value)) for name, value in _settings(config).items())
        unique.setdefault((values, id(getattr(config, "pre_hook", None))), config)
    return list(unique.values())


def identity(config: Config) -> str:
    """The name under which a config is stored and shown."""
    parts = {name: describe(value) for name, value in _settings(config).items()}
    if override := getattr(config, "ir_override", None):
        parts["ir_override"] = f"{Path(override).suffix[1:]}@{file_digest(override)[:16]}"
    if hook := getattr(config, "pre_hook", None):
        parts["pre_hook"] = getattr(hook, "__name__", type(hook).__name__)
    return ", ".join(f"{name}={text}" for name, text in parts.items())


def by_identity(configs: Iterable[Config]) -> dict[str, Config]:
    """Distinct configs by name. Those that only their hook objects tell apart are numbered."""
    named: dict[str, Config] = {}
    for config in configs:
        name = base = identity(config)
        count = 1
        while name in named and named[name] is not config and named[name] != config:
            count += 1
            name = f"{base} #{count}"
        named.setdefault(name, config)
    return named


def _as_json(value: Any) -> Any:
    plain = (
        value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    )
    return value if plain else describe(value)


def parameters(config: Config) -> dict[str, Any]:
    """A config's kwargs and launch options, as JSON values."""
    return {name: _as_json(value) for name, value in _settings(config).items()}


def _fits(entry: Mapping[str, Any], config: Config, tuned: set[str]) -> bool:
    ours = {**_RARE_OPTIONS, **parameters(config)}
    names = tuned | (entry.keys() & CONFIG_OPTIONS)
    return all((name in ours) == (name in entry) and ours.get(name) == entry.get(name) for name in names)


def pick(entries: Iterable[Mapping[str, Any]], configs_hash: str, configs: Sequence[Config]) -> Config | None:
    """The one config that the entries of a `.best_config` file name, if there is exactly one."""
    named = by_identity(configs)
    tuned = {name for config in configs for name in config.kwargs}
    picked: set[str] = set()
    for entry in entries:
        if entry.get("configs_hash") == configs_hash:
            fitting = {name for name, config in named.items() if _fits(entry, config, tuned)}
            notes = entry.get("cachetune")
            exact = {name for name in fitting if isinstance(notes, dict) and notes.get("config") == name}
            picked |= exact or fitting
    return named[picked.pop()] if len(picked) == 1 else None


def file_entry(config: Config, name: str, configs_hash: str, verified: bool | str) -> dict[str, Any]:
    """What a `.best_config` file holds for a winner. `verified` may name the reference that it passed."""
    return {
        **_RARE_OPTIONS,
        **parameters(config),
        "configs_hash": configs_hash,
        "cachetune": {"config": name, "verified": verified},
    }


def load_cached_autotuning(
    cache_filename: str | os.PathLike[str], configs_hash: str, configs: Iterable[Config]
) -> Config | None:
    """The member of `configs` that a `.best_config` file names.

    Gives `None` if the file is missing, damaged, stale or ambiguous.
    """
    return pick(best_config.read(Path(cache_filename), None), configs_hash, checked(configs))
