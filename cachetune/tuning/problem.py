"""What a decorator tells the engine about its kernel."""

from __future__ import annotations

import abc
import dataclasses
import functools
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from cachetune._triton.fingerprint import describe
from cachetune._triton.kernel import Kernel, Specialization, Variant
from cachetune.core.guards import Guard
from cachetune.core.keys import VALUE_PREFIX, Key, digest_of
from cachetune.core.records import Target, Tuning
from cachetune.core.settings import Settings
from cachetune.runner import verification
from cachetune.runner.verification import Reference
from cachetune.runtime import call as calls
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import Call, Resolved
from cachetune.runtime.configs import Config
from cachetune.store import Store, open_store
from cachetune.tuning.strategies.choosing import strategy_for
from cachetune.tuning.strategies.strategy import Strategy


@dataclasses.dataclass(frozen=True)
class TrialRules:
    """What the user asked to have done around trials."""

    written: Collection[str] = ()
    zeroed: Collection[str] = ()
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] | None = None
    timer: Callable[..., Any] | None = None
    """A `do_bench`."""
    timer_judges_all: bool = False
    """Otherwise the race runs first, and the timer decides between close finalists."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The config that a key's calls launch."""

    name: str
    config: Config
    candidates: Mapping[str, Config]
    stand_in: bool = False
    retry: Callable[[], bool] | None = None
    """Says when to choose again. Without it the choice lasts until the settings change."""
    attempts: int = 0
    """How often a search for this key has been put off."""
    tuning: Tuning | None = None
    searched: bool = False
    on_launch: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    """Each is called once, after the first launch."""


class Policy(abc.ABC):
    key_names: Sequence[str] = ()
    buckets: Mapping[str, Callable[[Any], Any]] = {}
    scope = ""
    strategy: Strategy | None = None
    verify: bool | Reference | None = None
    promised: Collection[str] | None = None
    """With a `meta`: the run-time parameters whose exact values select the binary."""
    row_limits: Mapping[str, int] = {}
    """The most that each of these arguments may be, because one block has to hold that many elements."""

    def __init__(self, kernel: Kernel, owner: Any) -> None:
        self.kernel = kernel
        self.owner = owner
        """The user's object, with `configs` and `best_config`."""
        self.defaults: Mapping[str, Any] = kernel.defaults

    def steer(self, search: str | Strategy | None, verify: bool | Reference | None, scope: str = "") -> None:
        """Take the arguments that both decorators have."""
        if not isinstance(scope, str):
            raise TypeError(f"scope must be text, not {scope!r}")
        self.strategy, self.verify, self.scope = strategy_for(search), verification.checked(verify), scope

    def check_configs(self) -> None:
        parameters = self.kernel.parameters
        for name in {name: None for config in self.owner.configs for name in config.kwargs}:
            if name not in parameters and not calls.is_option(name):
                raise ValueError(
                    f"configs set {name!r}, which is neither a compile option nor a parameter of "
                    f"{self.kernel.name} ({', '.join(parameters)})"
                )

    @abc.abstractmethod
    def positional(self, count: int | None = None) -> Sequence[str]:
        """The parameters that this many positional arguments go to."""

    def candidates(self, call: Call) -> Sequence[Config]:
        return self.owner.configs

    def rules(self, settings: Settings, *, on_gpu: bool) -> TrialRules:
        return TrialRules()

    def specialize(self, target: Target, values: Mapping[str, Any]) -> Specialization:
        return self.kernel.specialize(target, values)

    def grid_values(self, resolved: Resolved) -> dict[str, Any]:
        """What a callable grid is given."""
        return dict(resolved.values)

    def pinned(self, call: Call) -> Config | None:
        """A config that the user has fixed for this call."""
        return None

    def guards(self) -> Iterable[Guard]:
        return ()

    def call_guards(self, call: Call) -> Iterable[Guard]:
        """While these hold, `pinned` gives the same answer for calls like this one."""
        return ()

    def shipped(self, problem: Problem) -> Config | None:
        """A winner that is kept outside the store."""
        return None

    def decided(self, call: Call, key: Key, choice: Choice) -> None:  # noqa: B027
        """Told of each winner, searched or adopted."""

    def skipped(self) -> None:  # noqa: B027
        """Told of a call with an empty grid, for which nothing was chosen."""

    def recalled(self, call: Call, choice: Choice) -> None:  # noqa: B027
        """Told when Python finds a call's winner in memory."""

    @abc.abstractmethod
    def warm_up(self, call: Call) -> Any:
        """What `run(..., warmup=True)` does in place of a launch."""

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Call:
        named = any(name in self.kernel.parameters for name in kwargs)
        call = calls.bind(self.kernel, self.positional(None if named else len(args)), args, kwargs, grid)
        for name, limit in self.row_limits.items():
            if isinstance(length := call.given.get(name), numbers.Integral) and int(length) > limit:
                raise ValueError(
                    f"{self.kernel.name} got {name}={length}, but its size_hints give a block of {limit}, "
                    "which must hold a whole row"
                )
        return call

    def resolve(self, call: Call, config: Config) -> Resolved:
        return calls.resolve(self.kernel, call, config, self.defaults)

    def variant(self, target: Target, resolved: Resolved) -> Variant:
        specialization = self.specialize(target, resolved.values)
        return self.kernel.variant(target, specialization, resolved.values, resolved.options)

    def key_values(self, given: Mapping[str, Any], *, bucketed: bool) -> dict[str, Any]:
        """A kernel with one config has nothing to choose, and so no key values."""
        known = {**self.defaults, **given} if len(self.owner.configs) > 1 else {}
        values = {name: known[name] for name in self.key_names if name in known}
        for name, bucket in self.buckets.items():
            if bucketed and values.get(name) is not None:
                values[name] = bucket(values[name])
        return values

    def winner_key(self, gpu: str, dtypes: str, given: Mapping[str, Any]) -> Key:
        options = [
            f"{name}={describe(given[name])}" for name in sorted(given.keys() - self.kernel.parameters.keys())
        ]
        values = self.key_values(given, bucketed=True)
        return Key(
            {
                **self.kernel.key_parts(),
                "gpu": gpu,
                "dtypes": dtypes,
                "options": ", ".join(filter(None, [self.scope, *options])),
                **{VALUE_PREFIX + name: describe(value) for name, value in values.items()},
            }
        )


@dataclasses.dataclass(frozen=True)
class Problem:
    """One choice to be made."""

    policy: Policy
    call: Call
    backend: Backend
    settings: Settings
    key: Key
    candidates: Mapping[str, Config]

    @property
    def store(self) -> Store:
        return open_store(self.settings)

    @property
    def verify(self) -> bool | Reference:
        return self.settings.verify if self.policy.verify is None else self.policy.verify

    @functools.cached_property
    def reference(self) -> str | None:
        """Names the `verify` function. Passing one says nothing about another."""
        return digest_of(describe(self.verify))[:16] if callable(self.verify) else None

    @property
    def list_digest(self) -> str:
        """Names the question that a stored decision answers: these candidates, searched in this way."""
        strategy = self.policy.strategy
        return digest_of([sorted(self.candidates), None if strategy is None else describe(strategy)])
