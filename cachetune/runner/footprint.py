"""Puts back what trials change in one storage, at the cost of the change and not of the storage.

torch takes 15 to 70 ms to load each kind of GPU operation, so this file uses as few kinds as it can.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch

from cachetune.core.errors import is_out_of_memory
from cachetune.runner.storages import Allocate

SMALL_BYTES = 4 * 2**20
"""A storage of up to this size is always put back whole."""
SURVEYS = 2
"""How often a larger one is compared with its first contents."""

_BLOCK = 4096
_BLOCKS_AT_ONCE = 4096
_FEW_RUNS = 8

_Step = Callable[[], object]


def _blocks(data: torch.Tensor) -> torch.Tensor:
    """One row for each whole block."""
    return data[: len(data) // _BLOCK * _BLOCK].view(-1, _BLOCK)


class Footprint:
    """`written` are the bytes that trials work on, and `pristine` is what those held at first."""

    def __init__(self, written: torch.Tensor, pristine: torch.Tensor, allocate: Allocate) -> None:
        self._written, self._pristine, self._allocate = written, pristine, allocate
        self._surveys_left = SURVEYS if len(written) > SMALL_BYTES else 0
        self._changed = np.zeros(len(written) // _BLOCK, dtype=bool)
        self._steps: list[_Step] | None = None
        """These put back the changed blocks. Without them all is put back."""

    def _room(self, blocks: int, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return torch.empty(blocks, _BLOCK, dtype=torch.uint8, device=device)
        return _blocks(self._allocate(blocks * _BLOCK))

    def _differing(self) -> np.ndarray:
        """For each block, whether it has changed. It works where the first contents are, as there is room."""
        scratch = self._room(_BLOCKS_AT_ONCE, self._pristine.device)
        flags = torch.empty(len(self._changed), dtype=torch.uint8, device=scratch.device)
        wholes = (_blocks(self._written), _blocks(self._pristine), flags)
        for now, first, found in zip(*(whole.split(_BLOCKS_AT_ONCE) for whole in wholes), strict=True):
            difference = scratch[: len(now)].copy_(now).sub_(first)
            torch.any(difference, dim=1, out=found)
        return flags.cpu().numpy().astype(bool)

    def _copying(self, start: int, stop: int) -> _Step:
        return functools.partial(self._written[start:stop].copy_, self._pristine[start:stop])

    def _scattering(self, numbers: torch.Tensor) -> _Step:
        saved = self._room(len(numbers), self._written.device)
        for part, chosen in zip(saved.split(_BLOCKS_AT_ONCE), numbers.split(_BLOCKS_AT_ONCE), strict=True):
            part.copy_(_blocks(self._pristine)[chosen])
        return functools.partial(_blocks(self._written).index_copy_, 0, numbers.to(saved.device), saved)

    def _undoing(self) -> list[_Step]:
        tail = self._copying(len(self._changed) * _BLOCK, len(self._written))
        edges = np.flatnonzero(np.diff(self._changed, prepend=False, append=False))
        runs = (edges * _BLOCK).reshape(-1, 2).tolist()
        if len(runs) > _FEW_RUNS:
            return [self._scattering(torch.from_numpy(np.flatnonzero(self._changed))), tail]
        return [*(self._copying(start, stop) for start, stop in runs), tail]

    def survey(self) -> None:
        """Add what has changed by now to what `undo` puts back."""
        if not self._surveys_left:
            return
        self._steps = None
        try:
            self._changed |= self._differing()
            if self._changed.mean() <= 0.5:
                self._steps = self._undoing()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        self._surveys_left = 0 if self._steps is None else self._surveys_left - 1

    def undo(self) -> None:
        """Put back what the surveys have found, or all of it before the first."""
        for step in self._steps or [self.undo_all]:
            step()

    def undo_all(self) -> None:
        self._written.copy_(self._pristine)
