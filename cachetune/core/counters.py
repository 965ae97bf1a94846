"""This process's counters."""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cachetune.core import process


@dataclasses.dataclass(frozen=True)
class Stats:
    """A snapshot of what cachetune has done in this process."""

    searches: int = 0
    """Searches that timed configs."""
    configs_timed: int = 0
    compiles: int = 0
    """Binaries built for this process, by it or by its workers."""
    store_hits: int = 0
    """Winners adopted from the store or from a `.best_config` file."""
    binary_hits: int = 0
    """Binaries read from the store."""
    stand_ins: int = 0
    """Times that a config was chosen without a search."""
    direct_launches: int = 0
    """Launches that the C dispatcher sent straight to the driver."""
    fallback_launches: int = 0
    """Launches by any other path. Tuning trials count as neither kind."""
    compile_seconds: float = 0.0
    """Time that searches spent waiting for binaries."""
    timing_seconds: float = 0.0
    """Time that searches spent on trials."""
    jit_compiles: int = 0
    """Binaries built for plain kernels, which no counter above includes."""
    jit_launches: int = 0
    """Launches of plain kernels, by any path."""
    table_hits: int = 0
    """Configs that a table chose."""


class _Totals:
    """A fork starts it again in place, because routes keep their tickers."""

    def __init__(self) -> None:
        self.ticks: dict[str, Iterator[int]] = {}
        """Advancing one needs no lock, even without the GIL. Reading one advances it too."""
        self.start()

    def start(self) -> None:
        self._counts = collections.defaultdict[str, float](int)
        self._lock = threading.RLock()  # a signal's handler may launch too
        for name, ticks in self.ticks.items():
            self._counts[name] = -next(ticks) - 1

    def add(self, name: str, amount: float) -> None:
        with self._lock:  # without the GIL, two threads would read the same total
            self._counts[name] += amount

    def read(self) -> dict[str, Any]:
        with self._lock:
            totals = self._counts.copy()
            for name, ticks in self.ticks.copy().items():
                totals[name] += next(ticks)
                self._counts[name] -= 1
            return totals


_own = _Totals()
_totals = process.Part(lambda: _own, at_fork=_Totals.start)
launch_counters: list[Callable[[], tuple[int, int]]] = []
"""The C extension keeps its own counts, of tuned and of plain kernels, and adds their reader here."""


def add(name: str, amount: float = 1) -> None:
    _totals().add(name, amount)


def ticker(name: str) -> Callable[[], object]:
    """A quicker `add(name)`, for launches."""
    return _totals().ticks.setdefault(name, itertools.count()).__next__


def stats() -> Stats:
    """This process's counters. A forked child starts from zero."""
    totals = _totals().read()
    for count in launch_counters:
        totals["direct_launches"], plain = count()
        totals["jit_launches"] = totals.get("jit_launches", 0) + plain
    return Stats(**totals)
