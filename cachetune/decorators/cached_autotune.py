"""`cached_autotune`: one winner for a kernel, whatever the sizes. Code generators use it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from cachetune._triton.kernel import Kernel, Specialization
from cachetune.compiler import builds as compiler
from cachetune.core import devices, settings
from cachetune.core.errors import CachetuneError
from cachetune.core.keys import Key
from cachetune.core.records import ConfigFailure, Target
from cachetune.decorators import meta as metas
from cachetune.runner import trials
from cachetune.runner.verification import Reference
from cachetune.runtime import configs as config_lists
from cachetune.runtime.call import Call, Resolved
from cachetune.runtime.configs import Config
from cachetune.store import best_config_file as best_config
from cachetune.tuning import modes as tuning
from cachetune.tuning import precompiling
from cachetune.tuning.problem import Choice, Policy, Problem, TrialRules
from cachetune.tuning.search import preview
from cachetune.tuning.strategies.strategy import Strategy
from cachetune.tuning.tuner import Tuner


@dataclasses.dataclass(frozen=True, eq=False)
class Launcher:
    """One config of a `CachingAutotuner`. Calling it launches that config, and tunes nothing."""

    config: Config
    _tuner: Tuner = dataclasses.field(repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, name = self._tuner.policy.bind(args, kwargs, None), config_lists.identity(self.config)
        try:
            choice = Choice(name, self.config, {name: self.config})
            return self._tuner.launch(call, choice, self._tuner.backend_for(call)[0])[0].compiled
        except ConfigFailure as error:
            raise CachetuneError(
                f"{self._tuner.kernel.name}: the config [{name}] cannot run: {error}"
            ) from None


class _CachedPolicy(Policy):
    def __init__(self, owner: CachingAutotuner, mutated: Collection[str], filename: Any) -> None:
        super().__init__(Kernel(owner.fn), owner)
        self.check_configs()
        self.row_limits = owner._row_limits
        tuned = {name for config in owner.configs for name in config.all_kwargs()} | self.kernel.derived
        self.meta = None if owner.meta is None else metas.parse(self.kernel, owner.meta, tuned)
        self._order = self._short_order = [name for name in self.kernel.parameters if name not in tuned]
        self._mutated = metas.names_in(self.kernel, "mutated_arg_names", mutated)
        if not (filename is None or isinstance(filename, (str, os.PathLike))):
            raise TypeError(f"filename must be a path, not {filename!r}")
        if filename is not None and os.path.isdir(filename or "."):
            raise ValueError(f"filename must name a file, not the folder {filename!r}")
        self._path = None if filename is None else best_config.path_for(os.path.abspath(filename))
        if self.meta is not None:
            constants = self.meta.constants
            self.defaults = {**self.defaults, **constants}
            self.promised = [
                name for name, value in constants.items() if type(value) is not int or value != 1
            ]
            self.promised = [name for name in self.promised if constants[name] is not None]
            self._short_order = [name for name in self._order if name not in constants]
            self._mutated += self.meta.mutated

    def positional(self, count: int | None = None) -> Sequence[str]:
        """Callers may pass all of `meta`'s constants, or none."""
        short = count == len(self._short_order) and not self.defaults.keys() >= set(self._order[count:])
        return self._short_order if short else self._order

    def rules(self, settings: settings.Settings, *, on_gpu: bool) -> TrialRules:
        return TrialRules(written=self._mutated)

    def specialize(self, target: Target, values: Mapping[str, Any]) -> Specialization:
        actual = super().specialize(target, values)
        return actual if self.meta is None else self.meta.fit(self.kernel, values, actual)

    def grid_values(self, resolved: Resolved) -> dict[str, Any]:
        return {**resolved.options, **resolved.values}

    def shipped(self, problem: Problem) -> Config | None:
        if self._path is None:
            return None
        entries = best_config.read(self._path, problem.key.digest)
        if problem.verify:
            checks = [(entry, entry.get("cachetune", {}).get("verified")) for entry in entries]
            entries = [entry for entry, passed in checks if passed and problem.reference in (None, passed)]
        return config_lists.pick(entries, config_lists.hash_configs(self.owner.configs), self.owner.configs)

    def decided(self, call: Call, key: Key, choice: Choice) -> None:
        owner, found = self.owner, choice.tuning
        owner.best_config, owner.launchers = choice.config, [Launcher(choice.config, owner._tuner)]
        if self._path is not None and found is not None and not found.provisional:
            trial = next(trial for trial in found.trials if trial.config == choice.name)
            verified = trial.verified and (trial.reference or True)
            entry = config_lists.file_entry(
                choice.config, choice.name, config_lists.hash_configs(owner.configs), verified
            )
            best_config.write(self._path, key.digest, entry)
        if choice.searched and owner.save_cache_hook is not None:
            owner.save_cache_hook(choice.config)

    def warm_up(self, call: Call) -> None:
        self.owner._compile_for(call)


class CachingAutotuner:
    """A kernel with a list of configs, of which the fastest is found once and stored.

    `meta` gives the signature ahead of the first call. `save_cache_hook(config)` is called with each
    new winner. Written arguments are found from the kernel's IR; `mutated_arg_names` can add to them.
    `scope` is text that becomes part of the winner's key.
    """

    _row_limits: Mapping[str, int] = {}

    def __init__(
        self,
        fn: Any,
        meta: Mapping[str, Any] | None,
        configs: Iterable[Config],
        save_cache_hook: Callable[[Config], object] | None = None,
        mutated_arg_names: Collection[str] = (),
        *,
        filename: str | os.PathLike[str] | None = None,
        scope: str = "",
        search: str | Strategy | None = None,
        verify: bool | Reference | None = None,
    ) -> None:
        self.fn, self.meta, self.configs = fn, meta, config_lists.checked(configs)
        if not self.configs:
            raise ValueError("configs is empty: give at least one triton.Config")
        if not (save_cache_hook is None or callable(save_cache_hook)):
            raise TypeError(f"save_cache_hook must be a function, not {save_cache_hook!r}")
        self.save_cache_hook = save_cache_hook
        self.launchers: list[Launcher] = []
        self.best_config: Config | None = None
        self._policy = _CachedPolicy(self, mutated_arg_names, filename)
        self._policy.steer(search, verify, scope)
        self._tuner = Tuner(self._policy)
        self.arg_names = list(self._policy.positional())  # triton.heuristics needs this of what it wraps
        if type(self).run is CachingAutotuner.run:
            vars(self)["run"] = self._tuner.dispatcher  # no Python frame on a warm launch

    def __repr__(self) -> str:
        return f"<CachingAutotuner of {self._tuner.kernel.name} with {len(self.configs)} configs>"

    def run(self, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Launch, after tuning if need be. `stream=` takes a raw handle or a `torch.cuda.Stream`."""
        return self._tuner.dispatcher(*args, grid=grid, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        run: Any = self.run
        return run.bind(grid) if run is self._tuner.dispatcher else functools.partial(run, grid=grid)

    def _compile_for(self, call: Call) -> None:
        backend = self._tuner.backend_for(call)[0]
        problem = self._tuner.problem(call, backend)
        choice = tuning.look_up(problem, self._tuner.tables().tunings)[0]
        candidates = problem.candidates if choice is None else {choice.name: choice.config}
        request = functools.partial(backend.request, settings=problem.settings)
        built = precompiling.build_all(self._policy, call, candidates, backend.target, request)
        if choice is not None:
            self._tuner.adopt(problem, choice)
        elif len(self.launchers) != 1:  # another thread may have tuned meanwhile
            self.launchers = [Launcher(candidates[name], self._tuner) for name in built]

    def precompile(self, warm_cache_only_with_cc: int | str | None = None) -> None:
        """Compile every config now, or only the winner if one is stored for this GPU.

        With a capability such as `90` this only fills the cache: it needs no GPU and loads nothing.
        """
        target = None if warm_cache_only_with_cc is None else devices.parse_target(warm_cache_only_with_cc)
        if (meta := self._policy.meta) is None:
            raise ValueError("precompile needs the signature: give meta, or let the first call compile")
        call = Call(meta.example_arguments(), 0, None, warmup=True)
        if target is not None:
            now = dataclasses.replace(settings.current(), mode="tune")
            request = functools.partial(compiler.request, settings=now)
            precompiling.build_all(
                self._policy, call, config_lists.by_identity(self.configs), target, request
            )
            return
        elsewhere = (
            meta.device is not None and torch.cuda.is_available() and meta.device < torch.cuda.device_count()
        )
        with torch.cuda.device(meta.device) if elsewhere else contextlib.nullcontext():
            self._compile_for(call)

    def bench(self, launcher: Launcher, /, *args: Any, grid: Any, **kwargs: Any) -> float:
        """Milliseconds for one launcher. The caller's tensors are left as they were."""
        if not hasattr(launcher, "config"):
            raise TypeError(f"launcher must be one of this tuner's launchers, not {launcher!r}")
        call = self._policy.bind(args, kwargs, grid)
        problem = self._tuner.problem(call, self._tuner.backend_for(call)[0])
        entrant = trials.Entrant(config_lists.identity(launcher.config), launcher.config)
        try:
            resolved = preview(self._policy, call, entrant.config)
            entrant.note_supplied(call, resolved)
            entrant.program = self._tuner.program(entrant.name, resolved, problem.backend)
            return trials.bench(problem, entrant)
        except ConfigFailure as error:
            raise CachetuneError(
                f"{problem.key.kernel}: the config [{entrant.name}] cannot run: {error}"
            ) from None

    def autotune_to_one_config(self, /, *args: Any, grid: Any, **kwargs: Any) -> None:
        """Search now, in any mode, and save the winner. The caller's tensors are left as they were."""
        call = self._policy.bind(args, kwargs, grid)
        problem = self._tuner.problem(call, self._tuner.backend_for(call)[0])
        if choice := tuning.search_afresh(problem, self._tuner.tables().tunings):
            self._tuner.adopt(problem, choice)
            self._tuner.forget_entries()


class RowsAutotuner(CachingAutotuner):
    """For kernels that hold a row in one block, and would leave out the end of a longer one."""

    def __init__(self, row_limits: Mapping[str, int], *args: Any, **kwargs: Any) -> None:
        self._row_limits = row_limits
        super().__init__(*args, **kwargs)


def cached_autotune(
    configs: Iterable[Config],
    meta: Mapping[str, Any] | None = None,
    filename: str | os.PathLike[str] | None = None,
    *,
    scope: str = "",
    search: str | Strategy | None = None,
    verify: bool | Reference | None = None,
) -> Callable[[Any], CachingAutotuner]:
    """Decorate a `@triton.jit` function. With `filename`, the winner also goes to a `.best_config` file."""
    unique = config_lists.unique_configs(configs)
    if not unique:
        raise ValueError("configs is empty: give at least one triton.Config")

    def decorate(fn: Any) -> CachingAutotuner:
        return CachingAutotuner(
            fn, meta, unique, filename=filename, scope=scope, search=search, verify=verify
        )

    return decorate
