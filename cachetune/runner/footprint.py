"""Puts back what trials change in one storage, at the cost of the change and not of the storage.

The changed blocks are found after the first config's first launch and after the others', so a search makes
three passes over a large storage, or four in place. A storage that steers is surveyed after every config's
first launch. Under `verify`, each first launch starts from a whole copy.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from cachetune.core.errors import is_out_of_memory
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.backends.comparison import BLOCK, BLOCKS_AT_ONCE, blocks, room

SMALL_BYTES = 4 * 2**20
"""A storage of up to this size is always put back whole."""
SURVEYS = 2
"""How often a larger one is compared with its first contents."""

_FEW_RUNS = 8
"""So many are put back by plain copies, for which torch has to load no kernel."""

_Step = Callable[[], object]


class Footprint:
    """`written` are the bytes that trials work on, and `pristine` is what those held at first.

    A `thorough` one is surveyed as often as it is asked.
    """

    def __init__(
        self, written: torch.Tensor, pristine: torch.Tensor, backend: Backend, thorough: bool
    ) -> None:
        self._written, self._pristine, self._backend = written, pristine, backend
        self.thorough = thorough
        self._surveys_left = (math.inf if thorough else SURVEYS) if len(written) > SMALL_BYTES else 0
        self._changed = np.zeros(len(written) // BLOCK, dtype=bool)
        self._steps: list[_Step] | None = None
        """These put back the changed blocks. Without them all is put back."""

    def _copying(self, start: int, stop: int) -> _Step:
        return functools.partial(self._written[start:stop].copy_, self._pristine[start:stop])

    def _scattering(self, numbers: torch.Tensor) -> _Step:
        saved = room(len(numbers), self._written.device, self._backend.allocate)
        for part, chosen in zip(saved.split(BLOCKS_AT_ONCE), numbers.split(BLOCKS_AT_ONCE), strict=True):
            part.copy_(blocks(self._pristine)[chosen])
        return functools.partial(blocks(self._written).index_copy_, 0, numbers.to(saved.device), saved)

    def _undoing(self) -> list[_Step]:
        tail = self._copying(len(self._changed) * BLOCK, len(self._written))
        edges = np.flatnonzero(np.diff(self._changed, prepend=False, append=False))
        runs = (edges * BLOCK).reshape(-1, 2).tolist()
        if len(runs) > _FEW_RUNS and self._written.device == self._backend.device:
            return [self._scattering(torch.from_numpy(np.flatnonzero(self._changed))), tail]
        return [*(self._copying(start, stop) for start, stop in runs), tail]

    def survey(self) -> None:
        """Add what has changed by now to what `undo` puts back."""
        if not self._surveys_left:
            return
        self._steps = None
        try:
            self._changed |= self._backend.differing(self._written, self._pristine).cpu().numpy() != 0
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
