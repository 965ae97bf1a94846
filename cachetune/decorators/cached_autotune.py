"""`cached_autotune`: one winner for a kernel, whatever the sizes. Code generators use it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from cachetune._triton import autotuner
from cachetune._triton.kernel import Kernel
from cachetune.core import CachetuneError, ConfigFailure, Guard, Key, devices, guards, names, settings
from cachetune.core.errors import CompileVetoed
from cachetune.decorators import best_config
from cachetune.decorators.conventions import Conventions
from cachetune.decorators.copies import deep_copy
from cachetune.decorators.meta import GeneratedBinder, names_in
from cachetune.runner.rules import Rules
from cachetune.runner.verification import Reference
from cachetune.runtime import configs as config_lists
from cachetune.runtime.batches import Batch
from cachetune.runtime.call import Call
from cachetune.runtime.configs import Config
from cachetune.store import best_config_file
from cachetune.tuning import ahead, lookup, modes
from cachetune.tuning.problem import Choice, Policy, Problem, Source
from cachetune.tuning.strategies.strategy import Strategy
from cachetune.tuning.tuner import Tuner


@contextlib.contextmanager
def _naming_failures(kernel: Kernel, config: str) -> Iterator[None]:
    try:
        yield
    except ConfigFailure as error:
        raise CachetuneError(f"{kernel.name}: the config [{config}] cannot run: {error}") from None


@dataclasses.dataclass(frozen=True, eq=False)
class ConfigLauncher:
    """One config of a `CachingAutotuner`. Calling it launches that config, and tunes nothing."""

    config: Config
    _owner: "CachingAutotuner" = dataclasses.field(repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tuner = self._owner._tuner
        launcher, pick = tuner.launcher, tuner.pick(lookup.pinned(self.config))
        call = launcher.binder.bind(args, kwargs, None)
        with _naming_failures(launcher.kernel, pick.name):
            return launcher.launch(call, pick, launcher.backend_for(call)).program.compiled


def _best_config_path(filename: object) -> Path | None:
    """A text of `load_source` has none: its file is in the store, where its winners are too."""
    if not isinstance(filename, (str, os.PathLike)):
        raise TypeError(f"filename must be a path, not {filename!r}")
    if os.path.isdir(filename or "."):
        raise ValueError(f"filename must name a file, not the folder {filename!r}")
    is_loaded = Path(filename).name.startswith(names.LOADED)
    return None if is_loaded else best_config_file.path_for(os.path.abspath(filename))


class _CachedPolicy(Policy):
    owner: "CachingAutotuner"

    def __init__(self, owner: "CachingAutotuner", mutated: Collection[str], path: Path | None) -> None:
        super().__init__(Kernel(owner.fn, nameless=True), owner)
        self.check_configs()
        self.checked_names = owner._conventions.row_limits
        self.binder = GeneratedBinder(self.kernel, owner.configs, owner.meta, owner._conventions)
        self._mutated = names_in(self.kernel, "mutated_arg_names", mutated)
        if self.binder.meta is not None:
            self._mutated += self.binder.meta.mutated
        self._path = path

    def built_on(self) -> Iterable[Guard]:
        return [*autotuner.wrapping_guards(self.owner), guards.watch(self.owner, "meta")]

    def hand_over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.owner._tuner.launcher.dispatcher(*args, **kwargs)

    def rules(self, settings: settings.Settings, *, on_gpu: bool) -> Rules:
        return Rules(written=self._mutated)

    def shipped(self, problem: Problem) -> Config | None:
        if self._path is None:
            return None
        verify = bool(problem.verify)
        return best_config.read(self._path, problem.key, self.owner.configs, verify, problem.reference)

    def decided(self, call: Call, key: Key, choice: Choice) -> None:
        owner, tuning = self.owner, choice.tuning
        owner.best_config = choice.config
        owner.launchers = [ConfigLauncher(choice.config, owner)]
        if self._path is not None and tuning is not None and not tuning.provisional:
            trial = next(trial for trial in tuning.trials if trial.config == choice.name)
            best_config.write(self._path, key, owner.configs, choice.config, trial)
        if choice.source is Source.SEARCH and owner.save_cache_hook is not None:
            owner.save_cache_hook(choice.config)

    def warm_up(self, call: Call) -> None:
        self.owner._compile_for(call)


class CachingAutotuner:
    """A kernel with a list of configs, of which the fastest is found once and stored.

    `meta` gives the signature ahead of the first call. `save_cache_hook(config)` is called with each
    new winner. Written arguments are found from the kernel's IR; `mutated_arg_names` can add to them.
    `scope` is text that becomes part of the winner's key.
    """

    _conventions = Conventions()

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
        self.launchers: list[ConfigLauncher] = []
        self.best_config: Config | None = None
        self._mutated = mutated_arg_names
        self._path = None if filename is None else _best_config_path(filename)
        self._steering = (search, verify, scope)
        self._attach(None)

    def _attach(self, previous: Tuner | None) -> None:
        policy = _CachedPolicy(self, self._mutated, self._path)
        policy.steer(*self._steering)
        state = vars(self)
        wrapped = "run" in state and state["run"] is not state.get("_entrance")
        self._binder = policy.binder
        self._attached = Tuner(policy, self._binder, previous)
        self._dispatcher = self._attached.launcher.dispatcher
        own_grid = self._conventions.grid
        self._entrance = functools.partial(self._dispatcher, grid=own_grid) if own_grid else self._dispatcher
        self.arg_names = list(self._binder.positional())  # triton.heuristics needs this of what it wraps
        if type(self).run is CachingAutotuner.run and not wrapped:
            state["run"] = self._entrance  # no Python frame on a warm launch

    def _refresh(self) -> None:
        if not self._attached.fits():
            self._attach(self._attached)

    @property
    def _tuner(self) -> Tuner:
        self._refresh()
        return self._attached

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets a tuner of its own."""
        state = {name: value for name, value in vars(self).items() if value is not self._entrance}
        for name in ("_attached", "_binder", "_dispatcher"):
            state.pop(name, None)
        state["launchers"] = [launcher.config for launcher in self.launchers]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.launchers = [ConfigLauncher(config, self) for config in state["launchers"]]
        self._attach(None)

    __deepcopy__ = deep_copy

    def __repr__(self) -> str:
        return f"<CachingAutotuner of {self._attached.kernel.name} with {len(self.configs)} configs>"

    def run(self, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Launch, after tuning if need be. `stream=` takes a raw handle or a `torch.cuda.Stream`."""
        return self._dispatcher(*args, grid=grid, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        run: Any = self.run
        return self._dispatcher.bind(grid) if run is self._entrance else functools.partial(run, grid=grid)

    def _compile_for(self, call: Call) -> None:
        problem = self._tuner.problem(call)
        choice = lookup.look_up(problem).choice
        candidates = problem.candidates if choice is None else {choice.name: choice.config}
        built = problem.batch().build(candidates)
        if choice is not None:
            self._tuner.adopt(problem, choice)
        elif len(self.launchers) != 1:  # another thread may have tuned meanwhile
            self.launchers = [ConfigLauncher(candidates[name], self) for name in built]

    def _example_call(self) -> Call:
        """One that keeps all of `meta`'s promises."""
        self._refresh()
        if self._binder.meta is None:
            raise ValueError("precompile needs the signature: give meta, or let the first call compile")
        return Call(self._binder.meta.example_arguments(), 0, None, warmup=True)

    def _compile_ahead(self) -> None:
        """Start the compiles that the first call will wait for."""
        call = self._example_call()
        with contextlib.suppress(CompileVetoed):
            ahead.compile_for_key(self._tuner.problem(dataclasses.replace(call, warmup=False)))

    def precompile(self, warm_cache_only_with_cc: int | str | None = None) -> None:
        """Compile every config now, or only the winner if one is stored for this GPU.

        With a capability such as `90` this only fills the cache: it needs no GPU and loads nothing.
        """
        target = None if warm_cache_only_with_cc is None else devices.parse_target(warm_cache_only_with_cc)
        call = self._example_call()
        with contextlib.suppress(CompileVetoed):
            if target is not None:
                now = dataclasses.replace(settings.current(), mode="tune")
                Batch(self._binder, call, target, now).build(config_lists.by_identity(self.configs))
                return
            index = None if self._binder.meta is None else self._binder.meta.device
            present = torch.cuda.is_available() and index in range(torch.cuda.device_count())
            with torch.cuda.device(index) if present else contextlib.nullcontext():
                self._compile_for(call)

    def bench(self, launcher: ConfigLauncher, /, *args: Any, grid: Any, **kwargs: Any) -> float:
        """Milliseconds for one launcher. The caller's tensors are left as they were."""
        if not hasattr(launcher, "config"):
            raise TypeError(f"launcher must be one of this tuner's launchers, not {launcher!r}")
        runner = self._tuner.problem(self._binder.bind(args, kwargs, grid)).runner()
        name = config_lists.identity(launcher.config)
        with _naming_failures(self._tuner.kernel, name):
            return runner.bench(runner.load(name, launcher.config))

    def autotune_to_one_config(self, /, *args: Any, grid: Any, **kwargs: Any) -> None:
        """Search now, in any mode, and save the winner. The caller's tensors are left as they were."""
        problem = self._tuner.problem(self._binder.bind(args, kwargs, grid))
        choice = modes.search_afresh(problem)
        if choice is not None:
            self._tuner.adopt(problem, choice)
            self._tuner.launcher.forget_routes()


class GeneratedAutotuner(CachingAutotuner):
    """What a config generator makes."""

    def __init__(self, conventions: Conventions, *args: Any, **kwargs: Any) -> None:
        self._conventions = conventions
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
