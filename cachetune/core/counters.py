"""This process's counters."""

import collections
import dataclasses
from collections.abc import Callable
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


_counts = collections.defaultdict[str, float](int)
_totals = process.Part(lambda: _counts, at_fork=lambda counts: counts.clear())
launch_counters: list[Callable[[], tuple[int, int]]] = []
"""The C extension keeps its own counts, of tuned and of plain kernels, and adds their reader here."""


def add(name: str, amount: float = 1) -> None:
    _totals()[name] += amount  # one step for the GIL, as no Python code runs within it


def ticker(name: str) -> Callable[[], object]:
    """A quicker `add(name)`, for launches."""
    totals = _totals()

    def tick() -> None:
        totals[name] += 1

    return tick


def stats() -> Stats:
    """This process's counters. A forked child starts from zero."""
    totals: dict[str, Any] = dict(_totals())
    for count in launch_counters:
        totals["direct_launches"], plain = count()
        totals["jit_launches"] = totals.get("jit_launches", 0) + plain
    return Stats(**totals)
