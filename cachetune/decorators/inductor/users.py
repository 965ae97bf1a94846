"""Users' tuned kernels in a compiled graph, launched by the tuner that launches them eagerly.

Generated code does not say which tuner that is, so it is found by its text and its configs. What the kernel
computes follows from the traced values alone, whichever tuner is found.
"""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cachetune._torch import inductor
from cachetune._torch.inductor import Offered
from cachetune._triton.autotuner import Autotuner, Heuristics, JITFunction, innermost
from cachetune._triton.kernel import Kernel
from cachetune.core import ConfigFailure, FailureKind, log
from cachetune.decorators.autotune import tuner_of
from cachetune.runtime.configs import Config

Values = Mapping[str, Any]


class Traced(NamedTuple):
    """A config that Dynamo left."""

    values: Values
    """With those of the heuristics below the tuner."""
    grid: Callable[..., Any]


def _is_traced_as(config: Config, kernel: Kernel, traced: Traced) -> bool:
    own = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    others = (traced.values.keys() - own.keys()) & kernel.parameters.keys()
    agrees = all(name in traced.values and traced.values[name] == value for name, value in own.items())
    return agrees and others == kernel.derived - own.keys()


class Taken:
    """What the graph's code calls, with the run-time arguments and then those of the grids."""

    def __init__(
        self, offered: Offered, owner: Autotuner, kernel: Kernel, found: Mapping[int, Traced]
    ) -> None:
        """`found` is by the position in the owner's configs."""
        parameters, configs = kernel.parameters, [owner.configs[position] for position in found]
        self._passed = [name for name in offered.triton_meta["signature"] if not parameters[name].constexpr]
        self._constants = offered.triton_meta["constants"]
        self._tuned = [name for name in parameters if any(name in config.kwargs for config in configs)]
        self._defaults = kernel.defaults
        self._traced = {self._slot(each.values): each for each in found.values()}
        self._owner = owner
        # Pruning and heuristics need the arguments as the user passed them, and Dynamo has run both.
        if kernel.derived or _prunes(owner):
            self._owner = copy.copy(owner)
            self._owner.configs, self._owner.early_config_prune, self._owner.perf_model = configs, None, None
        if kernel.derived:
            layer = {name: functools.partial(self._derived, name) for name in kernel.derived}
            self._owner.fn = Heuristics(kernel.jit, owner.arg_names, layer)

    def _slot(self, values: Values) -> tuple[Any, ...]:
        return tuple([values.get(name, self._defaults.get(name)) for name in self._tuned])

    def _find(self, values: Values) -> Traced:
        traced = self._traced.get(self._slot(values))
        if traced is None:
            raise ConfigFailure(FailureKind.GRID, "torch.compile has traced no grid for it")
        return traced

    def _derived(self, name: str, values: Values) -> Any:
        return self._find(values).values[name]

    def _grid(self, extra: tuple[Any, ...], values: Values) -> Any:
        return self._find(values).grid(*extra)

    def run(self, *args: Any, stream: int) -> Any:
        given = dict(zip(self._passed, args, strict=False), **self._constants)
        grid = functools.partial(self._grid, args[len(self._passed) :])
        tuner = tuner_of(self._owner)
        assert tuner is not None
        return tuner.launcher.dispatcher.bind(grid)(**given, stream=stream)


def _prunes(owner: Autotuner) -> bool:
    return owner.early_config_prune is not None or owner.perf_model is not None


def _depends_on_options(kernel: Kernel, listed: Sequence[Traced]) -> bool:
    """Whether a grid or a heuristic has read a compile option in a config's kwargs. A launch shows none."""
    seen: dict[str, object] = {}
    for values, grid in listed:
        tuned = repr([values.get(name) for name in kernel.parameters if name not in kernel.derived])
        outcome = (grid.__code__, [values.get(name) for name in kernel.derived])
        if seen.setdefault(tuned, outcome) != outcome:
            return True
    return False


def _taken_by(owner: Autotuner, offered: Offered, listed: Sequence[Traced]) -> Taken | None:
    kernel = Kernel(owner.fn)
    found = {
        position: traced
        for position, config in enumerate(owner.configs)
        for traced in listed
        if _is_traced_as(config, kernel, traced)
    }
    has_them_all = all(any(traced.values == each.values for each in found.values()) for traced in listed)
    has_no_more = _prunes(owner) or len(found) == len(owner.configs)
    is_served = has_them_all and has_no_more and not _depends_on_options(kernel, listed)
    return Taken(offered, owner, kernel, found) if is_served else None


def take(offered: Offered) -> Taken | None:
    """A kernel with one config has no winner to get, and stays with Inductor."""
    listed = [Traced(*each) for each in offered.precomputed_grids()]
    if not listed or offered.device.type not in inductor.DEVICE_TYPES:
        return None
    owners = [each for each in inductor.traced_kernels() if isinstance(each, Autotuner)]
    owners.sort(key=lambda each: type(each) is Autotuner and not each.keys)  # as Dynamo's copies are
    for owner in owners:
        jitted = innermost(owner.fn)
        is_it = isinstance(jitted, JITFunction) and offered.is_copy_of(jitted)
        taken = _taken_by(owner, offered, listed) if is_it else None
        if taken is not None:
            return taken
    message = (
        f"Inductor tunes {offered.name} itself: no tuner has the source and the configs that were traced"
    )
    log.once(("left to Inductor", offered.name), message, logging.INFO)
    return None
