"""Inductor's pointwise and reduction kernels, rewritten to have cachetune's generators as decorators."""

import contextlib
import logging
from typing import Any

import torch

from cachetune._torch import inductor
from cachetune._torch.inductor import Offered
from cachetune.core import log
from cachetune.decorators.cached_autotune import CachingAutotuner
from cachetune.decorators.conventions import DETERMINISM, OWN_CONFIGS
from cachetune.decorators.loading import load_source

GENERATORS = ("pointwise", "reduction", "persistent_reduction")

_IRRELEVANT = (
    *("cachetune", "kernel_name", "backend_hash", "is_hip", "warp_size", "max_threads_per_block"),
    *("num_load", "num_store", "num_reduction", "atomic_add_found", "tiling_scores", "reduction_hint"),
    *("autotune_hints", "autotune_pointwise", "max_autotune", "max_autotune_pointwise", "spill_threshold"),
    *("autotune_local_cache", "autotune_remote_cache", "force_disable_caches", "incremental_autotune"),
    *("dynamic_scale_rblock", "add_persistent_rblock", "min_split_scan_rblock", "dynamic_disable_pipelining"),
    *("mix_order_reduction_allow_multi_stages", "has_loadstore_with_contiguous_rdim"),
    *("coordinate_descent_search_radius", "coordinate_descent_check_all_directions", "store_cubin"),
)
"""The keys of `inductor_meta` that only shape Inductor's own list. The text is the same without them."""


def _decorator(kernel: Offered) -> str:
    """It names no device index, so all GPUs of a kind share the module, and its name in tables."""
    device, given = kernel.device, kernel.inductor_meta
    facts = f"{device.type!r}, None, {device.multi_processor_count}, {device.cc!r}"
    triton_meta = {key: value for key, value in kernel.triton_meta.items() if not key.startswith("device")}
    inductor_meta = {key: value for key, value in given.items() if key not in _IRRELEVANT}
    inductor_meta[OWN_CONFIGS] = kernel.configs()
    if kernel.decorator == "pointwise":
        particular = f"min_elem_per_thread={kernel.least_per_thread}"
    else:
        particular = f"reduction_hint=ReductionHint.{given['reduction_hint'].name}"
    return (
        "import cachetune.heuristics\n"
        f"@cachetune.heuristics.{kernel.decorator}(\n"
        f"    size_hints={kernel.size_hints!r},\n"
        f"    {particular},\n"
        f"    triton_meta={{**{triton_meta!r}, 'device': DeviceProperties({facts})}},\n"
        f"    inductor_meta={inductor_meta!r},\n"
        ")\n"
    )


def _is_left_to_inductor(kernel: Offered) -> bool:
    given = kernel.inductor_meta
    tunes = any(map(given.get, ("autotune_pointwise", "max_autotune", "max_autotune_pointwise")))
    order_is_fixed = kernel.decorator != "pointwise" and any(map(given.get, DETERMINISM))
    is_ordinary = kernel.device.type in inductor.DEVICE_TYPES and kernel.size_hints and kernel.configs()
    return order_is_fixed or not (tunes and is_ordinary)


def _leave(kernel: Offered, reason: object) -> None:
    log.say(logging.DEBUG, f"{kernel.name} stays with Inductor: {reason}")


class Taken:
    """What the graph's code calls. The first call puts the launcher in the place of `run`."""

    def __init__(self, kernel: Offered, tuner: CachingAutotuner) -> None:
        self._kernel, self._tuner = kernel, tuner

    def run(self, *args: Any, stream: int) -> Any:
        """Inductor passes a tensor's address as whatever type the signature has, and Triton does not."""
        binder = self._tuner._binder
        assert binder.meta is not None
        if binder.meta.has_the_types_of(dict(zip(binder.positional(), args, strict=False))):
            run = self._tuner[binder.conventions.grid]
        else:
            _leave(self._kernel, "its arguments are not of the types in its signature")
            run = self._kernel.tuner.run
        vars(self)["run"] = run
        return run(*args, stream=stream)


def take(kernel: Offered) -> Taken | None:
    """Start the compiles that its first call will need. Gives `None` if it stays with Inductor."""
    if _is_left_to_inductor(kernel):
        return None
    index = kernel.device.index
    try:
        tuner = getattr(load_source(kernel.with_decorator(_decorator(kernel))), kernel.name)
    except ValueError as refusal:
        _leave(kernel, refusal)
        return None
    with contextlib.nullcontext() if index is None else torch.cuda.device(index):
        tuner._compile_ahead()
    return Taken(kernel, tuner)
