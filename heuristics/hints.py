"""What a code generator says about a kernel: the sizes of its axes and how it walks them."""

import dataclasses
import enum
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

SizeHints = Sequence[int] | Mapping[str, int]

# Inductor, whose spelling the dict is, drops an axis's mask when its size is a multiple of this block.
_UNMASKED_BLOCKS = {"x": 4096, "y": 1024, "z": 1024, "r": 32768}


class ReductionHint(enum.Enum):
    """Which axis of a reduction is contiguous in memory."""

    INNER = 0
    """The reduced one."""
    OUTER = 1
    """The kept one."""
    OUTER_TINY = 2
    """The kept one, and there is little to reduce."""
    DEFAULT = 3
    """Unknown, or both."""


class TileHint(enum.Enum):
    """`SQUARE` says that square tiles suit a pointwise kernel, as they do a transpose."""

    SQUARE = 0
    DEFAULT = 1


_Hint = TypeVar("_Hint", ReductionHint, TileHint)


def read_hint(kind: type[_Hint], value: Any, argument: str) -> _Hint:
    """`value` as a member of `kind`. Inductor's enums of the same name count too."""
    if value is None or value is False:
        return kind["DEFAULT"]
    if type(value).__name__ == kind.__name__ and getattr(value, "name", None) in kind.__members__:
        return kind[value.name]
    raise TypeError(f"{argument} must be a {kind.__name__} or None, not {value!r}")


def power_of_two(size: int) -> int:
    """The least power of two that is not below `size`."""
    return 1 << max(size - 1, 0).bit_length()


def whole_number(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{what} must be {'positive' if least == 1 else f'{least} or more'}, not {number}")
    return number


@dataclasses.dataclass(frozen=True)
class Axes:
    """Size hints in one form: powers of two for `x`, `y`, `z`, and for `r`, all that is reduced."""

    sizes: Mapping[str, int]
    largest_blocks: Mapping[str, int]
    reduced: Mapping[str, int]
    """The axes that make up `r`, outermost first, by the name of their block."""
    listed: bool = False
    """The hints came as a list."""
    unmasked: frozenset[str] = frozenset()
    """The kernel has no mask on these, so not even the grid's limits may raise their largest block."""

    @property
    def numel(self) -> int:
        return math.prod(self.sizes.values())

    def kwargs(self, blocks: Mapping[str, int]) -> dict[str, int]:
        """Blocks under the names that the kernel knows. `r` fills the innermost reduced axis first."""
        named = {f"{axis.upper()}BLOCK": blocks[axis] for axis in "xyz" if axis in blocks}
        left, parts = blocks.get("r", 1), {}
        for name, size in reversed(list(self.reduced.items())):
            parts[name] = min(left, size)
            left //= parts[name]
        return named | dict(sorted(parts.items()))

    def backwards(self) -> "Axes":
        """As if the hints had been listed from the last axis to the first."""
        sizes = dict(zip(self.sizes, reversed(list(self.sizes.values())), strict=True))
        return dataclasses.replace(self, sizes=sizes, largest_blocks=sizes)


def read_axes(size_hints: SizeHints, *, reduction: bool) -> Axes:
    """Check and round hints in either spelling: `[x, y, z]` and `[x, y, r]`, or a dict by axis name."""
    if isinstance(size_hints, (str, bytes)) or not isinstance(size_hints, Iterable):
        raise TypeError(f"size_hints must be a list or a dict of sizes, not {size_hints!r}")
    given = dict(size_hints) if isinstance(size_hints, Mapping) else _name_axes(list(size_hints), reduction)
    if not given:
        raise ValueError("size_hints is empty: give the size of each axis")
    rounded = {
        axis: power_of_two(whole_number(size, f"the size of axis {axis} in size_hints"))
        for axis, size in given.items()
    }
    reduced = [axis for axis in rounded if re.fullmatch(r"r([0-9]_)?", str(axis))]
    sizes = {axis: rounded[axis] for axis in "xyz"[: len(rounded) - len(reduced)] if axis in rounded}
    if not sizes or len(sizes) + len(reduced) != len(rounded) or bool(reduced) != reduction:
        wanted = "x and r0_ (or r), with y, z and r1_ as needed" if reduction else "x, with y and z as needed"
        raise ValueError(f"size_hints must name the axes {wanted}, not {list(given)}")
    if reduction:
        sizes["r"] = math.prod(rounded[axis] for axis in reduced)
    limits = _UNMASKED_BLOCKS if isinstance(size_hints, Mapping) else sizes
    return Axes(
        sizes=sizes,
        largest_blocks={axis: min(size, limits[axis]) for axis, size in sizes.items()},
        reduced={f"{axis.upper()}BLOCK": rounded[axis] for axis in sorted(reduced)},
        listed=not isinstance(size_hints, Mapping),
    )


def _name_axes(sizes: list[Any], reduction: bool) -> dict[str, Any]:
    if sizes and not 1 + reduction <= len(sizes) <= 3:
        wanted = "[x, r] or [x, y, r]" if reduction else "[x], [x, y] or [x, y, z]"
        raise ValueError(f"size_hints must be {wanted}, not {sizes}")
    names = "xy"[: len(sizes) - 1] + "r" if reduction else "xyz"
    return dict(zip(names, sizes, strict=False))
