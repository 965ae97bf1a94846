"""The decorators that a code generator puts on its kernels.

They take `meta`, as PyTorch 2.0's code generators do, or `triton_meta` and `inductor_meta`, as today's do.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cachetune.core import devices, settings
from cachetune.heuristics import classic
from cachetune.heuristics.device_aware import Sizer, extended
from cachetune.heuristics.hints import (
    Axes,
    ReductionHint,
    SizeHints,
    TileHint,
    read_axes,
    read_hint,
    whole_number,
)
from cachetune.heuristics.shaping import Tile, make_config

if TYPE_CHECKING:
    import os

    from cachetune._triton.autotuner import Config
    from cachetune.decorators.cached_autotune import CachingAutotuner

    Decorator = Callable[[Any], CachingAutotuner]
    Filename = str | os.PathLike[str] | None

Meta = Mapping[str, Any]

# Each marks a kernel that is only right with blocks that Inductor works out itself.
_UNSUPPORTED = ("combo_grid_meta", "native_matmul", "tma_min_block_sizes", "min_xblock", "min_rblock")


def pointwise(
    size_hints: SizeHints,
    meta: Meta | None = None,
    tile_hint: TileHint | None = None,
    filename: Filename = None,
    *,
    triton_meta: Meta | None = None,
    inductor_meta: Meta | None = None,
    min_elem_per_thread: int = 0,
) -> Decorator:
    """Tune an elementwise kernel with one to three axes, over `XBLOCK`, `YBLOCK` and `ZBLOCK`."""
    axes = read_axes(size_hints, reduction=False)
    hint = read_hint(TileHint, tile_hint, "tile_hint")
    meta = _one_meta(meta, triton_meta, inductor_meta)
    now = settings.current()
    tiles = classic.pointwise_tiles(axes, hint, tune=now.autotune_pointwise, max_autotune=now.max_autotune)
    if now.max_autotune:
        tiles = extended(tiles, _sizer(axes, meta).pointwise())
    if whole_number(min_elem_per_thread, "min_elem_per_thread", 0):
        tiles = [tile.with_at_least(min_elem_per_thread) for tile in tiles]
    return lambda fn: _tuned(fn, _configs(axes, tiles), meta, filename, _scope("pointwise", axes))


def reduction(
    size_hints: SizeHints,
    reduction_hint: ReductionHint | bool | None = False,
    meta: Meta | None = None,
    filename: Filename = None,
    *,
    triton_meta: Meta | None = None,
    inductor_meta: Meta | None = None,
) -> Decorator:
    """Tune a kernel that loops over its reduced axis in steps of `RBLOCK` (or `R0_BLOCK`)."""
    axes = read_axes(size_hints, reduction=True)
    hint = read_hint(ReductionHint, reduction_hint, "reduction_hint")
    meta = _one_meta(meta, triton_meta, inductor_meta)
    now = settings.current()
    tiles = classic.reduction_tiles(axes, hint, tune=now.autotune_pointwise, max_autotune=now.max_autotune)
    if now.max_autotune:
        tiles = extended(tiles, _sizer(axes, meta).reduction(hint))
    scope = _scope("reduction", axes)
    return lambda fn: _tuned(fn, _configs(_spelled_for(fn, axes), tiles), meta, filename, scope)


def persistent_reduction(
    size_hints: SizeHints,
    reduction_hint: ReductionHint | bool | None = False,
    meta: Meta | None = None,
    filename: Filename = None,
    *,
    triton_meta: Meta | None = None,
    inductor_meta: Meta | None = None,
) -> Decorator:
    """Tune a kernel that holds whole rows in one block. It may fix `RBLOCK` in its body."""
    axes = read_axes(size_hints, reduction=True)
    hint = read_hint(ReductionHint, reduction_hint, "reduction_hint")
    meta = _one_meta(meta, triton_meta, inductor_meta)
    if axes.sizes["r"] > classic.MAX_BLOCK_ELEMENTS:
        raise ValueError(
            f"size_hints gives rows of up to {axes.sizes['r']:,} elements, too long for one block of a "
            f"persistent reduction (at most {classic.MAX_BLOCK_ELEMENTS:,}): use reduction()"
        )
    # Inductor's mixed-order reductions give each program a fixed run of rows, which XBLOCK must divide.
    rows = (inductor_meta or {}).get("RSPLIT_SIZE")
    fixed = {"RSPLIT_SIZE": rows, "NUM_STAGES": 1} if rows else {}
    max_autotune = settings.current().max_autotune

    def decorate(fn: Any) -> CachingAutotuner:
        from cachetune.decorators.cached_autotune import RowsAutotuner
        from cachetune.runtime.configs import unique_configs

        spelled = _spelled_for(fn, axes)
        in_body = [name for name in ("XBLOCK", *spelled.reduced) if name not in getattr(fn, "arg_names", ())]
        x = 1 if "XBLOCK" in in_body else min(axes.largest_blocks["x"], rows or axes.sizes["x"])
        whole = dataclasses.replace(
            spelled, largest_blocks={**axes.largest_blocks, "x": x, "r": axes.sizes["r"]}
        )
        tiles = classic.persistent_tiles(whole, hint)
        if max_autotune:
            tiles = extended(tiles, _sizer(whole, meta).persistent(hint))
        configs = _configs(whole, tiles, without=in_body, fixed=fixed)
        lengths = {f"{name.removesuffix('BLOCK').lower()}numel": name for name in spelled.reduced}
        limits = {
            length: min(config.kwargs[block] for config in configs)
            for length, block in lengths.items()
            if block not in in_body and length in fn.arg_names
        }
        scope = _scope("persistent_reduction", axes)
        return RowsAutotuner(limits, fn, meta, unique_configs(configs), filename=filename, scope=scope)

    return decorate


def template(
    num_stages: int,
    num_warps: int,
    meta: Meta | None = None,
    filename: Filename = None,
    *,
    triton_meta: Meta | None = None,
    inductor_meta: Meta | None = None,
) -> Decorator:
    """Compile, store and launch a kernel whose blocks are fixed in its body."""
    stages, warps = whole_number(num_stages, "num_stages", 0), whole_number(num_warps, "num_warps")
    if warps & (warps - 1):
        raise ValueError(f"num_warps must be a power of two, not {warps}")
    meta = _one_meta(meta, triton_meta, inductor_meta)
    return lambda fn: _tuned(fn, [make_config({}, warps, stages)], meta, filename, "template")


def _one_meta(meta: Meta | None, triton_meta: Meta | None, inductor_meta: Meta | None) -> Meta | None:
    if meta is not None and triton_meta is not None:
        raise TypeError("meta and triton_meta are the same argument: give only one")
    meta = triton_meta if meta is None else meta
    for name, given in (("meta", meta), ("inductor_meta", inductor_meta)):
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict or None, not {given!r}")
        if found := [key for key in _UNSUPPORTED if (given or {}).get(key)]:
            raise ValueError(f"{name} has {found[0]}: the generators have no configs for this kind of kernel")
    return meta


def _spelled_for(fn: Any, axes: Axes) -> Axes:
    """A single reduced axis goes by whichever of its two names the kernel uses."""
    for name in ("RBLOCK", "R0_BLOCK"):
        if len(axes.reduced) == 1 and name in getattr(fn, "arg_names", ()):
            return dataclasses.replace(axes, reduced={name: axes.sizes["r"]})
    return axes


def _sizer(axes: Axes, meta: Meta | None) -> Sizer:
    types = map(str, (meta or {}).get("signature", {}).values())
    bits = [int(found[1]) for name in types if (found := re.match(r"\*k?[a-z]+?([0-9]+)", name))]
    return Sizer(axes, _device((meta or {}).get("device")), max(min(bits, default=32) // 8, 1))


def _device(device: Any) -> devices.DeviceFacts:
    """Inductor describes the device, so its kernels get the same candidates where they are only compiled."""
    if getattr(device, "type", None) in ("cuda", "hip") and hasattr(device, "multi_processor_count"):
        return devices.facts_from_summary(device.cc, device.multi_processor_count)
    index = device if isinstance(device, int) else getattr(device, "index", None)
    return devices.current_facts(index if isinstance(index, int) else None)


def _scope(generator: str, axes: Axes) -> str:
    return f"{generator} " + " ".join(f"{axis}={size}" for axis, size in axes.sizes.items())


def _configs(
    axes: Axes, tiles: Iterable[Tile], without: Iterable[str] = (), fixed: Mapping[str, int] | None = None
) -> list[Config]:
    configs = []
    for tile in tiles:
        kwargs = {name: block for name, block in axes.kwargs(tile.blocks).items() if name not in without}
        configs.append(make_config({**kwargs, **(fixed or {})}, tile.warps, tile.stages))
    return configs


def _tuned(fn: Any, configs: list[Config], meta: Any, filename: Filename, scope: str) -> CachingAutotuner:
    from cachetune.decorators.cached_autotune import cached_autotune

    return cached_autotune(configs, meta, filename, scope=scope)(fn)
