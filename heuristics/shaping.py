"""Shaping one config: requested blocks are fitted to the sizes of the axes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from cachetune.core.devices import GRID_LIMITS
from cachetune.heuristics.hints import Axes, SizeHints, power_of_two, read_axes, whole_number

if TYPE_CHECKING:
    from cachetune._triton.autotuner import Config


class Tile(NamedTuple):
    """A config in plain numbers, with its blocks by axis."""

    blocks: Mapping[str, int]
    warps: int
    stages: int = 1

    def with_at_least(self, per_thread: int) -> Tile:
        """The same blocks on few enough warps that each thread has `per_thread` elements, if one has."""
        most = max(math.prod(self.blocks.values()) // (32 * power_of_two(per_thread)), 1)
        return self._replace(warps=min(self.warps, most))


def make_config(kwargs: Mapping[str, int], warps: int, stages: int) -> Config:
    from cachetune._triton.autotuner import Config

    return Config(dict(kwargs), num_warps=warps, num_stages=stages)


def _fit(axes: Axes, request: Mapping[str, int]) -> dict[str, int]:
    """Cut each block to its axis, and spend what that saves on the others, in the request's order."""
    budget = math.prod(request.values())
    if axes.numel < budget:
        budget //= 8
    blocks = {axis: min(block, axes.largest_blocks[axis]) for axis, block in request.items()}
    for axis in blocks:
        while blocks[axis] < axes.largest_blocks[axis] and math.prod(blocks.values()) < budget:
            blocks[axis] *= 2
    return blocks


def fit_grid(axes: Axes, blocks: Mapping[str, int]) -> dict[str, int]:
    """Raise each block whose axis would need more programs than a grid allows."""
    limits = zip("xyz", GRID_LIMITS, strict=True)
    least = {axis: power_of_two(-(-axes.sizes.get(axis, 1) // most)) for axis, most in limits}
    for axis in axes.unmasked & least.keys():
        least[axis] = min(least[axis], axes.largest_blocks[axis])
    return {axis: max(block, least.get(axis, 1)) for axis, block in blocks.items()}


def _warps(blocks: Mapping[str, int], divisor: int, least: int) -> int:
    return power_of_two(min(max(math.prod(blocks.values()) // divisor, least), 8))


def pointwise_tile(axes: Axes, *request: int, stages: int = 1) -> Tile:
    blocks = fit_grid(axes, _fit(axes, dict(zip("xyz", request, strict=False))))
    return Tile(blocks, _warps(blocks, 256, 1), stages)


def reduction_tile(axes: Axes, x: int, r: int, stages: int = 2) -> Tile:
    blocks = _fit(axes, {"x": x, "r": r})
    return Tile(blocks, _warps(blocks, 128, 2), stages)


def tiled_reduction_tile(axes: Axes, x: int, y: int, r: int, stages: int = 2) -> Tile:
    blocks = _fit(axes, {"x": x, "r": r, "y": y})
    return Tile(blocks, _warps(blocks, 256, 1), stages)


def _request(axes: Axes, **blocks: int | None) -> list[int]:
    given = {axis: block for axis, block in blocks.items() if block is not None}
    if missing := [axis for axis in given if axis not in axes.sizes]:
        raise ValueError(f"a block is requested for axis {missing[0]}, but size_hints has no such axis")
    return [power_of_two(whole_number(block, f"the block {axis}")) for axis, block in given.items()]


def _config(axes: Axes, tile: Tile) -> Config:
    return make_config(axes.kwargs(tile.blocks), tile.warps, whole_number(tile.stages, "num_stages", 0))


def triton_config(
    size_hints: SizeHints, x: int, y: int | None = None, z: int | None = None, num_stages: int = 1
) -> Config:
    """A pointwise config with blocks near `x`, `y` and `z` that fits the hints and the grid's limits."""
    if y is None and z is not None:
        raise ValueError("a block z needs a block y")
    axes = read_axes(size_hints, reduction=False)
    request = _request(axes, x=whole_number(x, "the block x"), y=y, z=z)
    return _config(axes, pointwise_tile(axes, *request, stages=num_stages))


def triton_config_reduction(size_hints: SizeHints, x: int, r: int, num_stages: int = 2) -> Config:
    """A reduction config with blocks near `x` and `r` that fits the hints."""
    axes = read_axes(size_hints, reduction=True)
    x, r = _request(axes, x=x, r=r)
    return _config(axes, reduction_tile(axes, x, r, num_stages))


def triton_config_tiled_reduction(
    size_hints: SizeHints, x: int, y: int, r: int, num_stages: int = 2
) -> Config:
    """A config for a reduction with two kept axes, with blocks near `x`, `y` and `r`."""
    axes = read_axes(size_hints, reduction=True)
    x, y, r = _request(axes, x=x, y=y, r=r)
    return _config(axes, tiled_reduction_tile(axes, x, y, r, num_stages))
