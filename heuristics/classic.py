"""The default candidate lists. With one kept axis they are those of PyTorch 2.0's Inductor."""

from cachetune.heuristics.hints import Axes, ReductionHint, TileHint
from cachetune.heuristics.shaping import Tile, fit_grid, pointwise_tile, reduction_tile, tiled_reduction_tile

MAX_BLOCK_ELEMENTS = 2**20  # Triton's limit on one tensor
_PERSISTENT_ELEMENTS = 4096
_TILED_REQUESTS = ((1, 1, 2048), (4, 4, 128), (16, 16, 8), (64, 1, 32), (1, 64, 32), (32, 32, 4))


def pointwise_tiles(axes: Axes, hint: TileHint, *, tune: bool, max_autotune: bool) -> list[Tile]:
    b = min(max(axes.numel // 128, 256), 1024)
    by_rank: dict[int, list[tuple[int, ...]]] = {
        1: [(b,)],
        2: [(32, 32), (64, 64), (256, 16), (16, 256), (b, 1), (1, b)],
        3: [(16, 16, 16), (64, 8, 8), (8, 64, 8), (8, 8, 64), (b, 1, 1), (1, b, 1), (1, 1, b)],
    }
    requests = by_rank[len(axes.sizes)]
    square = hint is TileHint.SQUARE and len(axes.sizes) == 2
    if (square or not tune) and not max_autotune:
        requests = requests[:1]
    return [pointwise_tile(axes, *request) for request in requests]


def reduction_tiles(axes: Axes, hint: ReductionHint, *, tune: bool, max_autotune: bool) -> list[Tile]:
    if "y" in axes.sizes:
        requests = _TILED_REQUESTS if tune or max_autotune else _TILED_REQUESTS[1:2]
        return [_tiled(axes, *request) for request in requests]
    r = axes.sizes["r"]
    hinted = {
        ReductionHint.INNER: reduction_tile(axes, 1, r if 256 <= r < 2048 else 2048, stages=1),
        ReductionHint.OUTER: reduction_tile(axes, 128, 8),
        ReductionHint.OUTER_TINY: reduction_tile(axes, _tiny_rows(r), min(r, 2048)),
    }
    if hint in hinted and not max_autotune:
        return [hinted[hint]]
    if not tune:
        return [reduction_tile(axes, 32, 128)]
    return [*hinted.values(), reduction_tile(axes, 64, 64), reduction_tile(axes, 8, 512)]


def persistent_tiles(axes: Axes, hint: ReductionHint) -> list[Tile]:
    """`axes` must let one block cover all of `r`."""
    r = axes.sizes["r"]
    rows = [k for k in (1, 8, 32, 128) if k * r <= _PERSISTENT_ELEMENTS and k <= axes.numel // r] or [1]
    if "y" in axes.sizes:
        return [_tiled(axes, x, y, r) for k in rows for x, y in ((k, 1), (1, k))]
    if hint is ReductionHint.INNER and r >= 256:
        rows = rows[:1]
    elif hint is ReductionHint.OUTER:
        rows = rows[-1:]
    elif hint is ReductionHint.OUTER_TINY:
        rows = [_tiny_rows(r)]
    return [reduction_tile(axes, k, r) for k in rows]


def _tiny_rows(r: int) -> int:
    return 2 * (256 // r) if r <= 256 else 1


def _tiled(axes: Axes, x: int, y: int, r: int) -> Tile:
    tile = tiled_reduction_tile(axes, x, y, r)
    outermost = {"z": 1} if "z" in axes.sizes else {}
    return tile._replace(blocks=fit_grid(axes, {**tile.blocks, **outermost}))
