"""`autotune`: Triton's decorator on cachetune's engine, with one winner per key."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner, listeners
from cachetune._triton.autotuner import Autotuner
from cachetune._triton.failures import as_tritons
from cachetune._triton.fingerprint import describe
from cachetune._triton.kernel import Kernel, is_supported
from cachetune._triton.listeners import Decision
from cachetune._triton.loaded import CompiledKernel
from cachetune.core import Key, Settings, Tuning, log
from cachetune.core.guards import NEVER, Guard, watch
from cachetune.decorators import buckets as bucket_rules, warmups
from cachetune.decorators.copies import deep_copy
from cachetune.decorators.meta import names_in
from cachetune.decorators.published import Published
from cachetune.runner.rules import Rules
from cachetune.runner.verification import Reference
from cachetune.runtime import configs as config_lists
from cachetune.runtime.call import Call
from cachetune.runtime.configs import Config
from cachetune.runtime.dispatch.methods import ATTACHED, Entry, subscript
from cachetune.tuning.memory import without_memory
from cachetune.tuning.problem import Choice, Policy, Source
from cachetune.tuning.strategies.strategy import Strategy
from cachetune.tuning.tuner import Tuner

_PUBLISHED = "_cachetune_published"


def _hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return describe(value)
    return without_memory(value)


class KeyedPolicy(Policy):
    """Serves any `Autotuner`, and keeps its attributes as Triton would."""

    owner: Autotuner

    def __init__(self, owner: Autotuner) -> None:
        super().__init__(Kernel(owner.fn), owner)
        self._own = isinstance(owner, KeyedAutotuner)
        self.key_names = list(owner.keys or ())
        if self._own:
            names_in(self.kernel, "key", owner.keys)
            names_in(self.kernel, "reset_to_zero", owner.reset_to_zero)
            names_in(self.kernel, "restore_value", owner.restore_value)
            self.check_configs()
            self.buckets = bucket_rules.parse(owner.buckets, self.key_names)
            self.steer(owner.search, owner.verify)
        kernel = self.kernel.name
        strays = [name for name in self.key_names if name not in self.kernel.parameters]
        if strays:
            message = f"{kernel}: its key names {strays[0]!r}, which is no argument, and so has no effect"
            log.once((kernel, *strays), message)

    def candidates(self, call: Call) -> Sequence[Config]:
        if len(self.owner.configs) == 1:
            return list(self.owner.configs)
        given = list(call.given.items())
        keywords = {"grid": call.grid, "warmup": call.warmup, **dict(given[call.positional :])}
        pruned = autotuner.prune(self.owner, dict(given[: call.positional]), keywords)
        if not pruned:
            raise ValueError(f"{self.kernel.name}: prune_configs_by left no config")
        return pruned

    def rules(self, settings: Settings, *, on_gpu: bool) -> Rules:
        owner = self.owner
        own_timing = autotuner.own_timing(owner)
        if own_timing is not None:
            name = getattr(own_timing, "__qualname__", repr(own_timing))
            message = f"{name} replaces Triton's Autotuner._bench, which cachetune's searches do not call"
            log.once(("_bench", name), f"{message}. A do_bench can time the configs in its place.")
        pre_hook = autotuner.user_hook(owner, "pre_hook")
        return Rules(
            written=owner.restore_value,
            zeroed=() if pre_hook else owner.reset_to_zero,
            pre_hook=pre_hook,
            post_hook=autotuner.user_hook(owner, "post_hook"),
            timer=autotuner.user_timer(owner, on_gpu=on_gpu),
            timer_judges_all=self._own or settings.full_sweep,
        )

    def _cache_keys(self, call: Call) -> list[tuple[Any, ...]]:
        """Where `cache` shows this call's winner, then where Triton itself would look."""
        if len(self.owner.configs) == 1:
            return []
        given = call.given
        named = {name: _hashable(given[name]) for name in self.key_names if name in given}
        theirs = autotuner.cache_key(self.owner, named, given)
        if not self._own:
            return [theirs]
        values = {name: _hashable(value) for name, value in self.key_values(given, bucketed=True).items()}
        in_order = {name: given[name] for name in self.kernel.parameters if name in given}
        ours = autotuner.cache_key(self.owner, values, in_order)
        return [ours] if ours == theirs else [ours, theirs]

    @property
    def _published(self) -> Published:
        """It is kept on the owner, so that the owner's copies and later tuners know it too."""
        state = vars(self.owner)
        published = state.get(_PUBLISHED)
        if published is None or published.cache is not self.owner.cache:
            published = state[_PUBLISHED] = Published(self.owner.cache, published)
        return published

    def pinned(self, call: Call) -> Config | None:
        """An entry of `cache` that someone else put there."""
        for key in self._cache_keys(call):
            config = self.owner.cache.get(key)
            if config is not None and self._published.stamp(key) is None:
                return config
        return None

    def stamp(self, call: Call) -> object:
        keys = self._cache_keys(call)
        return self._published.stamp(keys[0]) if keys else None

    def built_on(self) -> Iterable[Guard]:
        names = ("keys", "arg_names", *(("buckets", "search", "verify") if self._own else ()))
        watched = [guard for name in names for guard in autotuner.watch_attribute(self.owner, name)]
        return [*autotuner.wrapping_guards(self.owner), *watched]

    def hand_over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner = tuner_of(self.owner)
        if tuner is None:
            return Autotuner.run(self.owner, *args, **{"warmup": False, **kwargs})
        return tuner.launcher.dispatcher(*args, **kwargs)

    def basis(self) -> object:
        pruning = [getattr(self.owner, name) for name in autotuner.PRUNING]
        steering = (dict(self.owner.buckets or {}), self.owner.search) if self._own else None
        kinds = list(map(type, pruning))  # a top_k of 1.0 is not one of 1
        return pruning, kinds, steering, self.verify, super().basis()

    def guards(self) -> Iterable[Guard]:
        return [*super().guards(), *(watch(self.owner, name) for name in ("cache", *autotuner.PRUNING))]

    def call_guards(self, call: Call) -> Iterable[Guard]:
        keys = self._cache_keys(call)
        if not keys:
            return ()
        if not isinstance(self.owner.cache, dict):
            return [NEVER]
        return [self._published.guard(keys[0]), *(watch(self.owner.cache, key) for key in keys)]

    def skipped(self) -> None:
        self.owner.best_config = self.owner.configs[0]  # libraries read it after every call

    def decided(self, call: Call, key: Key, choice: Choice) -> None:
        keys = self._cache_keys(call)
        first = self.stamp(call) is None
        if keys:
            self._published.put(keys[0], choice.config)
        if choice.tuning is None:
            return
        timings = {}
        for trial in choice.tuning.trials:
            if trial.config in choice.candidates:
                times = (trial.ms, trial.low_ms, trial.high_ms)
                timings[choice.candidates[trial.config]] = [math.inf if ms is None else ms for ms in times]
        self.owner.configs_timings = timings
        self.owner.bench_time = choice.tuning.compile_seconds + choice.tuning.timing_seconds
        searched = choice.source is Source.SEARCH
        if not keys or not (searched or first):
            return
        decision = Decision(
            self.kernel, keys[0], choice.config, timings, self.owner.bench_time if searched else None
        )
        if searched and listeners.prints():
            self._print_trials(choice.tuning, choice.candidates)
            listeners.print_decision(decision)
        listeners.tell_autotune_listener(decision)

    def _print_trials(self, tuning: Tuning, candidates: Mapping[str, Config]) -> None:
        failures = {trial.config: trial.failure for trial in tuning.trials}
        for name, config in candidates.items():
            if name in failures:
                failure = failures[name]
                error = None if failure is None else as_tritons(self.kernel.name, name, failure)
                listeners.print_trial(self.kernel, config, error)

    def warm_up(self, call: Call) -> CompiledKernel | None:
        return next(iter(warmups.compile_all(vars(self.owner)[ATTACHED], call)), None)


@hide_from_dynamo
def tuner_of(owner: Autotuner) -> Tuner | None:
    """The tuner behind an `Autotuner`, or `None` if that wraps something other than a jitted function."""
    tuner: Tuner | None = owner.__dict__.get(ATTACHED)
    if tuner is not None and tuner.policy.owner is owner and tuner.fits():
        return tuner
    if not is_supported(owner.fn):
        name = owner.base_fn.__name__
        message = f"{name} is left to Triton's tuner, because it wraps a {type(owner.fn).__name__}"
        log.once(("wrapped", name), message)
        owner.__dict__.pop(ATTACHED, None)  # or `run` would go on entering its dispatcher
        return None
    outdated = ATTACHED in owner.__dict__  # `owner` is a copy of another, or has changed
    previous = tuner if tuner is not None and tuner.policy.owner is owner else None
    made = Tuner(KeyedPolicy(owner), previous=previous)
    if outdated:
        owner.__dict__[ATTACHED] = made
    return owner.__dict__.setdefault(ATTACHED, made)


class KeyedAutotuner(Autotuner):
    """What `cachetune.autotune` returns."""

    buckets: Mapping[str, bucket_rules.Bucket] | None = None
    search: str | Strategy | None = None
    verify: bool | Reference | None = None

    @Entry.DISPATCHER.serves
    @hide_from_dynamo
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        tuner = tuner_of(self)
        return super().run(*args, **kwargs) if tuner is None else tuner.launcher.dispatcher(*args, **kwargs)

    __getitem__ = subscript()

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets a tuner of its own."""
        return {name: value for name, value in self.__dict__.items() if name != ATTACHED}

    __deepcopy__ = deep_copy

    def warmup(self, /, *args: Any, **kwargs: Any) -> list[CompiledKernel | None]:
        """Compile every pruned config in parallel, and return the kernels that can run."""
        tuner = tuner_of(self)
        return super().warmup(*args, **kwargs) if tuner is None else warmups.warm_up(tuner, args, kwargs)


def autotune(
    configs: Iterable[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    buckets: Mapping[str, bucket_rules.Bucket] | None = None,
    search: str | Strategy | None = None,
    verify: bool | Reference | None = None,
) -> Callable[[Any], KeyedAutotuner]:
    """`triton.autotune`, with results always stored.

    `buckets` lets nearby values of a key argument share a winner, `search` names the strategy, and
    `verify` rejects configs whose outputs are wrong.

    The next launch follows an edit of `fn`, `keys`, `arg_names`, a heuristic's `values`, the function's
    `debug` and `pre_run_hooks`, and Triton's launch hooks and `debug` knob. Of other edits:

    - One of the chosen config is launched with no search, except under `verify`. One of another config shows
      only for new keys. What an overriding `all_kwargs` adds is launched, but is not in the stored name.
    - One of the list of configs, of pruning, `buckets`, `search` or `verify` has the call pruned and its
      config chosen again. So does clearing or replacing `cache`, or deleting the call's entry.

    Triton's compile hooks and listener are called in the calling thread, once for each variant, and a stored
    binary is a cache hit to them. If `jit_cache_hook` returns true, the call launches nothing. A `pre_hook`
    gets copies of the written tensors even in its last call, with `reset_only=True`. `warmup()` skips the
    configs that fail.

    `copy.copy` and `copy.deepcopy` give a kernel with a tuner of its own and the same jitted function. A
    jitted function that `deepcopy` meets by itself has to be in its memo, as without cachetune.
    """
    listed = config_lists.checked(configs or ())
    for where, names in (("key", key), ("reset_to_zero", reset_to_zero), ("restore_value", restore_value)):
        if isinstance(names, str):
            raise TypeError(f"{where} must be a list of argument names, not the string {names!r}")

    def decorate(fn: Any) -> KeyedAutotuner:
        if not hasattr(fn, "arg_names"):
            raise TypeError(f"autotune goes above @triton.jit, but was given {fn!r}")
        made = KeyedAutotuner(
            fn,
            fn.arg_names,
            configs if type(configs) is list else listed,
            key or [],
            reset_to_zero,
            restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )
        made.buckets, made.search, made.verify = buckets, search, verify
        tuner_of(made)  # bad arguments are reported here, not at the first launch
        return made

    return decorate
