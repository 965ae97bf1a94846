"""What a decorator tells a tuner about its kernel, the problem that a call poses, and the answer to it."""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from cachetune._triton.callbacks import callback
from cachetune._triton.describer import PLAIN
from cachetune._triton.fingerprint import describe
from cachetune._triton.kernel import Kernel
from cachetune._triton.loaded import CompiledKernel
from cachetune.core import Binary, Guard, Settings, Target, Trial, Tuning, outlines
from cachetune.core.keys import VALUE_PREFIX, Key, digest_of
from cachetune.runner.isolated.runner import IsolatedRunner
from cachetune.runner.ranks import Ranks, declared
from cachetune.runner.rules import Rules
from cachetune.runner.runner import Runner
from cachetune.runner.verification import Reference
from cachetune.runtime import configs, dry_runs
from cachetune.runtime.arguments import shapes_in
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.batches import Batch
from cachetune.runtime.call import Call, dtypes, is_option
from cachetune.runtime.configs import Config
from cachetune.runtime.launcher import Launcher
from cachetune.store import Store, open_store
from cachetune.store.tables.entry import Entry
from cachetune.tuning import former, tables
from cachetune.tuning.strategies import NAMED, strategy_for
from cachetune.tuning.strategies.strategy import Strategy

MOST_TUNINGS = 128
MOST_UNSTORED_TUNINGS = 4096
"""How many tunings a tuner keeps if the store could not give them back."""

Retry = Callable[[], bool] | None
"""Says when to choose again. Without it a choice lasts until the settings change."""


class Source(enum.Enum):
    """Where a choice came from. The sources of winners are asked in this order."""

    PINNED = enum.auto()  # by an entry of `cache`, or by calling one config's launcher
    BEST_CONFIG = enum.auto()
    TABLE = enum.auto()
    MEMORY = enum.auto()
    STORE = enum.auto()
    SEARCH = enum.auto()
    ONLY_CANDIDATE = enum.auto()
    STAND_IN = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class Choice:
    """The config that a key's calls launch."""

    name: str
    candidates: Mapping[str, Config]
    source: Source
    tuning: Tuning | None = None
    retry: Retry = None
    attempts: int = 0
    """How often a search for this key has been put off."""
    on_launch: list[Callable[[Binary], None]] = dataclasses.field(default_factory=list)
    """Each is called once, with the binary of the first launch."""
    entry: Entry | None = None
    """The table's, if one chose."""

    @property
    def config(self) -> Config:
        return self.candidates[self.name]


class Owner(Protocol):
    """The object that a decorator gave the user."""

    configs: list[Config]
    best_config: Config | None


class Model(Protocol):
    """The kind of device that winners are kept for: a backend, or the facts about a GPU."""

    @property
    def name(self) -> str: ...
    @property
    def target(self) -> Target: ...
    @property
    def sm_count(self) -> int | None: ...


def device_of(backend: Model) -> str:
    """What tells GPUs of one name apart."""
    return backend.target.name + ("" if backend.sm_count is None else f", {backend.sm_count} SMs")


def _text(given: Reference | Strategy) -> str:
    text = callback(given).text
    outlines.save()
    return text


def check_verify(verify: object) -> None:
    if not (verify is None or isinstance(verify, bool) or callable(verify)):
        raise TypeError(f"verify must be True, False or a reference function, not {verify!r}")


def reference_of(verify: bool | Reference | None) -> str | None:
    """The name of a `verify` function in stored trials. Passing one says nothing about another."""
    return digest_of(_text(verify))[:16] if callable(verify) else None


def list_digest_of(candidates: Iterable[str], strategy: Strategy | None) -> str:
    return digest_of([sorted(candidates), None if strategy is None else _text(strategy)])


class Policy(abc.ABC):
    key_names: Sequence[str] = ()
    buckets: Mapping[str, Callable[[Any], Any]] = {}
    checked_names: Collection[str] = ()
    """Other arguments for each of whose values Python has to see a call."""
    scope = ""
    strategy: Strategy | None = None
    names_search = False
    """The `search` setting does not apply."""
    verify: bool | Reference | None = None

    def __init__(self, kernel: Kernel, owner: Owner) -> None:
        self.kernel, self.owner = kernel, owner

    def steer(self, search: str | Strategy | None, verify: bool | Reference | None, scope: str = "") -> None:
        """Take the arguments that both decorators have."""
        if not isinstance(scope, str):
            raise TypeError(f"scope must be text, not {scope!r}")
        self.scope = scope
        self.strategy, self.names_search = strategy_for(search), search is not None
        check_verify(verify)
        self.verify = verify

    def check_configs(self) -> None:
        parameters = self.kernel.parameters
        for name in dict.fromkeys(name for config in self.owner.configs for name in config.kwargs):
            if name not in parameters and not is_option(name):
                raise ValueError(
                    f"configs set {name!r}, which is neither a compile option nor a parameter of "
                    f"{self.kernel.name} ({', '.join(parameters)})"
                )

    def candidates(self, call: Call) -> Sequence[Config]:
        return self.owner.configs

    @abc.abstractmethod
    def rules(self, settings: Settings, *, on_gpu: bool) -> Rules:
        """What the user asked to have done around trials."""

    @abc.abstractmethod
    def warm_up(self, call: Call) -> CompiledKernel | None:
        """What `run(..., warmup=True)` does in place of a launch."""

    @abc.abstractmethod
    def decided(self, call: Call, key: Key, choice: Choice) -> None:
        """Told of each winner, searched or adopted."""

    @abc.abstractmethod
    def built_on(self) -> Iterable[Guard]:
        """When one of these fails, the owner needs a new policy and tuner."""

    @abc.abstractmethod
    def hand_over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call with that new tuner."""

    def basis(self) -> object:
        """Choices are kept while this stays equal. It is asked for after a guard has failed.

        Every policy's has the values that its `verify` function is watched for.
        """
        return [callback(guard.expected).text for guard in Policy.guards(self)]

    def stamp(self, call: Call) -> object:
        """The choice for calls like this one is kept while this is the same object."""
        return None

    def pinned(self, call: Call) -> Config | None:
        """A config that the user has fixed for this call."""
        return None

    def guards(self) -> Iterable[Guard]:
        return callback(self.verify).guards if callable(self.verify) else ()

    def verify_under(self, settings: Settings) -> bool | Reference:
        """The kernel's own `verify`, or else the setting."""
        return settings.verify if self.verify is None else self.verify

    def strategy_under(self, settings: Settings) -> Strategy | None:
        """The kernel's own `search`, or else the setting."""
        return self.strategy if self.names_search else NAMED[settings.search]

    def call_guards(self, call: Call) -> Iterable[Guard]:
        """While these hold, `pinned` gives the same answer for calls like this one."""
        return ()

    def shipped(self, problem: "Problem") -> Config | None:
        """The winner in a `.best_config` file."""
        return None

    def skipped(self) -> None:  # noqa: B027
        """Told of a call with an empty grid, for which nothing was chosen."""

    def key_values(self, given: Mapping[str, Any], *, bucketed: bool) -> dict[str, Any]:
        """A kernel with one config has nothing to choose, and so no key values."""
        return self.named_values(given, bucketed=bucketed) if len(self.owner.configs) > 1 else {}

    def named_values(self, given: Mapping[str, Any], *, bucketed: bool) -> dict[str, Any]:
        """Of the arguments that the key names."""
        known = {**self.kernel.defaults, **given}
        values = {name: known[name] for name in self.key_names if name in known}
        for name, bucket in self.buckets.items():
            if bucketed and values.get(name) is not None:
                values[name] = bucket(values[name])
        return values

    def winner_key(self, backend: Model | None, given: Mapping[str, Any]) -> Key:
        """Without a backend it tells calls apart, but names no stored winner."""
        gpu = "" if backend is None else backend.name
        option_names = sorted(given.keys() - self.kernel.parameters.keys())
        options = [f"{name}={describe(given[name])}" for name in option_names]
        values = self.key_values(given, bucketed=True)
        taken = self.kernel.fingerprint
        parts = {**self.kernel.key_parts(), "source": taken.digest}
        parts |= {"gpu": gpu, "dtypes": dtypes(self.kernel, given)}
        parts["options"] = ", ".join(filter(None, [self.scope, *options]))
        parts["device"] = "" if backend is None else device_of(backend)
        parts |= {VALUE_PREFIX + name: describe(value) for name, value in values.items()}
        if backend is not None and backend.target.backend != "cuda":
            return Key(parts)  # the first release went by the name alone, which many AMD models share
        texts = {
            VALUE_PREFIX + name: former.text_for_later(value)
            for name, value in values.items()
            if type(value) not in PLAIN
        }
        return Key(parts, functools.partial(former.winner_key, parts, taken, texts, self.renames))

    def question(self, paths: Sequence[Path], key: Key, given: Mapping[str, Any]) -> tables.Question:
        """What these tables are asked about the call with this key."""
        arguments = {name: value for name, value in given.items() if name in self.kernel.parameters}
        unnamed = functools.partial(tables.tritons_key, self.key_names, arguments)
        return tables.Question(paths, self.kernel.qualified_name, key, unnamed)

    def renames(self) -> dict[str, str]:
        """Today's text for what the first release's records of this kernel say otherwise."""
        named = configs.by_identity(self.owner.configs)
        found = configs.renames(self.owner.configs)
        found[former.list_digest(named, self.strategy)] = list_digest_of(named, self.strategy)
        reference = reference_of(self.verify)
        if reference is not None:
            found[former.reference(self.verify)] = reference
        return {old: new for old, new in found.items() if old}


@dataclasses.dataclass(frozen=True)
class Problem:
    """One choice to be made."""

    policy: Policy
    launcher: Launcher
    call: Call
    backend: Backend
    settings: Settings
    key: Key
    candidates: Mapping[str, Config]
    memory: dict[Key, Tuning]
    """The tuner's own copy of its latest tunings, which serves where the store cannot be written."""
    whole: Mapping[str, Config] | None = None
    """The candidates before those that failed for this call were taken out."""

    def remember(self, tuning: Tuning) -> None:
        key = Key(self.key.parts)  # without what finds the former key
        self.memory.pop(key, None)
        self.memory[key] = dataclasses.replace(tuning, key=key)
        most = MOST_UNSTORED_TUNINGS if self.store.has_lost_winners else MOST_TUNINGS
        if len(self.memory) > most:
            for old in list(self.memory)[: most // 4]:
                self.memory.pop(old, None)

    @functools.cached_property
    def store(self) -> Store:
        return open_store(self.settings)

    @functools.cached_property
    def question(self) -> tables.Question:
        return self.policy.question(self.settings.tables, self.key, self.call.given)

    @property
    def shapes(self) -> str:
        """Calls with one key may differ in these, and so in their times."""
        given = [self.call.given.get(name) for name in self.launcher.kernel.parameters]
        unbucketed = self.policy.named_values(self.call.given, bucketed=False)
        sizes = [value for value in unbucketed.values() if type(value) is int]
        return digest_of([shapes_in(tuple(given)), sizes])[:8]

    @property
    def may_search(self) -> bool:
        return self.settings.mode in ("tune", "background")

    @property
    def ranks(self) -> Ranks:
        return declared(self.launcher.kernel).ranks

    @property
    def verify(self) -> bool | Reference:
        return self.policy.verify_under(self.settings)

    @property
    def strategy(self) -> Strategy | None:
        return self.policy.strategy_under(self.settings)

    @functools.cached_property
    def reference(self) -> str | None:
        return reference_of(self.verify)

    @functools.cached_property
    def list_digest(self) -> str:
        """Names the question that a stored decision answers: these candidates, searched in this way."""
        return list_digest_of(self.candidates, self.strategy)

    @functools.cached_property
    def _former_list_digest(self) -> str:
        return former.list_digest(self.candidates, self.strategy)

    @functools.cached_property
    def _other_list_digests(self) -> list[str]:
        """Those of other values of the `search` setting whose winners serve too."""
        if self.policy.names_search:
            return []
        serving = [None] if self.may_search else NAMED.values()
        return [list_digest_of(self.candidates, each) for each in serving if each is not self.strategy]

    @functools.cached_property
    def _former_reference(self) -> str:
        return former.reference(self.verify)

    def decision(self, tuning: Tuning) -> str | None:
        """The config that `tuning` chose for these candidates."""
        decided = tuning.decisions.get(self.list_digest) or tuning.decisions.get(self._former_list_digest)
        return decided or next(filter(None, map(tuning.decisions.get, self._other_list_digests)), None)

    def checked(self, trial: Trial) -> bool:
        """Whether the trial's verdict is that of this problem's `verify` function."""
        if None in (trial.reference, self.reference) or trial.reference == self.reference:
            return trial.reference == self.reference
        return trial.reference == self._former_reference

    def batch(self) -> Batch:
        return Batch(self.launcher.binder, self.call, self.backend.target, self.settings, self.backend.submit)

    def runner(self) -> Runner:
        dry_runs.refuse("times a kernel")
        rules = dataclasses.replace(
            self.policy.rules(self.settings, on_gpu=self.backend.steady),
            verify=self.verify,
            repeatable=declared(self.launcher.kernel).repeatable,
            timeout=self.settings.trial_timeout,
        )
        kind = IsolatedRunner if self.settings.isolate else Runner
        return kind(self.launcher, self.call, self.backend, rules, self.ranks)
