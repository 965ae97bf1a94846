"""Users' tuned kernels in a compiled graph, launched by the tuner that launches them eagerly."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cachetune._torch import inductor
from cachetune._torch.inductor import Offered
from cachetune._triton.autotuner import Autotuner, JITFunction, innermost
from cachetune.core import ConfigFailure, FailureKind, log
from cachetune.decorators.autotune import tuner_of
from cachetune.runtime.configs import Config

Grids = Sequence[tuple[Mapping[str, Any], Callable[..., Any]]]
"""Each config that Dynamo left, with the heuristics' values, and its grid."""


def _is_traced_as(config: Config, traced: Mapping[str, Any]) -> bool:
    own = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return all(name in traced and traced[name] == value for name, value in own.items())


def _prunes(owner: Autotuner) -> bool:
    return owner.early_config_prune is not None or owner.perf_model is not None


def _with_traced_configs(owner: Autotuner, grids: Grids) -> Autotuner | None:
    """Dynamo has run the pruning, which needs the arguments as the user passed them. So a copy has none."""
    kept = [config for config in owner.configs if any(_is_traced_as(config, traced) for traced, _ in grids)]
    if not all(any(_is_traced_as(config, traced) for config in kept) for traced, _ in grids):
        return None
    if not _prunes(owner):
        return owner if len(kept) == len(owner.configs) else None
    pruned = copy.copy(owner)
    pruned.configs, pruned.early_config_prune, pruned.perf_model = kept, None, None
    return pruned


class Taken:
    """What the graph's code calls, with the run-time arguments and then those of the grids."""

    def __init__(self, kernel: Offered, owner: Autotuner, grids: Grids) -> None:
        tuner = tuner_of(owner)
        assert tuner is not None
        parameters, defaults = tuner.kernel.parameters, tuner.kernel.defaults
        self._owner = owner
        self._passed = [name for name in kernel.triton_meta["signature"] if not parameters[name].constexpr]
        self._constants = kernel.triton_meta["constants"]
        self._tuned = [name for name in parameters if any(name in traced for traced, _ in grids)]
        self._grids = {tuple(map((defaults | dict(traced)).get, self._tuned)): grid for traced, grid in grids}

    def _grid(self, extra: tuple[Any, ...], values: Mapping[str, Any]) -> Any:
        grid = self._grids.get(tuple(map(values.get, self._tuned)))
        if grid is None:
            raise ConfigFailure(FailureKind.GRID, "torch.compile has traced no grid for it")
        return grid(*extra)

    def run(self, *args: Any, stream: int) -> Any:
        given = dict(zip(self._passed, args, strict=False), **self._constants)
        grid = functools.partial(self._grid, args[len(self._passed) :])
        tuner = tuner_of(self._owner)
        assert tuner is not None
        return tuner.launcher.dispatcher.bind(grid)(**given, stream=stream)


def take(kernel: Offered) -> Taken | None:
    """A kernel with one config has no winner to get, and stays with Inductor."""
    grids = kernel.precomputed_grids()
    if not grids or kernel.device.type not in inductor.DEVICE_TYPES:
        return None
    for traced in inductor.traced_kernels():
        jitted = innermost(traced.fn) if isinstance(traced, Autotuner) else None
        if isinstance(jitted, JITFunction) and kernel.is_copy_of(jitted):
            owner = _with_traced_configs(traced, grids)
            if owner is not None:
                return Taken(kernel, owner, grids)
    message = f"Inductor tunes {kernel.name} itself: no tuner has the source and the configs that were traced"
    log.once(("left to Inductor", kernel.name), message, logging.INFO)
    return None
