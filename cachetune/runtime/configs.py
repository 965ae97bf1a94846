"""Naming, comparing and hashing `triton.Config` objects."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from cachetune._triton import autotuner
from cachetune._triton.describer import PLAIN, shows_address
from cachetune._triton.fingerprint import describe, former_text
from cachetune._triton.toolchain import file_digest
from cachetune.core.names import CONFIG_OPTIONS as CONFIG_OPTIONS


class Config(Protocol):
    """A `triton.Config`."""

    kwargs: dict[str, Any]
    num_warps: int
    num_stages: int
    pre_hook: Callable[[dict[str, Any]], object] | None

    def all_kwargs(self) -> dict[str, Any]: ...


RARE_OPTIONS = {"num_ctas": 1, "maxnreg": None, "ir_override": None}


def _rare_options(config: Config) -> dict[str, Any]:
    values = {name: getattr(config, name, default) for name, default in RARE_OPTIONS.items()}
    return {name: value for name, value in values.items() if value not in (None, RARE_OPTIONS[name])}


def _settings(config: Config) -> dict[str, Any]:
    kwargs = dict(sorted(config.kwargs.items()))
    return {**kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages, **_rare_options(config)}


def from_flat(values: Mapping[str, Any], pre_hook: Callable[..., Any] | None = None) -> Config:
    """From kwargs and launch options in one dict."""
    kwargs = dict(values)
    options = {name: kwargs.pop(name) for name in CONFIG_OPTIONS if name in kwargs}
    return autotuner.Config(kwargs, pre_hook=pre_hook, **options)


def checked(configs: Iterable[Config]) -> list[Config]:
    """`configs` as a list, refusing anything that is not a collection of configs."""
    if not isinstance(configs, Iterable) or isinstance(configs, (str, Mapping)):
        raise TypeError(f"configs must be a list of triton.Config, not {type(configs).__name__}")
    listed = list(configs)
    for position, config in enumerate(listed):
        if not isinstance(getattr(config, "kwargs", None), Mapping) or not hasattr(config, "num_warps"):
            raise TypeError(f"configs[{position}] must be a triton.Config, not {config!r}")
    return listed


def _varies(value: Any) -> bool:
    """Whether its `repr` may differ between processes."""
    if type(value) in PLAIN:
        return False
    if isinstance(value, (set, frozenset)) and not all(type(item) in (bool, int, float) for item in value):
        return True
    if isinstance(value, (tuple, list, dict)):
        return any(map(_varies, value.items() if isinstance(value, dict) else value))
    return shows_address(value, repr(value))


def hash_configs(configs: Iterable[Config]) -> str:
    """SHA-256 hex digest of a list of configs, in order."""
    digest = hashlib.sha256()
    for config in checked(configs):
        rare = "".join(f" {name}={value}" for name, value in _rare_options(config).items())
        kwargs = sorted(config.kwargs.items())
        pairs = [
            f"({name!r}, {describe(value) if _varies(value) else repr(value)})" for name, value in kwargs
        ]
        line = f"[{', '.join(pairs)}] {config.num_warps} {config.num_stages}{rare}\n"
        digest.update(line.encode())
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
    return _name(config, describe)


def _name(config: Config, text_of: Callable[[Any], str | None]) -> str:
    parts = {name: text_of(value) for name, value in _settings(config).items()}
    override, hook = getattr(config, "ir_override", None), getattr(config, "pre_hook", None)
    if override:
        parts["ir_override"] = f"{Path(override).suffix[1:]}@{file_digest(override)[:16]}"
    if hook:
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


def former_names(named: Mapping[str, Config]) -> dict[str, str]:
    """By its name today, each config's name in the first release, unless that left something out."""
    found = {}
    for name, config in named.items():
        values = [value for value in config.kwargs.values() if type(value) not in PLAIN]
        if not values:
            found[name] = name
        elif None not in map(former_text, values):
            found[name] = _name(config, former_text) + name.removeprefix(identity(config))
    return found


def renames(configs: Iterable[Config]) -> dict[str, str]:
    """Today's text for each name and value of these configs that the first release wrote otherwise."""
    named = by_identity(configs)
    values = [value for config in named.values() for value in config.kwargs.values()]
    pairs = [(former_text(value), describe(value)) for value in values]
    pairs += [(former, name) for name, former in former_names(named).items()]
    return {former: text for former, text in pairs if former is not None and former != text}


def _as_json(value: Any) -> Any:
    finite = type(value) is float and math.isfinite(value)
    return value if value is None or finite or type(value) in (bool, int, str) else describe(value)


def parameters(config: Config) -> dict[str, Any]:
    """A config's kwargs and launch options, as JSON values."""
    return {name: _as_json(value) for name, value in _settings(config).items()}
