"""What Inductor's metadata and kernel bodies have meant, from PyTorch 2.0 on.

- 2.1 to 2.5 list hints and the grid's sizes from the last axis to the first, and 2.6 still does so for the
  grid. From 2.6 hints are a dict by axis.
- From 2.1 a kernel may leave out a mask because its size is a multiple of the largest block. It also has
  index checks, which are kept on NVIDIA GPUs unless `assert_indirect_indexing` is false.
- From 2.2 `meta` is called `triton_meta`, and there is `min_elem_per_thread`.
- From 2.4 the programs of y may overflow onto z.
- From 2.7 `grid_type` takes the place of a grid, and reduced axes have `R0_BLOCK` and `R1_BLOCK`.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from cachetune.decorators.conventions import DETERMINISM, OPTION_KEYS, OWN_CONFIGS, Conventions
from cachetune.heuristics import grids
from cachetune.heuristics.hints import Axes, power_of_two

Meta = Mapping[str, Any]

# Each marks a kernel that is only right with blocks or launches that Inductor works out itself.
_UNSUPPORTED = (
    "combo_grid_meta",
    "native_matmul",
    "tma_min_block_sizes",
    "host_tma_descriptor_args",
    "min_xblock",
    "min_rblock",
    "strict_sum_rblock",
    "num_consumer_groups",
    "num_buffers_warp_spec",
    "backend_options",
    "reset_to_zero",
)
_DESCRIPTIVE = (
    *("signature", "constants", "configs", "device", "device_type", "cc", "disable_ftz"),
    *("mutated_arg_names", "restore_value", "autotune_hints", "kernel_name"),
    *("num_warps", "num_stages", "debug"),  # Inductor sets these anew for each compile
)

# PyTorch 2.1 to 2.5, whose hints are lists, drop an axis's mask when its size is a multiple of this block.
_FORMERLY_UNMASKED = {"x": 2048, "y": 1024, "z": 1024, "r": 4096}
_OVERFLOWING = "tl.program_id(2) * tl.num_programs(1)"
_ONE_ROW = re.compile(r"\bXBLOCK: tl\.constexpr = 1$", re.MULTILINE)


def _source_of(fn: Any) -> str:
    from cachetune._triton.kernel import Kernel, is_supported

    return Kernel(fn).jit.src if is_supported(fn) else ""


def _parameters(fn: Any) -> list[str]:
    return list(getattr(fn, "arg_names", ()))


def _is_unmasked(axis: str, source: str) -> bool:
    """Inductor still defines a mask that it has dropped: at first it never read it, later as all true."""
    name = rf"\b{axis}(?:0_)?mask\b"
    return len(re.findall(name, source)) == 1 or re.search(rf"{name} = tl\.full\(", source) is not None


def _check_keys(triton_meta: Meta) -> None:
    for key in triton_meta:
        if key not in (*OPTION_KEYS, *_DESCRIPTIVE, *_UNSUPPORTED):
            raise ValueError(f"triton_meta has {key!r}, which may change the code, and is unknown here")


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A decorator's metadata. PyTorch 2.0 and 2.1 have one dict, and later releases two."""

    meta: Meta | None
    inductor_meta: Meta | None

    @classmethod
    def read(cls, meta: Meta | None, triton_meta: Meta | None, inductor_meta: Meta | None) -> Dialect:
        if meta is not None and triton_meta is not None:
            raise TypeError("meta and triton_meta are the same argument: give only one")
        meta = triton_meta if meta is None else meta
        for name, given in (("meta", meta), ("inductor_meta", inductor_meta)):
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(f"{name} must be a dict or None, not {given!r}")
            found = [key for key in _UNSUPPORTED if (given or {}).get(key)]
            if found:
                raise ValueError(
                    f"{name} has {found[0]}: the generators have no configs for this kind of kernel"
                )
        _check_keys(triton_meta or {})
        return cls(meta, inductor_meta)

    def get(self, key: str, default: Any = None) -> Any:
        return (self.inductor_meta or {}).get(key, default)

    def check_grid_type(self) -> None:
        kind = self.get("grid_type")
        if kind is not None and kind not in grids.BY_TYPE:
            raise ValueError(f"inductor_meta has the grid_type {kind!r}, for which there are no configs here")

    def fixes_the_order_of_sums(self) -> bool:
        """Then no timing may choose a reduction's config."""
        if self.get("batch_invariant"):
            raise ValueError("inductor_meta has batch_invariant, but these configs depend on the batch")
        return any(map(self.get, DETERMINISM))

    @property
    def is_inductors(self) -> bool:
        """Of PyTorch 2.1 or later."""
        return self.inductor_meta is not None or "device_type" in (self.meta or {})

    def in_order(self, axes: Axes, fn: Any) -> Axes:
        """PyTorch 2.1 to 2.5 list hints in the order of the parameters, and those end with `xnumel`."""
        sizes = [name for name in _parameters(fn) if name in ("xnumel", "ynumel", "znumel")]
        if not axes.listed or len(sizes) < 2 or sizes[-1] != "xnumel":
            return axes
        fixed = re.search(r"^\s+xnumel = ([0-9]+)$", _source_of(fn), re.MULTILINE)
        is_backwards = self.is_inductors if fixed is None else power_of_two(int(fixed[1])) != axes.sizes["x"]
        return axes.backwards() if is_backwards else axes

    def conventions(self, fn: Any, row_limits: Mapping[str, int] | None) -> Conventions:
        source = _source_of(fn)
        for_grids = {}
        if _OVERFLOWING in source or self.get("grid_type") == "Grid2DWithYZOverflow":
            for_grids[grids.Y_OVERFLOWS] = 1
        if "XBLOCK" not in _parameters(fn) and (self.get("no_x_dim") or _ONE_ROW.search(source)):
            for_grids["XBLOCK"] = 1
        return Conventions(
            row_limits=row_limits or {},
            keeps_assertions=self.is_inductors and bool(self.get("assert_indirect_indexing", True)),
            # These checks are dropped in any case, but only after the front end has spent time on them.
            options={"sanitize_overflow": False} if self.get(OWN_CONFIGS) else {},
            grid=grids.BY_TYPE.get(self.get("grid_type")),
            for_grids=for_grids,
        )


def within_masks(axes: Axes, fn: Any) -> Axes:
    """`axes` with no block larger than the one on whose promise the kernel has left a mask out."""
    source = _source_of(fn)
    promised = _FORMERLY_UNMASKED if axes.listed else axes.largest_blocks
    unmasked = {axis: promised[axis] for axis in axes.sizes if _is_unmasked(axis, source)}
    largest = {axis: min(block, unmasked.get(axis, block)) for axis, block in axes.largest_blocks.items()}
    return dataclasses.replace(axes, largest_blocks=largest, unmasked=frozenset(unmasked))
