"""How a binary is launched, as a plain record that needs no jitted function."""

import dataclasses
from collections.abc import Mapping

from cachetune._triton.kernel import Kind, Variant, leaves
from cachetune.core import Binary

_ATTRIBUTES = ("launch_cooperative_grid", "launch_pdl")
_SCRATCH = ("global_scratch_size", "profile_scratch_size")
_C_SCALARS = {"i32": "i", "i64": "l", "u1": "b", "i1": "b", "fp32": "f", "fp64": "d", "constexpr": "-"}


def _without_classes(kind: Kind) -> Kind:
    return tuple(map(_without_classes, kind)) if isinstance(kind, tuple) else kind


@dataclasses.dataclass(frozen=True)
class LaunchSpec:
    name: str
    signature: Mapping[str, Kind]  # every parameter, in order
    runtime_names: tuple[str, ...]  # those that are not declared constexpr
    threads: int
    shared: int  # bytes
    tensor_memory: int  # columns
    cluster: int  # blocks
    attributes: tuple[str, ...]  # launch options that the driver has to be told of
    scratch: int  # bytes for each block, which a launch has to allocate

    @classmethod
    def of(cls, binary: Binary, variant: Variant) -> "LaunchSpec":
        metadata = binary.metadata
        return cls(
            name=metadata["name"],
            signature={name: _without_classes(kind) for name, kind in variant.signature.items()},
            runtime_names=variant.kernel.runtime_names,
            threads=variant.target.warp_size * metadata["num_warps"],
            shared=metadata["shared"],
            tensor_memory=metadata.get("tmem_size") or 0,
            cluster=metadata.get("num_ctas", 1),
            attributes=tuple(name for name in _ATTRIBUTES if metadata.get(name)),
            scratch=sum(metadata.get(name) or 0 for name in _SCRATCH),
        )

    @property
    def c_layout(self) -> bytes | None:
        """How the extension passes each flattened argument, or `None` if only Triton can launch this."""
        if self.cluster != 1 or self.attributes or self.scratch:
            return None
        kinds = [kind for name in self.runtime_names for kind in leaves(self.signature[name])]
        letters = ["l" if kind.startswith("*") else _C_SCALARS.get(kind, "") for kind in kinds]
        return "".join(letters).encode() if all(letters) else None
