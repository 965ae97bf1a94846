"""An analytical model of a tiled matrix product: which tiles fit a device, and how long each takes.

The times are for ranking tiles against each other. They are not predictions.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from cachetune.core.devices import DeviceFacts

_ACCUMULATOR_BYTES = 4
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 40  # into one SM
_L2_OVER_DRAM = 2.0  # the whole cache's bandwidth, relative to the memory's
_LOAD_CYCLES = 700
_STEP_CYCLES = 60  # barriers and address arithmetic in one step of the loop
_SCHEDULERS = 4
_MAX_REGISTERS = 255
_EXPOSED = 0.25  # the part of the lesser costs that the greatest does not hide


class GemmTile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int


@dataclasses.dataclass(frozen=True)
class Gemm:
    """`groups` products of an `m` x `k` and a `k` x `n` matrix."""

    m: int
    n: int
    k: int
    element_bytes: int
    groups: int = 1
    taps: int = 1
    """A convolution's filter area: `k` is this many runs of channels, over nearly the same input."""

    def steps(self, tile: GemmTile) -> int:
        """Turns of the loop over `k`. A long run of channels is padded to whole blocks."""
        run = self.k // self.taps
        return self.taps * math.ceil(run / tile.k) if run >= 16 else math.ceil(self.k / tile.k)


def _copies_asynchronously(device: DeviceFacts) -> bool:
    return isinstance(device.target.arch, int) and device.target.arch >= 80


def _step_bytes(gemm: Gemm, tile: GemmTile) -> int:
    return (tile.m + tile.n) * tile.k * gemm.element_bytes


def _is_hopper_class(device: DeviceFacts) -> bool:
    return isinstance(device.target.arch, int) and 90 <= device.target.arch < 120


def _multiplies_from_shared(tile: GemmTile, device: DeviceFacts) -> bool:
    """Whether groups of four warps multiply straight from shared memory, without a stop in registers."""
    return _is_hopper_class(device) and tile.warps >= 4 and tile.m >= 64


def shared_memory(gemm: Gemm, tile: GemmTile, device: DeviceFacts) -> int:
    """Bytes for the operands' buffers: one for each stage of the pipeline that is not in registers."""
    buffers = tile.stages if _multiplies_from_shared(tile, device) else tile.stages - 1
    return _step_bytes(gemm, tile) * max(buffers, 1)


def viable(gemm: Gemm, tiles: Sequence[GemmTile], device: DeviceFacts) -> list[GemmTile]:
    """The tiles that fit in shared memory and whose pipeline is of use. Never empty for a non-empty list."""
    fitting = [tile for tile in tiles if shared_memory(gemm, tile, device) <= device.shared_per_block]
    if not fitting:  # the estimate may be too high, and the compiler has the last word
        return [min(tiles, key=lambda tile: shared_memory(gemm, tile, device))]
    if not _copies_asynchronously(device):
        return [tile for tile in fitting if tile.stages <= 2] or fitting

    def has_enough_shallower(tile: GemmTile) -> bool:
        return any(
            tile._replace(stages=stages) in fitting for stages in range(gemm.steps(tile) + 1, tile.stages)
        )

    return [tile for tile in fitting if not has_enough_shallower(tile)]


def _registers(gemm: Gemm, tile: GemmTile, threads: int) -> float:
    """For each thread: its part of the sums, an address for each 16 bytes that it loads, and loop state."""
    return (tile.m * tile.n + 3 * _step_bytes(gemm, tile) / 16) / threads + 32


def _resident(gemm: Gemm, tile: GemmTile, device: DeviceFacts) -> int:
    """Programs that one SM runs at a time."""
    threads = tile.warps * device.target.warp_size
    by_registers = device.registers_per_sm / (threads * min(_registers(gemm, tile, threads), _MAX_REGISTERS))
    by_shared = device.shared_per_sm / shared_memory(gemm, tile, device)
    return max(int(min(by_registers, by_shared, device.threads_per_sm / threads)), 1)


def _step_cycles(gemm: Gemm, tile: GemmTile, device: DeviceFacts, resident: int) -> float:
    """Cycles for which one step occupies an SM's matrix units, or the shared memory that feeds them."""
    arch = device.target.arch
    rate = device.tensor_flops * 2 / gemm.element_bytes
    if gemm.element_bytes > 4 or (gemm.element_bytes == 4 and arch in (70, 72, 75)):
        rate = device.fp32_flops * 4 / gemm.element_bytes
    if _multiplies_from_shared(tile, device):
        reads = tile.m * tile.n / 64 + tile.m * max(16 * tile.warps / tile.m, 1)
    else:  # each warp reads the operands of its own part of the tile
        reads = 2 * math.sqrt(tile.m * tile.n * tile.warps)
        rate *= 0.6 if _is_hopper_class(device) else 1
    rate *= min(resident * tile.warps / _SCHEDULERS, 1)
    arithmetic = 2 * tile.m * tile.n * tile.k / (rate / device.sm_count / device.clock)
    feeding = (reads * tile.k * gemm.element_bytes + _step_bytes(gemm, tile)) / _SHARED_BYTES_PER_CYCLE
    spilled = max(_registers(gemm, tile, tile.warps * device.target.warp_size) / _MAX_REGISTERS, 1)
    return max(arithmetic, feeding) * spilled**4


def estimate_ms(gemm: Gemm, tile: GemmTile, device: DeviceFacts) -> float:
    """The time of the busiest SM: the greatest of arithmetic, traffic and latency, and some of the rest."""
    programs = max(gemm.groups * math.ceil(gemm.m / tile.m) * math.ceil(gemm.n / tile.n), 1)
    per_sm = math.ceil(programs / device.sm_count)
    resident = min(_resident(gemm, tile, device), per_sm)
    waves = math.ceil(per_sm / resident)
    steps = gemm.steps(tile)
    step = _step_cycles(gemm, tile, device, resident)
    storing = tile.m * tile.n * 2 * _ACCUMULATOR_BYTES / _SHARED_BYTES_PER_CYCLE

    compute = per_sm * (steps * step + storing)

    dram_rate = device.bandwidth / device.clock
    moved = steps * _step_bytes(gemm, tile) + tile.m * tile.n * gemm.element_bytes
    unique = gemm.groups * (gemm.m * gemm.k / gemm.taps + gemm.k * gemm.n + gemm.m * gemm.n)
    traffic = max(
        per_sm * moved / _L2_BYTES_PER_CYCLE,
        programs * moved / (_L2_OVER_DRAM * dram_rate),
        unique * gemm.element_bytes / dram_rate,
    )

    in_flight = max(tile.stages - 1, 1) if _copies_asynchronously(device) else 1
    latency = waves * (
        2 * _LOAD_CYCLES + steps * (_STEP_CYCLES + max(step, _LOAD_CYCLES / in_flight)) + storing
    )

    *lesser, greatest = sorted((compute, traffic, latency))
    return 1e3 * (greatest + _EXPOSED * sum(lesser)) / device.clock
