"""The candidates that `max_autotune` adds, sized for one device.

Three things bound a good tile. There must be enough tiles to give every SM work. A thread should move
16 bytes at a time, which takes more elements the narrower their type is. And a tile's values must fit
in registers with several warps to a scheduler. Each list brackets the tile that these point to, since
only a measurement tells how much a kernel computes per byte.

Lists have few block shapes and several warp counts for each: Triton's front end runs once for a shape,
in the caller, while the rest of a compile runs in parallel.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from cachetune.core.devices import DeviceFacts
from cachetune.heuristics.hints import Axes, ReductionHint
from cachetune.heuristics.shaping import Tile, fit_grid

_VECTOR_BYTES = 16
_SECTOR_BYTES = 32
_THREADS = 256  # of a typical program, several of which fit an SM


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

    @property
    def _most_threads(self) -> int:
        """Leaves room for a second program on the SM."""
        return min(_floor_power(self.device.threads_per_sm // 2), 512)

    @property
    def _rows(self) -> int:
        return self.axes.numel // self.axes.sizes["r"]

    def _share(self, numel: int) -> int:
        """The largest block of `numel` elements that keeps nearly every SM busy."""
        return _floor_power(numel / (0.9 * self.device.sm_count))

    def _spread(self, blocks: Mapping[str, int], per_thread: Iterable[int]) -> Iterator[Tile]:
        """`blocks` once for each number of elements per thread, as near as whole warps allow."""
        cut = {axis: max(min(block, self.axes.largest_blocks[axis]), 1) for axis, block in blocks.items()}
        cut = fit_grid(self.axes, {**dict.fromkeys(self.axes.sizes, 1), **cut})
        area, warp = math.prod(cut.values()), self.device.target.warp_size
        threads = 1024 if area > self._largest_tile else self._most_threads  # a long row takes the SM anyway
        for elements in per_thread:
            yield Tile(cut, min(max(area // (max(elements, 1) * warp), 1), threads // warp))

    def pointwise(self) -> Iterator[Tile]:
        return self._flat() if len(self.axes.sizes) == 1 else self._tiled()

    def _flat(self) -> Iterator[Tile]:
        vector = self._vector
        block = _THREADS * vector
        if self._share(self.axes.numel) <= block:
            # One wave of programs, whose time is latency: small ones reach more SMs.
            yield from self._spread({"x": 128}, [4, 1])
            yield from self._spread({"x": 512}, [4])
        else:
            # A light body gains from several loads in flight, and a heavy one from fewer registers.
            yield from self._spread({"x": block}, [4 * vector, 2 * vector])
            yield from self._spread({"x": block // 2}, _halvings(2 * vector, 3))

    def _tiled(self) -> Iterator[Tile]:
        """Tiles as square as the axes allow. The classic list has the wide and the tall ones."""
        sizes = self.axes.sizes
        for area in _halvings(min(max(self._share(self.axes.numel), 512), self._largest_tile // 2), 3):
            side = area // _floor_power(math.isqrt(area))
            x = min(max(side, area // (self.axes.numel // sizes["x"])), sizes["x"])
            y = min(area // x, sizes["y"])
            per_thread = _halvings(min(4 * self._vector, area // 128), 2)
            if "z" in sizes:
                yield from self._spread({"x": x, "y": y, "z": area // (x * y)}, per_thread[-1:])
                yield from self._spread({"x": x, "z": area // x}, per_thread[-1:])
            else:
                yield from self._spread({"x": x, "y": y}, per_thread)

    def reduction(self, hint: ReductionHint) -> Iterator[Tile]:
        if hint is not ReductionHint.INNER:
            yield from self._across_rows(tiny=hint is ReductionHint.OUTER_TINY)
        if hint in (ReductionHint.INNER, ReductionHint.DEFAULT):
            most = min(self._share(self._rows), max(2048 // self.axes.sizes["r"], 2))
            for rows in _halvings(most, 2 if hint is ReductionHint.INNER else 1):
                yield from self._along_rows(rows)

    def _along_rows(self, rows: int) -> Iterator[Tile]:
        """For a contiguous reduced axis: a long step and a short one."""
        # One program to an SM needs a large tile to cover the memory's latency, and several do not.
        alone = 2 * rows >= self._share(self._rows)
        largest = min(rows * self.axes.sizes["r"], self._largest_tile // (1 if alone else 2))
        for area in _halvings(largest, 3)[::2]:
            per_thread = _halvings(min(2 * self._vector, max(area // 128, 2)), 2)
            yield from self._rows_by(rows, area // rows, per_thread)

    def _across_rows(self, *, tiny: bool) -> Iterator[Tile]:
        """For a contiguous kept axis: split each row among just enough threads to fill the device.

        Every further split is one more partial result to merge across warps after the loop.
        """
        # Idle SMs cost less than loads much narrower than a sector.
        narrowest = min(_SECTOR_BYTES * self._vector // _VECTOR_BYTES, max(self._share(self._rows), 4))
        filling = _floor_power(self.device.sm_count * self.device.threads_per_sm / self._rows)
        split = min(filling, self.axes.sizes["r"], self._most_threads // narrowest)
        for step in _halvings(split, 2) if tiny else _halvings(2 * split, 3):
            yield from self._rows_by(max(_THREADS // step, narrowest), step, [1, 2, 4])
        if not tiny:  # a plain sum merges cheaply, and gains more from whole vectors in flight
            step = min(4 * split, self.axes.sizes["r"])
            yield from self._rows_by(max(2 * _THREADS // step, narrowest), step, [4, 8])

    def persistent(self, hint: ReductionHint) -> Iterator[Tile]:
        """Tiles on several warps, and on as few as can hold them: one warp merges without shared memory."""
        r, share, warp = self.axes.sizes["r"], self._share(self._rows), self.device.target.warp_size
        most = 4 * self._vector  # elements for each thread
        if hint in (ReductionHint.INNER, ReductionHint.DEFAULT):
            per_thread = _halvings(min(max(self._share(self.axes.numel) // 128, 4), most), 3)
            for rows in _halvings(min(max(warp * most // r, 1), share), 2):
                yield from self._rows_by(rows, r, per_thread)
        if hint is not ReductionHint.INNER:
            top = min(max(share, 4), self._rows, max(_THREADS * self._vector // r, 1))
            for rows, thread_counts in zip(_halvings(top, 2), ([_THREADS], [_THREADS, 128]), strict=False):
                per_thread = [min(rows * r // threads, most) for threads in (*thread_counts, warp)]
                yield from self._rows_by(rows, r, per_thread)

    def everything(self, *, whole_rows: bool) -> Iterator[Tile]:
        """Every tile that a descent may come to."""
        largest, warp = self.axes.largest_blocks, self.device.target.warp_size
        choices = {axis: _halvings(block, block.bit_length()) for axis, block in largest.items()}
        if whole_rows:
            choices["r"] = [self.axes.sizes["r"]]
        least = min(self.axes.numel, 2 * warp)
        for blocks in itertools.product(*choices.values()):
            tile = dict(zip(choices, blocks, strict=True))
            area = math.prod(blocks)
            if least <= area <= 2 * self._largest_tile and tile == fit_grid(self.axes, tile):
                most_warps = min(max(area // warp, 1), 1024 // warp)
                yield from (Tile(tile, n) for n in _halvings(most_warps, 6) if area <= 128 * warp * n)

    def _rows_by(self, rows: int, step: int, per_thread: list[int]) -> Iterator[Tile]:
        """Tiles of `rows` by `step`. With two kept axes, their layouts take the place of warp counts."""
        layouts = self._kept(rows)
        for kept in layouts:
            yield from self._spread({**kept, "r": step}, per_thread if len(layouts) == 1 else per_thread[:1])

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
