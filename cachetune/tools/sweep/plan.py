"""What a sweep was asked to do, checked and named."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cachetune._triton import toolchain
from cachetune._triton.callbacks import callback
from cachetune._triton.fingerprint import UNRESOLVED, describe
from cachetune.core import Key, Settings, digest_of, names
from cachetune.core.keys import VALUE_PREFIX
from cachetune.runtime import configs as config_lists
from cachetune.runtime.configs import Config
from cachetune.store.tables import entry as entries
from cachetune.tools.tables.table import CODE_OPTIONS
from cachetune.tuning.problem import Model, check_verify, device_of, list_digest_of, reference_of
from cachetune.tuning.strategies import strategy_for
from cachetune.tuning.strategies.strategy import Strategy

Run = Callable[[Any], object]
Setup = Callable[..., Run]
Verify = bool | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    setup: Setup
    name: str
    """What its entries are called in tables."""
    source: str
    configs: Mapping[str, Config]
    given: Mapping[str, object]
    """Each config as the caller wrote it, which is what `run` gets."""
    strategy: Strategy | None
    list_digest: str
    verify: Verify
    reference: str | None

    def key_for(self, model: Model, values: Mapping[str, Any]) -> Key:
        parts = {"kernel": names.bare(self.name), "source": self.source}
        parts |= {"toolchain": toolchain.toolchain(), "environment": toolchain.environment()}
        parts |= {"gpu": model.name, "device": device_of(model), "dtypes": "", "options": ""}
        return Key(parts | {VALUE_PREFIX + name: describe(value) for name, value in values.items()})


def _as_config(given: Any) -> Any:
    return config_lists.from_flat(given) if isinstance(given, Mapping) else given


def _require_plain(position: int, config: Config) -> None:
    """A table has to give the config back."""
    where = f"configs[{position}] cannot be kept in a table"
    stored = dict(entries.config_of_trial(config_lists.parameters(config)))
    if config.pre_hook is not None or not CODE_OPTIONS.isdisjoint(stored):
        raise ValueError(f"{where}: it has a pre_hook, or an option that names code")
    for name, value in config.kwargs.items():
        try:
            is_kept = stored.get(name) == entries.plain(value)
        except ValueError:
            is_kept = False
        if not is_kept:
            raise ValueError(f"{where}: {name}={value!r}. Give a number or a text, and map it in run")


def checked_keys(keys: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The distinct keys. Raises `TypeError` or `ValueError`."""
    if not isinstance(keys, Iterable) or isinstance(keys, (str, Mapping)):
        raise TypeError(f"keys must be a list of dicts, such as [{{'M': 1}}], not {type(keys).__name__}")
    distinct: dict[str, dict[str, Any]] = {}
    for position, key in enumerate(keys):
        if not isinstance(key, Mapping) or not all(isinstance(name, str) for name in key):
            raise TypeError(f"keys[{position}] must be a dict of setup's keywords, not {key!r}")
        texts = {name: describe(value) for name, value in key.items()}
        for name, text in texts.items():
            if UNRESOLVED in text:
                raise ValueError(f"keys[{position}] cannot be kept in a table: {name} is no plain value")
        distinct.setdefault(digest_of(texts), dict(key))
    if not distinct:
        raise ValueError("keys is empty: give at least one dict, which may be empty")
    return list(distinct.values())


def _name_of(setup: Any) -> str:
    while isinstance(setup, functools.partial):
        setup = setup.func
    return names.qualified(setup if hasattr(setup, "__qualname__") else type(setup))


def make(
    setup: Setup,
    configs: Iterable[Any],
    name: str | None,
    search: str | Strategy | None,
    verify: Verify | None,
    now: Settings,
) -> Plan:
    if not callable(setup):
        raise TypeError(f"setup must be a function that gives run(config), not {setup!r}")
    if name is not None and not (isinstance(name, str) and names.bare(name)):
        raise TypeError(f"name must be text that does not end in a dot, not {name!r}")
    check_verify(verify)
    verify = now.verify if verify is None else verify
    if not isinstance(configs, Iterable) or isinstance(configs, (str, Mapping)):
        raise TypeError(f"configs must be a list of triton.Config or of dicts, not {type(configs).__name__}")
    written = list(configs)
    listed = config_lists.checked(map(_as_config, written))
    if not listed:
        raise ValueError("configs is empty: give at least one triton.Config")
    named, given = {}, {}
    for position, config in enumerate(listed):
        _require_plain(position, config)
        identity = config_lists.identity(config)
        if identity not in named:
            named[identity], given[identity] = config, written[position]
    strategy = strategy_for(now.search if search is None else search)
    name = name or _name_of(setup)
    return Plan(
        setup=setup,
        name=name,
        source=digest_of([name, callback(setup).text]),
        configs=named,
        given=given,
        strategy=strategy,
        list_digest=list_digest_of(named, strategy),
        verify=verify,
        reference=reference_of(verify),
    )
