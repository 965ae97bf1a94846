"""Puts back what trials change in one storage, at the cost of the change and not of the storage."""

import torch

from cachetune.core.errors import is_out_of_memory
from cachetune.runner.storages import Allocate

SMALL_BYTES = 4 * 2**20
"""A storage of up to this size is always put back whole."""
SURVEYS = 2
"""How often a larger one is compared with its first contents."""

_BLOCK = 4096
_CHUNK = 4096 * _BLOCK


def _blocks(data: torch.Tensor) -> torch.Tensor:
    """One row for each whole block."""
    return data[: len(data) // _BLOCK * _BLOCK].view(-1, _BLOCK)


class Footprint:
    """`written` are the bytes that trials work on, and `pristine` is what those held at first."""

    def __init__(self, written: torch.Tensor, pristine: torch.Tensor, allocate: Allocate) -> None:
        self._written, self._pristine, self._allocate = written, pristine, allocate
        self._surveys_left = SURVEYS if len(written) > SMALL_BYTES else 0
        self._changed = torch.zeros(len(written) // _BLOCK, dtype=torch.bool, device="cpu")
        self._saved: tuple[torch.Tensor, torch.Tensor] | None = None
        """The numbers of the changed blocks and their first contents. Without it all is put back."""

    def _room(self, size: int, device: torch.device) -> torch.Tensor:
        if device.type == "cpu" or size == 0:
            return torch.empty(size, dtype=torch.uint8, device=device)
        return self._allocate(size)

    def _differing(self) -> torch.Tensor:
        """For each block, whether it is not as it was. A full device lends no memory to this."""
        scratch = _blocks(self._room(_CHUNK, self._pristine.device))
        written = _blocks(self._written).split(len(scratch))
        pristine = _blocks(self._pristine).split(len(scratch))
        found = torch.empty(len(self._changed), dtype=torch.uint8, device=scratch.device)
        for now, first, flags in zip(written, pristine, found.split(len(scratch)), strict=True):
            # torch loads its code for `ne` or `xor` in 50 ms, and most programs have that for `sub` already.
            difference = scratch[: len(now)].copy_(now).sub_(first)
            torch.any(difference, dim=1, out=flags)
        return found.cpu().bool()

    def _save(self, numbers: torch.Tensor) -> None:
        contents = _blocks(self._room(len(numbers) * _BLOCK, self._written.device))
        for part, chosen in zip(contents.split(4096), numbers.split(4096), strict=True):
            part.copy_(_blocks(self._pristine)[chosen])
        self._saved = numbers.to(self._written.device), contents

    def survey(self) -> None:
        """Add what has changed by now to what `undo` puts back."""
        if not self._surveys_left:
            return
        self._surveys_left -= 1
        self._saved = None
        try:
            self._changed |= self._differing()
            numbers = self._changed.nonzero().flatten()
            if len(numbers) > len(self._changed) // 2:
                self._surveys_left = 0
                return
            self._save(numbers)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._surveys_left = 0

    def undo(self) -> None:
        """Put back what the surveys have found, or all of it before the first."""
        if self._saved is None:
            self.undo_all()
            return
        _blocks(self._written).index_copy_(0, *self._saved)
        tail = len(self._changed) * _BLOCK
        self._written[tail:].copy_(self._pristine[tail:])

    def undo_all(self) -> None:
        self._written.copy_(self._pristine)
