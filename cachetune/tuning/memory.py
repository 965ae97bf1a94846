"""What a tuner remembers between calls, and how it tells that this is still true."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from cachetune._triton.autotuner import config_guards
from cachetune._triton.fingerprint import describe, guards_of
from cachetune.core import Guard, Key, Tuning
from cachetune.runtime import arguments, configs
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch import native
from cachetune.runtime.launcher import MAX_REMEMBERED, Loaded
from cachetune.tuning.problem import Choice, Source


def without_memory(value: Any) -> Any:
    """A key value in a form that keeps no tensor alive."""
    return describe(value) if list(arguments.pointers_in(value)) else value


class ConfigState(NamedTuple):
    """A config has this identity while `guards` hold."""

    config: Config
    identity: str
    guards: tuple[Guard, ...]
    hold: Callable[[], bool]

    def is_called(self, name: str) -> bool:
        return name == self.identity or name.startswith(f"{self.identity} #")


class _Kept(NamedTuple):
    choice: Choice
    stamp: object
    listed: Mapping[int, Config]
    era: object


@dataclasses.dataclass
class _Tables:
    choices: dict[Hashable, _Kept] = dataclasses.field(default_factory=dict)
    tunings: dict[Key, Tuning] = dataclasses.field(default_factory=dict)
    candidates: dict[Hashable, dict[str, Config]] = dataclasses.field(default_factory=dict)
    """Keys whose configs are pruned alike share one."""


class Memory:
    """Valid while `loaded` is current. With the same `source` and `basis` it keeps the previous tables."""

    def __init__(
        self, loaded: Loaded, source: str, basis: object, listed: Iterable[Config], previous: "Memory | None"
    ) -> None:
        self.loaded, self.source, self._basis = loaded, source, basis
        self.listed: Mapping[int, Config] = {id(config): config for config in listed}
        self.tables: _Tables = _Tables()
        self._era = object()
        self._states: dict[int, ConfigState] = {}
        if previous is not None and (previous.source, previous._basis) == (source, basis):
            self.tables = previous.tables
            if list(previous.listed) == list(self.listed):
                self.listed = previous.listed
            if previous.loaded.settings.tables != loaded.settings.tables:
                self.tables = _Tables(tunings=previous.tables.tunings)

    def state_of(self, config: Config) -> ConfigState:
        state = self._states.get(id(config))
        if state is None or not state.hold():
            inside = [guard for value in config.kwargs.values() for guard in guards_of(value)]
            watched = (*config_guards(config), *inside)
            state = ConfigState(config, configs.identity(config), watched, native.checker(watched))
            if len(self._states) >= MAX_REMEMBERED:
                self._states.clear()
            self._states[id(config)] = state
        return state

    def _shared(self, named: dict[str, Config]) -> dict[str, Config]:
        table = self.tables.candidates
        if len(table) >= MAX_REMEMBERED:
            table.clear()
        return table.setdefault((tuple(named), tuple(map(id, named.values()))), named)

    def candidates(self, pruned: Iterable[Config], without: Collection[str]) -> dict[str, Config]:
        """By the names that they have now."""
        named = configs.by_identity(pruned)
        return self._shared({name: config for name, config in named.items() if name not in without})

    def renamed(self, choice: Choice) -> Choice:
        """The choice of the same config, which has been edited since."""
        name = self.state_of(choice.config).identity
        named = self._shared({**configs.by_identity(choice.candidates.values()), name: choice.config})
        return dataclasses.replace(choice, name=name, candidates=named, on_launch=[])

    def keep(self, slot: Hashable, choice: Choice, stamp: object) -> None:
        """Its tuning is left out, as a recalled choice is only launched."""
        choice = dataclasses.replace(choice, tuning=None)
        if len(self.tables.choices) >= MAX_REMEMBERED:
            self.tables = _Tables()
        self.tables.choices[slot] = _Kept(choice, stamp, self.listed, self._era)

    def recall(self, slot: Hashable, stamp: object) -> Choice | None:
        """A winner lasts while the list has the same configs, and a stand-in only until any guard fails."""
        kept = self.tables.choices.get(slot)
        if kept is None or kept.stamp is not stamp or kept.listed is not self.listed:
            return None
        if kept.choice.source is Source.STAND_IN and kept.era is not self._era:
            return None
        return kept.choice
