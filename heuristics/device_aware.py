"""The candidates that `max_autotune` adds, sized for one device.

Three things bound a good tile. There must be enough tiles to give every SM work. A thread should move
16 bytes at a time, which takes more elements the narrower their type is. And a tile's values must fit
in registers with several warps to a scheduler. Each list brackets the tile that these point to, since
only a measurement tells how much a kernel computes per byte.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

from cachetune.devices import DeviceFacts
from cachetune.heuristics.hints import Axes, ReductionHint
from cachetune.heuristics.shaping import Tile, fit_grid

_VECTOR_BYTES = 16


def _floor_power(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


def _halvings(top: int, count: int) -> list[int]:
    return [top >> step for step in range(count) if top >> step]


@dataclasses.dataclass(frozen=True)
class Sizer:
    """Makes the lists for one kernel, whose narrowest tensor has elements of `element_bytes`."""

    axes: Axes
    device: DeviceFacts
    element_bytes: int = 4

    @property
    def _vector(self) -> int:
        """Elements in one thread's widest load. Masks and fp8 values are rarely most of the traffic."""
        return _VECTOR_BYTES // max(self.element_bytes, 2)

    @property
    def _largest_tile(self) -> int:
        """Leaves eight registers for each element when one program has an SM to itself."""
        return _floor_power(self.device.registers_per_sm // 8)

    def _share(self, numel: int) -> int:
        """The largest block of `numel` elements that keeps nearly every SM busy."""
        return _floor_power(numel / (0.9 * self.device.sm_count))

    def _spread(self, blocks: Mapping[str, int], per_thread: list[int]) -> Iterator[Tile]:
        """`blocks` once for each number of elements per thread, as near as whole warps allow."""
        cut = {axis: max(min(block, self.axes.largest_blocks[axis]), 1) for axis, block in blocks.items()}
        cut = fit_grid(self.axes, {**dict.fromkeys(self.axes.sizes, 1), **cut})
        area, warp = math.prod(cut.values()), self.device.target.warp_size
        # Leave room for a second program on the SM, unless a long row takes its registers anyway.
        threads = 1024 if area > self._largest_tile else min(self.device.threads_per_sm // 2, 512)
        for elements in per_thread:
            yield Tile(cut, min(max(area // (elements * warp), 1), threads // warp))

    def pointwise(self) -> Iterator[Tile]:
        return self._flat() if len(self.axes.sizes) == 1 else self._tiled()

    def _flat(self) -> Iterator[Tile]:
        most = min(max(self._share(self.axes.numel) // 128, 4), 2 * self._vector)
        for elements in _halvings(most, 4):
            if most < self._vector:  # too small to fill the device: smaller programs reach more SMs
                thread_counts = [32, 64, 128, 256]
            else:
                thread_counts = [64, 128, 256, 512] if 2 * elements >= self._vector else [128, 256]
            for threads in thread_counts:
                yield from self._spread({"x": threads * elements}, [elements])

    def _tiled(self) -> Iterator[Tile]:
        """Wide, square and tall tiles, since any of the axes may be the contiguous one."""
        sizes = self.axes.sizes
        for area in _halvings(min(max(self._share(self.axes.numel), 256), self._largest_tile // 2), 3):
            side = _floor_power(math.isqrt(area))
            for width in (side // 2, side, 2 * side, 8 * side):
                x = min(max(width, area // (self.axes.numel // sizes["x"])), sizes["x"], area)
                y = min(area // x, sizes["y"])
                per_thread = _halvings(min(2 * self._vector, area // 64), 2)
                if "z" in sizes:
                    yield from self._spread({"x": x, "y": y, "z": area // (x * y)}, per_thread[-1:])
                    yield from self._spread({"x": x, "z": area // x}, per_thread[-1:])
                else:
                    yield from self._spread({"x": x, "y": y}, per_thread)

    def reduction(self, hint: ReductionHint) -> Iterator[Tile]:
        r = self.axes.sizes["r"]
        rows = self._share(self.axes.numel // r)
        few = _halvings(min(rows, max(2048 // r, 4)), 3)
        # Where the kept axis is contiguous, idle SMs can cost less than rows shorter than a sector.
        many = _halvings(min(max(2 * rows, 8), 32 * self._vector), 5)
        if hint is ReductionHint.INNER:
            choices = few
        else:
            choices = many if hint is not ReductionHint.DEFAULT else [*few[:2], *many[1:4]]
        for count in dict.fromkeys(choices):
            # One program to an SM needs a large tile to cover the memory's latency, and several do not.
            largest = min(count * r, self._largest_tile // (1 if 2 * count >= rows else 2))
            layouts = self._kept(count)
            skip = 1 if len(layouts) > 1 else 0  # keeps the list for two kept axes as short as that for one
            for area in _halvings(largest, 3)[skip:]:
                per_thread = _halvings(min(2 * self._vector, max(area // 128, 2)), 2)
                for kept in layouts:
                    yield from self._spread({**kept, "r": area // count}, per_thread[skip:])

    def persistent(self) -> Iterator[Tile]:
        r = self.axes.sizes["r"]
        rows = self.axes.numel // r
        most = min(max(4 * self._share(rows), 256 // r, 8), rows, max(self._largest_tile // r, 1))
        per_thread = _halvings(min(max(self._share(self.axes.numel) // 128, 4), 4 * self._vector), 3)
        for count in _halvings(most, 5):
            if count * r < 32 and count < most:
                continue
            for kept in self._kept(count):
                yield from self._spread({**kept, "r": r}, per_thread)

    def _kept(self, rows: int) -> list[dict[str, int]]:
        """Ways to take `rows` rows from the kept axes."""
        x = min(rows, self.axes.sizes["x"])
        if "y" not in self.axes.sizes:
            return [{"x": x}]
        y = min(rows, self.axes.sizes["y"])
        few = min(rows, 4)
        return [{"x": x, "y": rows // x}, {"x": rows // y, "y": y}, {"x": few, "y": rows // few}]


def extended(classic: list[Tile], added: Iterable[Tile]) -> list[Tile]:
    """The classic list, then the new tiles. Stages do not make one new: only loops over `dot` have them."""
    known = [(tile.blocks, tile.warps) for tile in classic]
    return [*classic, *(tile for tile in added if (tile.blocks, tile.warps) not in known)]
