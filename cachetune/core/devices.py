"""What cachetune knows about GPUs: read from the device, or from a table where there is none.

The table holds vendors' data-sheet figures. Rates are dense peaks, good for ranking configs and
not for predicting times.
"""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

from cachetune.core.records import Target

KIB = 2**10
MIB = 2**20
TENSOR_MEMORY_COLUMNS = 512
GRID_LIMITS = (2**31 - 1, 65535, 65535)
"""The most programs on each axis."""


@dataclasses.dataclass(frozen=True)
class DeviceFacts:
    """One GPU model. On AMD devices an SM is a compute unit."""

    name: str
    target: Target
    sm_count: int
    shared_per_block: int
    """Bytes of shared memory that one block can opt in to."""
    shared_per_sm: int
    registers_per_sm: int
    threads_per_sm: int
    l2_bytes: int
    bandwidth: float
    """Bytes a second to device memory."""
    clock: float
    """Cycles a second."""
    tensor_flops: float
    """Operations a second on the matrix units, with 16-bit inputs and 32-bit sums."""
    fp32_flops: float

    @property
    def last_cache_bytes(self) -> int:
        """The cache nearest to device memory. AMD's Infinity Cache lies behind L2, and is not reported."""
        return max(self.l2_bytes, _infinity_cache_mib(self.target) * MIB)


class _Architecture(NamedTuple):
    block_kib: int
    sm_kib: int
    threads: int
    tensor_ops: int  # per SM and cycle
    fp32_ops: int
    registers: int = 65536


_ARCHITECTURES: dict[int | str, _Architecture] = {
    70: _Architecture(96, 96, 2048, 1024, 128),
    72: _Architecture(96, 96, 2048, 1024, 128),
    75: _Architecture(64, 64, 1024, 1024, 128),
    80: _Architecture(163, 164, 2048, 2048, 128),
    86: _Architecture(99, 100, 1536, 1024, 256),
    87: _Architecture(163, 164, 1536, 2048, 256),
    89: _Architecture(99, 100, 1536, 1024, 256),
    90: _Architecture(227, 228, 2048, 4096, 256),
    100: _Architecture(227, 228, 2048, 8192, 256),
    101: _Architecture(227, 228, 1536, 8192, 256),
    103: _Architecture(227, 228, 2048, 8192, 256),
    110: _Architecture(227, 228, 1536, 8192, 256),
    120: _Architecture(99, 100, 1536, 1024, 256),
    121: _Architecture(99, 100, 1536, 1024, 256),
    "gfx908": _Architecture(64, 64, 2560, 1024, 128, 65536),
    "gfx90a": _Architecture(64, 64, 2048, 1024, 128, 131072),
    "gfx942": _Architecture(64, 64, 2048, 2048, 256, 131072),
    "gfx950": _Architecture(160, 160, 2048, 4096, 256, 131072),
    **dict.fromkeys(
        ("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"),
        _Architecture(64, 64, 2048, 512, 256),
    ),
}

_RADEON_CACHE_MIB = {
    "gfx1030": 128,
    "gfx1031": 96,
    "gfx1032": 32,
    "gfx1034": 16,
    "gfx1100": 96,
    "gfx1101": 64,
    "gfx1102": 32,
    "gfx1151": 32,
    "gfx1200": 32,
    "gfx1201": 64,
}
"""The largest Infinity Cache of each chip. Other Radeons up to these have none."""


def _infinity_cache_mib(target: Target) -> int:
    """Instincts have 256 MiB from the MI300 on, and chips newer than the table are taken to have as much."""
    if target.name in _RADEON_CACHE_MIB:
        return _RADEON_CACHE_MIB[target.name]
    return 256 if re.fullmatch(r"gfx(9[4-9].|1[2-9]..)", target.name) else 0


def _tensor_share(name: str) -> float:
    """With 32-bit sums, a GeForce's matrix units run at half the rate of its architecture's.

    The table leaves the brand out of its names.
    """
    return 0.5 if "GeForce" in name or name.startswith("RTX") else 1.0


def _target(arch: int | str) -> Target:
    if isinstance(arch, int):
        return Target("cuda", arch)
    return Target("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _model(name: str, arch: int | str, sms: int, l2_mib: float, gb_per_s: float, mhz: float) -> DeviceFacts:
    limits = _ARCHITECTURES[arch]
    return DeviceFacts(
        name=name,
        target=_target(arch),
        sm_count=sms,
        shared_per_block=limits.block_kib * KIB,
        shared_per_sm=limits.sm_kib * KIB,
        registers_per_sm=limits.registers,
        threads_per_sm=limits.threads,
        l2_bytes=int(l2_mib * MIB),
        bandwidth=gb_per_s * 1e9,
        clock=mhz * 1e6,
        tensor_flops=sms * limits.tensor_ops * mhz * 1e6 * _tensor_share(name),
        fp32_flops=sms * limits.fp32_ops * mhz * 1e6,
    )


KNOWN_DEVICES: tuple[DeviceFacts, ...] = (
    _model("V100", 70, 80, 6, 900, 1530),
    _model("T4", 75, 40, 4, 320, 1590),
    _model("A100", 80, 108, 40, 2039, 1410),
    _model("A10", 86, 72, 6, 600, 1695),
    _model("RTX 3090", 86, 82, 6, 936, 1695),
    _model("L40S", 89, 142, 96, 864, 2520),
    _model("L4", 89, 58, 48, 300, 2040),
    _model("RTX 4090", 89, 128, 72, 1008, 2520),
    _model("H100", 90, 132, 50, 3350, 1830),
    _model("H200", 90, 132, 50, 4800, 1830),
    _model("B200", 100, 148, 126, 8000, 1860),
    _model("RTX 5090", 120, 170, 96, 1792, 2407),
    _model("MI210", "gfx90a", 104, 8, 1638, 1700),
    _model("MI300X", "gfx942", 304, 32, 5300, 2100),
    _model("MI355X", "gfx950", 256, 32, 8000, 2400),
    _model("RX 7900 XTX", "gfx1100", 96, 6, 960, 2500),
)
"""Common GPUs. The first of each target stands for it."""


def parse_target(spec: int | str) -> Target:
    """The target that `90`, `"90"`, `"sm_90"` or `"gfx942"` names.

    Only its form is checked here. Which targets exist is for the installed Triton to say.
    """
    if isinstance(spec, bool) or not isinstance(spec, (int, str)):
        raise TypeError(f"a target is a capability such as 90 or a name such as 'gfx942', not {spec!r}")
    text = str(spec).strip().lower()
    if capability := re.fullmatch(r"(?:sm_?)?([7-9][0-9]|[1-9][0-9]{2})a?", text):
        return _target(int(capability[1]))
    if re.fullmatch(r"gfx(9|[1-9][0-9])[0-9][0-9a-f]", text):
        return _target(text)
    raise ValueError(
        f"unknown compute capability or target {spec!r}; give one from 70 on, such as 90 or 'sm_90', "
        "or a name such as 'gfx942'"
    )


def tensor_memory_columns(target: Target) -> int:
    return 576 if target.arch == 107 else TENSOR_MEMORY_COLUMNS


def max_shared_memory(target: Target) -> int | None:
    """The most shared memory, in bytes, that any device of `target` gives one block, if known."""
    limits = _ARCHITECTURES.get(target.arch)
    return None if limits is None else limits.block_kib * KIB


def _nearest_arch(target: Target) -> int | str:
    if target.arch in _ARCHITECTURES:
        return target.arch
    arch = target.arch
    if isinstance(arch, int):
        return min((known for known in _ARCHITECTURES if isinstance(known, int)), key=lambda a: abs(a - arch))
    return "gfx942" if target.warp_size == 64 else "gfx1100"


def facts_for(target: Target) -> DeviceFacts:
    """A typical device of `target`: one from the table, else a mid-sized one of that architecture."""
    for device in KNOWN_DEVICES:
        if device.target == target:
            return device
    typical = _model(f"generic {target.name}", _nearest_arch(target), 64, 32, 1000, 1700)
    return dataclasses.replace(typical, target=target)


DEFAULT_FACTS = facts_for(_target(90))
"""Stands in where there is no GPU: an H100."""


def _scaled(typical: DeviceFacts, sm_count: int, clock: float) -> DeviceFacts:
    speed = sm_count * clock / (typical.sm_count * typical.clock)
    return dataclasses.replace(
        typical,
        sm_count=sm_count,
        clock=clock,
        tensor_flops=typical.tensor_flops * speed,
        fp32_flops=typical.fp32_flops * speed,
    )


def facts_from_summary(arch: int | str, sm_count: int) -> DeviceFacts:
    """A typical device of this capability or `gfx` name, with this many SMs."""
    typical = facts_for(_target(arch))
    return _scaled(typical, sm_count, typical.clock)


def facts_from_properties(properties: Any, *, hip: bool = False) -> DeviceFacts:
    """Facts from `torch.cuda.get_device_properties`. The table fills in what a torch release omits."""
    if hip:
        target = _target(properties.gcnArchName.partition(":")[0])
    else:
        target = _target(10 * properties.major + properties.minor)
    of_target = [device for device in KNOWN_DEVICES if device.target == target]
    named = (device for device in of_target if re.search(rf"\b{device.name}\b", properties.name))
    typical = next(named, None) or facts_for(target)

    def read(name: str) -> int:
        return int(getattr(properties, name, 0) or 0)

    sms = read("multi_processor_count") or typical.sm_count
    clock = read("clock_rate") * 1e3 or typical.clock
    # The memory clock is in kHz and moves data on both edges; the bus width is in bits.
    bandwidth = 2 * read("memory_clock_rate") * 1e3 * read("memory_bus_width") / 8
    scaled = _scaled(typical, sms, clock)
    return dataclasses.replace(
        scaled,
        name=properties.name,
        tensor_flops=scaled.tensor_flops * _tensor_share(properties.name) / _tensor_share(typical.name),
        shared_per_block=read("shared_memory_per_block_optin") or typical.shared_per_block,
        shared_per_sm=read("shared_memory_per_multiprocessor") or typical.shared_per_sm,
        registers_per_sm=read("regs_per_multiprocessor") or typical.registers_per_sm,
        threads_per_sm=read("max_threads_per_multi_processor") or typical.threads_per_sm,
        l2_bytes=read("L2_cache_size") or typical.l2_bytes,
        bandwidth=bandwidth or typical.bandwidth,
    )


@functools.cache
def _read_gpu(index: int) -> DeviceFacts:
    import torch

    return facts_from_properties(torch.cuda.get_device_properties(index), hip=bool(torch.version.hip))


targets_here: set[Target] = set()
"""Of the GPUs that `current_facts` has read. They exist, and their stored binaries need no compiler."""


def current_facts(index: int | None = None) -> DeviceFacts:
    """The GPU with this index (by default the current one), or `DEFAULT_FACTS` where there is none."""
    import torch

    if not torch.cuda.is_available():
        return DEFAULT_FACTS
    if index is None or not 0 <= index < torch.cuda.device_count():
        index = torch.cuda.current_device()
    facts = _read_gpu(index)
    targets_here.add(facts.target)
    return facts
