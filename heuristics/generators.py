"""The decorators that a code generator puts on its kernels.

They take `meta`, as PyTorch 2.0's code generators do, or `triton_meta` and `inductor_meta`, as today's do.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cachetune.core import devices, settings
from cachetune.decorators.conventions import OWN_CONFIGS
from cachetune.heuristics import classic
from cachetune.heuristics.device_aware import Sizer, extended
from cachetune.heuristics.dialect import Dialect, Meta, within_masks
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
    dialect = Dialect.read(meta, triton_meta, inductor_meta)
    dialect.check_grid_type()
    per_thread = whole_number(min_elem_per_thread, "min_elem_per_thread", 0)
    tune, widely = _effort(dialect)

    def decorate(fn: Any) -> CachingAutotuner:
        safe = within_masks(dialect.in_order(axes, fn), fn)

        def configs(tiles: Iterable[Tile]) -> list[Config]:
            return _configs(safe, (tile.with_at_least(per_thread) if per_thread else tile for tile in tiles))

        tiles = classic.pointwise_tiles(safe, hint, tune=tune, max_autotune=widely)
        if widely:
            tiles = extended(tiles, _sizer(safe, dialect).pointwise())
        further = configs(_for_descent(safe, dialect, whole_rows=False))
        return _tuned(fn, configs(tiles), further, dialect, filename, _scope("pointwise", axes))

    return decorate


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
    dialect = Dialect.read(meta, triton_meta, inductor_meta)
    dialect.check_grid_type()
    most = 1 if dialect.fixes_the_order_of_sums() else None
    tune, widely = _effort(dialect)

    def decorate(fn: Any) -> CachingAutotuner:
        safe = within_masks(_spelled_for(fn, axes), fn)
        tiles = classic.reduction_tiles(safe, hint, tune=tune, max_autotune=widely)
        if widely:
            tiles = extended(tiles, _sizer(safe, dialect).reduction(hint))
        further = _configs(safe, _for_descent(safe, dialect, whole_rows=False))
        return _tuned(fn, _configs(safe, tiles[:most]), further, dialect, filename, _scope("reduction", axes))

    return decorate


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
    dialect = Dialect.read(meta, triton_meta, inductor_meta)
    dialect.check_grid_type()
    most = 1 if dialect.fixes_the_order_of_sums() else None
    if axes.sizes["r"] > classic.MAX_BLOCK_ELEMENTS:
        raise ValueError(
            f"size_hints gives rows of up to {axes.sizes['r']:,} elements, too long for one block of a "
            f"persistent reduction (at most {classic.MAX_BLOCK_ELEMENTS:,}): use reduction()"
        )
    # Inductor's mixed-order reductions give each program a fixed run of rows, which XBLOCK must divide.
    rows = dialect.get("RSPLIT_SIZE")
    fixed = {"RSPLIT_SIZE": rows, "NUM_STAGES": 1} if rows else {}
    _, widely = _effort(dialect)

    def decorate(fn: Any) -> CachingAutotuner:
        spelled = within_masks(_spelled_for(fn, axes), fn)
        in_body = [name for name in ("XBLOCK", *spelled.reduced) if name not in getattr(fn, "arg_names", ())]
        x = 1 if "XBLOCK" in in_body else min(spelled.largest_blocks["x"], rows or axes.sizes["x"])
        whole = dataclasses.replace(
            spelled, largest_blocks={**spelled.largest_blocks, "x": x, "r": axes.sizes["r"]}
        )
        tiles = classic.persistent_tiles(whole, hint)
        if widely:
            tiles = extended(tiles, _sizer(whole, dialect).persistent(hint))
        configs = _configs(whole, tiles[:most], without=in_body, fixed=fixed)
        further = _configs(whole, _for_descent(whole, dialect, whole_rows=True), without=in_body, fixed=fixed)
        lengths = {f"{name.removesuffix('BLOCK').lower()}numel": name for name in spelled.reduced}
        limits = {
            length: min(config.kwargs[block] for config in configs)
            for length, block in lengths.items()
            if block not in in_body and length in fn.arg_names
        }
        return _tuned(fn, configs, further, dialect, filename, _scope("persistent_reduction", axes), limits)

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
    dialect = Dialect.read(meta, triton_meta, inductor_meta)
    return lambda fn: _tuned(fn, [make_config({}, warps, stages)], [], dialect, filename, "template")


def _effort(dialect: Dialect) -> tuple[bool, bool]:
    """`autotune_pointwise` and `max_autotune`. Under `torch.compile` both are on."""
    now = settings.current()
    return (True, True) if dialect.get(OWN_CONFIGS) else (now.autotune_pointwise, now.max_autotune)


def _spelled_for(fn: Any, axes: Axes) -> Axes:
    """A single reduced axis goes by whichever of its two names the kernel uses."""
    for name in ("RBLOCK", "R0_BLOCK"):
        if len(axes.reduced) == 1 and name in getattr(fn, "arg_names", ()):
            return dataclasses.replace(axes, reduced={name: axes.sizes["r"]})
    return axes


def _for_descent(axes: Axes, dialect: Dialect, *, whole_rows: bool) -> Iterable[Tile]:
    """Under `torch.compile`, a descent of ours takes the place of Inductor's."""
    descends = dialect.get(OWN_CONFIGS) and dialect.get("coordinate_descent_tuning")
    return _sizer(axes, dialect).everything(whole_rows=whole_rows) if descends else ()


def _sizer(axes: Axes, dialect: Dialect) -> Sizer:
    meta = dialect.meta or {}
    types = map(str, meta.get("signature", {}).values())
    bits = [int(found[1]) for name in types if (found := re.match(r"\*k?[a-z]+?([0-9]+)", name))]
    return Sizer(axes, _device(meta.get("device")), max(min(bits, default=32) // 8, 1))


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


def _tuned(
    fn: Any,
    configs: list[Config],
    further: list[Config],
    dialect: Dialect,
    filename: Filename,
    scope: str,
    row_limits: Mapping[str, int] | None = None,
) -> CachingAutotuner:
    """All of `configs` are timed, and those of `further` that a descent comes to."""
    from cachetune.decorators.cached_autotune import GeneratedAutotuner
    from cachetune.runtime.configs import from_flat, unique_configs
    from cachetune.tuning.strategies.listed_first import ListedFirst

    inductors = list(map(from_flat, dialect.get(OWN_CONFIGS, ())))
    for config in configs if inductors else ():
        config.num_stages = 1  # as Inductor's, so that none is timed twice: only loops over `dot` have stages
    listed = unique_configs([*inductors, *configs])
    return GeneratedAutotuner(
        dialect.conventions(fn, row_limits),
        fn,
        dialect.meta,
        unique_configs([*listed, *further]),
        filename=filename,
        scope=scope,
        search=ListedFirst(len(listed)) if further else None,
    )
