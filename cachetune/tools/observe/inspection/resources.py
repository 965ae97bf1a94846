"""What a binary takes of a GPU, and how many of its blocks fit on one SM."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from cachetune.core import Target, devices

_REGISTER_UNIT = 256
_SCHEDULERS = 4
_MAX_THREADS = 1024


@dataclasses.dataclass(frozen=True)
class Occupancy:
    blocks: int
    """Blocks that are resident on one SM at once."""
    share: float
    """Their warps, as a share of those that an SM can hold."""
    limit: str


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def occupancy(arch: int, warps: int, registers: int, shared: int, tensor_columns: int = 0) -> Occupancy:
    """By NVIDIA's allocation rules, with as much of L1 given to shared memory as can be."""
    target = Target("cuda", arch)
    facts = devices.facts_for(target)
    slots = facts.threads_per_sm // 32
    # Each scheduler has its own quarter of the registers, and a warp cannot straddle two.
    per_scheduler = facts.registers_per_sm // _SCHEDULERS // _round_up(32 * registers or 1, _REGISTER_UNIT)
    reserved = facts.shared_per_sm - facts.shared_per_block
    limits = {
        "threads": slots // warps if 32 * warps <= _MAX_THREADS else 0,
        "blocks": 32 if slots == 64 else 24 if arch >= 89 else 16,
        "registers": per_scheduler * _SCHEDULERS // warps,
        "shared memory": facts.shared_per_sm // _round_up(shared + reserved or 1, 128 if arch >= 80 else 256),
    }
    if tensor_columns:
        limits["tensor memory"] = devices.tensor_memory_columns(target) // tensor_columns
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], limits[limit] * warps / slots, limit)


def of_cubin(cubin: bytes, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`spills` counts 4-byte words of local memory per thread, as Triton's `n_spills` does."""
    from cachetune._triton import disassembly

    usage = disassembly.usage(cubin, metadata["name"])
    arch = int(re.sub(r"\D", "", metadata["arch"]))
    columns = metadata.get("tmem_size") or 0
    fit = occupancy(arch, metadata["num_warps"], usage["REG"], metadata["shared"], columns)
    return {
        "registers": usage["REG"],
        "spills": (usage["STACK"] + usage["LOCAL"]) // 4,
        "blocks_per_sm": fit.blocks,
        "occupancy": fit.share,
        "limited_by": fit.limit,
    }


def of_amdgcn(assembly: str) -> dict[str, Any]:
    """What the compiler noted in an AMD kernel's assembly."""
    patterns = {
        "registers": r"\.vgpr_count:\s+(\d+)",
        "spills": r"\.vgpr_spill_count:\s+(\d+)",
        "waves_per_simd": r"; Occupancy: (\d+)",
    }
    return {name: int(found[1]) for name, text in patterns.items() if (found := re.search(text, assembly))}
