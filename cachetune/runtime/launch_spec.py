"""How a binary is launched, as a plain record that needs no jitted function."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cachetune._triton.arguments import DESCRIPTORS_ROUND
from cachetune._triton.kernel import Kind, Variant, leaves
from cachetune.core import Binary

_LETTERS = {  # as in `struct`, and `E` for bfloat16
    "i1": "?",
    "i8": "b",
    "i16": "h",
    "i32": "i",
    "i64": "q",
    "u1": "?",
    "u8": "B",
    "u16": "H",
    "u32": "I",
    "u64": "Q",
    "fp16": "e",
    "bf16": "E",
    "fp32": "f",
    "fp64": "d",
    "constexpr": "-",
}
_DESCRIPTOR = re.compile(r"tensordesc<\w+\[([0-9, ]+)\]")
_MAP_DTYPES = {8: 10, 9: 8, 10: 9}
"""Where the driver numbers a dtype otherwise than the device does."""
_MOST_SHARED = 228 * 1024
"""More needs a launch attribute that only Triton's launcher sets."""


class MapSpec(NamedTuple):
    """The part of a descriptor's tensor map that the compiler has chosen. Mirrored in dispatch.h."""

    dtype: int
    item_size: int
    swizzle: int
    block: tuple[int, ...]


def _map_spec(meta: Mapping[str, Any]) -> MapSpec:
    dtype = _MAP_DTYPES.get(meta["elem_type"], meta["elem_type"])
    return MapSpec(dtype, meta["elem_size"], meta["swizzle"], tuple(meta["block_size"]))


def _unusual(metadata: Mapping[str, Any], descriptors: Sequence[Mapping[str, Any]]) -> str | None:
    if any(meta.get("fp4_padded") for meta in descriptors):
        return "a descriptor of padded fp4"
    if any(meta.get("is_im2col") for meta in descriptors):
        return "an im2col descriptor"
    return "a profiler's scratch memory" if metadata.get("profile_scratch_size") else None


def _without_classes(kind: Kind) -> Kind:
    return tuple(map(_without_classes, kind)) if isinstance(kind, tuple) else kind


def _letters(kind: str, mapped: bool) -> str | None:
    """A letter passes one leaf, `-` skips one and `<` goes back one. `M` makes a map of the next ones."""
    descriptor = _DESCRIPTOR.match(kind)
    if descriptor is None:
        return "P" if kind.startswith("*") else _LETTERS.get(kind)
    rank = descriptor[1].count(",") + 1
    sizes = "i" * rank + "q" * rank
    if mapped:
        return f"M-{sizes}--"
    fields = "q" * 2 * rank + ("??" if DESCRIPTORS_ROUND else "?-")
    return f"P{fields}{'<' * len(fields)}{sizes}--"


@dataclasses.dataclass(frozen=True)
class LaunchSpec:
    name: str
    signature: Mapping[str, Kind]  # every parameter, in order
    runtime_names: tuple[str, ...]  # those that are not declared constexpr
    threads: int
    shared: int  # bytes
    tensor_memory: int = 0  # columns
    cluster: tuple[int, ...] = (1, 1, 1)  # blocks
    dependent: bool = False  # PDL
    cooperative: bool = False
    scratch: int = 0  # bytes for each block, which a launch has to allocate
    scratch_alignment: int = 1
    maps: tuple[MapSpec, ...] = ()  # one for each descriptor, or none on a GPU without tensor maps
    unusual: str | None = None  # what it has that C does not make

    @classmethod
    def of(cls, binary: Binary, variant: Variant) -> "LaunchSpec":
        metadata = binary.metadata
        descriptors = metadata.get("tensordesc_meta") or () if variant.target.backend == "cuda" else ()
        blocks = metadata.get("num_ctas", 1)
        return cls(
            name=metadata["name"],
            signature={name: _without_classes(kind) for name, kind in variant.signature.items()},
            runtime_names=variant.kernel.runtime_names,
            threads=variant.target.warp_size * metadata["num_warps"],
            shared=metadata["shared"],
            tensor_memory=metadata.get("tmem_size") or 0,
            cluster=tuple(metadata.get("cluster_dims", (blocks, 1, 1))) if blocks > 1 else (1, 1, 1),
            dependent=bool(metadata.get("launch_pdl")),
            cooperative=bool(metadata.get("launch_cooperative_grid")),
            scratch=metadata.get("global_scratch_size") or 0,
            scratch_alignment=metadata.get("global_scratch_align") or 1,
            maps=tuple(map(_map_spec, descriptors)),
            unusual=_unusual(metadata, descriptors),
        )

    def _passed(self) -> list[tuple[str, str | None]]:
        """Each flattened argument's type, and its letters."""
        kinds = [kind for name in self.runtime_names for kind in leaves(self.signature[name])]
        return [(kind, _letters(kind, bool(self.maps))) for kind in kinds]

    @property
    def obstacle(self) -> str | None:
        """Why only Triton can launch this, or `None`."""
        if self.unusual:
            return f"its binary needs {self.unusual}"
        if self.shared > _MOST_SHARED:
            return f"its binary needs over {_MOST_SHARED // 1024} KiB of shared memory"
        for kind, letters in self._passed():
            if letters is None:
                return f"C cannot pass an argument of type {kind}"
        return None

    @property
    def c_layout(self) -> bytes | None:
        """How the extension passes the flattened arguments, or `None` if only Triton can launch this."""
        if self.obstacle is not None:
            return None
        return "".join(letters or "" for _, letters in self._passed()).encode()
