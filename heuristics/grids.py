"""The launch grid of a generated kernel."""

from collections.abc import Callable, Mapping
from typing import Any

from cachetune.core.devices import GRID_LIMITS
from cachetune.heuristics.hints import whole_number

Values = Mapping[str, Any]

Y_OVERFLOWS = "y programs overflow onto z"
"""Among a grid's values if the kernel counts its y programs on both axes."""


def grid(
    xnumel: int, ynumel: int | None = None, znumel: int | None = None
) -> Callable[[Values], tuple[int, int, int]]:
    """A callable grid with enough programs to cover each size with `XBLOCK`, `YBLOCK` and `ZBLOCK`.

    If the sizes are the call's own `xnumel`, `ynumel` and `znumel` in reverse, they are read in reverse.
    """
    x = whole_number(xnumel, "xnumel", 0)
    y = None if ynumel is None else whole_number(ynumel, "ynumel", 0)
    z = None if znumel is None else whole_number(znumel, "znumel", 0)
    backwards = (y, x, None) if z is None else (z, y, x)

    def programs(values: Values) -> tuple[int, int, int]:
        sizes: tuple[int | None, ...] = (x, y, z)
        if y is not None and backwards == (values.get("xnumel"), values.get("ynumel"), values.get("znumel")):
            sizes = backwards
        across = _count(sizes[0], "RSPLIT_SIZE" if "RSPLIT_SIZE" in values else "XBLOCK", "x", values)
        down = _count(sizes[1], "YBLOCK", "y", values)
        if z is None and Y_OVERFLOWS in values:
            return _folded(across, down)
        return across, down, _count(sizes[2], "ZBLOCK", "z", values)

    return programs


def _count(numel: int | None, name: str, axis: str, values: Values) -> int:
    if numel is None:
        return 1
    block: int | None = values.get(name)
    if block is None:
        raise ValueError(f"the grid has {axis}numel={numel}, but the config has no {name}")
    if numel == 1 and block != 1:
        raise ValueError(
            f"axis {axis} has {axis}numel=1, which needs {name}=1, not {block}: generated indexing assumes it"
        )
    return -(-numel // block)


def _folded(across: int, down: int) -> tuple[int, int, int]:
    layers = max(-(-down // GRID_LIMITS[1]), 1)
    return across, -(-down // layers), layers


def _one_axis(values: Values) -> tuple[int]:
    return (-(-values["xnumel"] // values["XBLOCK"]),)


def _two_axes(values: Values) -> tuple[int, int]:
    return -(-values["xnumel"] // values["XBLOCK"]), -(-values["ynumel"] // values["YBLOCK"])


def _three_axes(values: Values) -> tuple[int, int, int]:
    return *_two_axes(values), -(-values["znumel"] // values["ZBLOCK"])


def _two_axes_folded(values: Values) -> tuple[int, int, int]:
    return _folded(*_two_axes(values))


def _runs_of_rows(values: Values) -> tuple[int]:
    return (-(-values["xnumel"] // values["RSPLIT_SIZE"]),)


BY_TYPE: dict[str, Callable[[Values], tuple[int, ...]]] = {
    "Grid1D": _one_axis,
    "Grid2D": _two_axes,
    "Grid3D": _three_axes,
    "Grid2DWithYZOverflow": _two_axes_folded,
    "MixOrderReductionGrid": _runs_of_rows,
}
"""By the `grid_type` in `inductor_meta`. From PyTorch 2.7 on, a call brings no grid."""
