"""Replays recorded exhaustive searches through the staged search, without a GPU.

The searches of a workload run one after another, on workers that take the recorded compile times.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from cachetune import SearchState
from cachetune.core import Tuning, log, settings
from cachetune.core.costs import config_cost
from cachetune.store import manage, open_store
from cachetune.tuning.strategies.staged import Staged

RECORDING = Path(__file__).parents[1] / "tests" / "fixtures" / "recorded-searches.json"
_TICK = 0.05


@dataclasses.dataclass(frozen=True)
class Recorded:
    points: list[dict[str, Any]]
    microseconds: list[float | None]
    compile_seconds: list[float]


@dataclasses.dataclass(frozen=True)
class Outcome:
    seconds: float
    work: float
    """The seconds of all workers, with those spent on compiles that were given up."""
    microseconds: float


class Exhaustive:
    def propose(self, state: SearchState) -> list[int]:
        return [index for index in range(len(state.points)) if index not in state.times]


def replay(search: Recorded, strategy: Staged | Exhaustive, workers: int) -> Outcome:
    now, queue = 0.0, []
    starts: dict[int, float] = {}
    while True:
        spent = {index: min(now - start, search.compile_seconds[index]) for index, start in starts.items()}
        ended = [index for index in starts if starts[index] + search.compile_seconds[index] <= now]
        times = {index: search.microseconds[index] for index in ended}
        wanted = strategy.propose(SearchState(search.points, times, [], workers, spent))
        if not wanted:
            return Outcome(now, sum(spent.values()), min(filter(None, times.values())))
        queue += sorted(
            set(wanted) - set(queue), key=lambda index: (-config_cost(search.points[index]), index)
        )
        waiting = [index for index in queue if index in wanted and index not in starts]
        starts |= dict.fromkeys(waiting[: workers - (len(starts) - len(ended))], now)
        ends = [
            start + search.compile_seconds[index] for index, start in starts.items() if index not in times
        ]
        now = min(now + _TICK, *ends)


def compare(searches: list[Recorded], workers: int) -> Outcome:
    """The staged search's totals as shares of the exhaustive one's."""

    def totals(strategy: Staged | Exhaustive) -> list[float]:
        outcomes = [dataclasses.astuple(replay(search, strategy, workers)) for search in searches]
        return list(map(sum, zip(*outcomes, strict=True)))

    return Outcome(
        *(ours / theirs for ours, theirs in zip(totals(Staged()), totals(Exhaustive()), strict=True))
    )


def recorded(group: str) -> dict[str, list[Recorded]]:
    """By workload. The groups are `designed on` and `held out`."""

    def read(search: dict[str, Any]) -> Recorded:
        values, microseconds, milliseconds = zip(*search["trials"], strict=True)
        points = [dict(zip(search["parameters"], each, strict=True)) for each in values]
        return Recorded(points, list(microseconds), [ms / 1000 for ms in milliseconds])

    workloads = json.loads(RECORDING.read_text())[group]
    return {name: list(map(read, searches)) for name, searches in workloads.items()}


def stored(folder: Path) -> list[Recorded]:
    with settings.configure(dir=folder):
        records = [entry.record for entry in manage.list_entries(open_store(), binaries=False)]
    return [
        Recorded(
            [dict(trial.params) for trial in record.trials],
            [trial.ms and trial.ms * 1000 for trial in record.trials],
            [(trial.compile_ms or 0) / 1000 for trial in record.trials],
        )
        for record in records
        if isinstance(record, Tuning) and record.winner_ms
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stores", nargs="*", type=Path, help="replay the exhaustive searches in these instead"
    )
    parser.add_argument("--workers", type=int, default=16)
    options = parser.parse_args()
    workloads = {str(folder): stored(folder) for folder in options.stores}
    for group in () if workloads else ("designed on", "held out"):
        workloads |= {f"{group}: {name}": searches for name, searches in recorded(group).items()}
    rows = [["Workload", "Wait", "Compile work", "Kernel time lost"]]
    for name, searches in workloads.items():
        share = compare(searches, options.workers)
        rows.append([name, f"{share.seconds:.0%}", f"{share.work:.0%}", f"{share.microseconds - 1:.2%}"])
    print("\n".join(log.columns(rows)))


if __name__ == "__main__":
    main()
