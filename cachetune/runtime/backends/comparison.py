"""Finds the blocks in which two tensors of bytes differ."""

from collections.abc import Callable

import torch

BLOCK = 4096
BLOCKS_AT_ONCE = 4096

THREADS = 256
ALIGNMENT = BLOCK // THREADS
PTX = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry differing(.param .u64 left, .param .u64 right, .param .u64 flags) {
    .reg .pred mine, anyone, first;
    .reg .u32 row, thread, flag;
    .reg .u64 offset, at, a0, a1, b0, b1;
    mov.u32 row, %ctaid.x;
    mov.u32 thread, %tid.x;
    mul.wide.u32 offset, row, 4096;
    mad.wide.u32 offset, thread, 16, offset;
    ld.param.u64 at, [left];
    add.u64 at, at, offset;
    ld.v2.u64 {a0, a1}, [at];
    ld.param.u64 at, [right];
    add.u64 at, at, offset;
    ld.v2.u64 {b0, b1}, [at];
    setp.ne.u64 mine, a0, b0;
    setp.ne.or.u64 mine, a1, b1, mine;
    bar.red.or.pred anyone, 0, mine;
    selp.u32 flag, 1, 0, anyone;
    ld.param.u64 at, [flags];
    mad.wide.u32 at, row, 1, at;
    setp.eq.u32 first, thread, 0;
    @first st.u8 [at], flag;
    ret;
}
"""
"""`by_torch` as one NVIDIA kernel, since torch takes 150 ms to load its own two for a process's first use."""


def blocks(data: torch.Tensor) -> torch.Tensor:
    """One row for each whole block."""
    return data[: len(data) // BLOCK * BLOCK].view(-1, BLOCK)


def room(count: int, device: torch.device, allocate: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """This many blocks, on the host or from `allocate`."""
    if device.type == "cpu":
        return torch.empty(count, BLOCK, dtype=torch.uint8, device=device)
    return blocks(allocate(count * BLOCK))


def by_torch(
    left: torch.Tensor, right: torch.Tensor, allocate: Callable[[int], torch.Tensor]
) -> torch.Tensor:
    """A flag for each block. It works where `right` is: a GPU with no room for that has none for this."""
    scratch = room(BLOCKS_AT_ONCE, right.device, allocate)
    flags = torch.empty(len(right) // BLOCK, dtype=torch.uint8, device=right.device)
    parts = (whole.split(BLOCKS_AT_ONCE) for whole in (blocks(left), blocks(right), flags))
    for ours, theirs, found in zip(*parts, strict=True):
        difference = scratch[: len(ours)].copy_(ours).sub_(theirs)
        torch.any(difference, dim=1, out=found)
    return flags
