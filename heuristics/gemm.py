"""Keyed tuners for convolutions and matrix products, which time only what the model ranks highest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cachetune.core import devices
from cachetune.heuristics.gemm_model import Gemm, GemmTile, estimate_ms, viable
from cachetune.heuristics.hints import whole_number
from cachetune.heuristics.shaping import make_config

if TYPE_CHECKING:
    from cachetune._triton.autotuner import Config

CONV_KEY = (
    *("BATCH", "IN_C", "IN_H", "IN_W", "KERNEL_N", "KERNEL_H", "KERNEL_W", "OUT_H", "OUT_W"),
    *("stride_h", "stride_w", "padding_h", "padding_w", "dilation_h", "dilation_w"),
    *("output_padding_h", "output_padding_w", "groups"),
)
MATMUL_KEY = ("M", "N", "K")
_BLOCKS = ("BLOCK_M", "BLOCK_N", "BLOCK_K")


def _tiles(stages: int, warps: int, *blocks: tuple[int, int, int]) -> list[GemmTile]:
    return [GemmTile(*block, stages, warps) for block in blocks]


CONV_TILES = (
    *_tiles(2, 8, (128, 128, 32), (256, 64, 32)),
    *_tiles(3, 8, (128, 128, 128), (256, 64, 128)),
    *_tiles(4, 8, (64, 128, 32)),
    *_tiles(4, 4, (256, 32, 32), (256, 32, 64), (128, 64, 32), (64, 64, 32)),
    *_tiles(4, 4, (128, 16, 32), (256, 32, 128), (64, 128, 128), (128, 64, 128)),
    *_tiles(4, 2, (256, 16, 32), (128, 32, 64), (64, 64, 64)),
)
MATMUL_TILES = tuple(
    GemmTile(m, n, k, stages, warps)
    for m, n, warps in (
        *((128, 256, 8), (256, 128, 8), (128, 128, 8), (128, 128, 4), (64, 256, 4), (256, 64, 8)),
        *((128, 64, 4), (64, 128, 4), (64, 64, 4), (64, 32, 4), (32, 64, 4), (32, 32, 2), (16, 64, 4)),
        (16, 32, 2),
    )
    for k, stages in ((32, 2), (32, 4), (64, 3), (64, 4), (128, 3))
)


def conv_gemm(arguments: Mapping[str, Any], element_bytes: int) -> Gemm:
    groups, taps = max(arguments["groups"], 1), max(arguments["KERNEL_H"] * arguments["KERNEL_W"], 1)
    m = arguments["BATCH"] * arguments["OUT_H"] * arguments["OUT_W"]
    return Gemm(
        m, arguments["KERNEL_N"] // groups, arguments["IN_C"] // groups * taps, element_bytes, groups, taps
    )


def matmul_gemm(arguments: Mapping[str, Any], element_bytes: int) -> Gemm:
    return Gemm(arguments["M"], arguments["N"], arguments["K"], element_bytes)


def _tile(values: Mapping[str, Any]) -> GemmTile:
    return GemmTile(*(values[name] for name in (*_BLOCKS, "num_stages", "num_warps")))


@dataclasses.dataclass(frozen=True)
class Pruner:
    """The model in the shape of Triton's `prune_configs_by`. The first tensor gives the element size."""

    read: Callable[[Mapping[str, Any], int], Gemm]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The kernel's, which Triton leaves out of a pruner's arguments."""

    def _problem(self, arguments: Mapping[str, Any]) -> tuple[Gemm, devices.DeviceFacts]:
        tensors = (getattr(value, "base", value) for value in arguments.values())  # a descriptor has a base
        first = next((tensor for tensor in tensors if hasattr(tensor, "data_ptr")), None)
        element_bytes = getattr(getattr(first, "dtype", None), "itemsize", 2)
        index = getattr(getattr(first, "device", None), "index", None)
        return self.read({**self.defaults, **arguments}, element_bytes), devices.current_facts(index)

    def early_config_prune(
        self, configs: Sequence[Config], named_args: Mapping[str, Any], /, **kwargs: Any
    ) -> list[Config]:
        gemm, device = self._problem({**named_args, **kwargs})
        tiles = [_tile(config.all_kwargs()) for config in configs]
        kept = set(viable(gemm, tiles, device))
        return [config for config, tile in zip(configs, tiles, strict=True) if tile in kept]

    def perf_model(self, /, **values: Any) -> float:
        gemm, device = self._problem(values)
        return estimate_ms(gemm, _tile(values), device)


def conv_heuristics(
    *, configs: Sequence[Config] | None = None, top_k: int = 10, **options: Any
) -> Callable[[Any], Any]:
    """Tune an implicit-GEMM convolution over `BLOCK_M`, `BLOCK_N` and `BLOCK_K`, for each shape.

    The kernel needs a parameter for each name in `CONV_KEY`. `options` go to `cachetune.autotune`.
    """
    return _autotune(CONV_TILES, CONV_KEY, conv_gemm, configs, top_k, options)


def matmul_heuristics(
    *, configs: Sequence[Config] | None = None, top_k: int = 10, **options: Any
) -> Callable[[Any], Any]:
    """Tune a matrix product over `BLOCK_M`, `BLOCK_N` and `BLOCK_K`, for each `M`, `N` and `K`.

    `options` go to `cachetune.autotune`.
    """
    return _autotune(MATMUL_TILES, MATMUL_KEY, matmul_gemm, configs, top_k, options)


def tile_config(tile: GemmTile) -> Config:
    return make_config(dict(zip(_BLOCKS, tile[:3], strict=True)), tile.warps, tile.stages)


def _autotune(
    tiles: Sequence[GemmTile],
    key: Sequence[str],
    read: Callable[[Mapping[str, Any], int], Gemm],
    configs: Sequence[Config] | None,
    top_k: int,
    options: Mapping[str, Any],
) -> Callable[[Any], Any]:
    configs = list(map(tile_config, tiles) if configs is None else configs)
    if not configs:
        raise ValueError("configs is empty")
    for config in configs:
        if missing := [name for name in _BLOCKS if name not in getattr(config, "kwargs", ())]:
            raise ValueError(f"configs must each set {', '.join(_BLOCKS)}, but {config} has no {missing[0]}")
    top_k = whole_number(top_k, "top_k")

    def decorate(fn: Any) -> Any:
        from cachetune._triton.kernel import Kernel
        from cachetune.decorators.autotune import autotune

        if missing := [name for name in key if name not in getattr(fn, "arg_names", key)]:
            raise ValueError(
                f"the kernel lacks parameters that the key and the model need: {', '.join(missing)}"
            )
        pruner = Pruner(read, Kernel(fn).defaults)
        prune = {
            "early_config_prune": pruner.early_config_prune,
            "perf_model": pruner.perf_model,
            "top_k": top_k,
        }
        return autotune(configs, list(key), prune_configs_by=prune, **options)(fn)

    return decorate
