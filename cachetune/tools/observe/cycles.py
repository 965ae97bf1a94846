"""Adds a Chrome trace of Proton's up to cycles per variant, scope and warp."""

import collections
import dataclasses
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachetune.core.log import printable

_ASSUMED_MHZ = 1000.0
"""Proton writes cycles as the microseconds that they would take at this rate."""


@dataclasses.dataclass(frozen=True)
class ScopeCycles:
    """What one warp of a program spends in one scope, on average over the programs and launches."""

    variant: str
    scope: tuple[str, ...]
    """The scope's name, after those of the scopes around it."""
    warp: int
    cycles: float
    entries: float
    """How often the scope was recorded."""


Span = tuple[int, int, str]
"""A scope's first cycle, its length and its name."""


def _with_paths(spans: Iterable[Span]) -> Iterator[tuple[tuple[str, ...], int]]:
    """One warp's spans with the scopes around them, which a trace shows only by their times."""
    around: list[tuple[int, tuple[str, ...]]] = []
    for start, length, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        while around and (around[-1][0] < start + length or around[-1][0] <= start):
            around.pop()
        path = (*(around[-1][1] if around else ()), name)
        around.append((start + length, path))
        yield path, length


def add_up(trace_events: Iterable[Mapping[str, Any]], launches: Mapping[str, int]) -> list[ScopeCycles]:
    """`launches` says how many launches of each variant the events come from."""
    spans: dict[tuple[str, int, str], list[Span]] = collections.defaultdict(list)
    programs = collections.defaultdict(set)
    for event in trace_events:
        if event.get("ph") == "X" and (warp := re.match(r"warp (\d+)", str(event.get("tid")))):
            start, length = (round(event[part] * _ASSUMED_MHZ) for part in ("ts", "dur"))
            spans[event["cat"], int(warp[1]), event["pid"]].append((start, length, event["name"]))
            programs[event["cat"]].update(re.findall(r" CTA(\d+)", event["pid"])[-1:])
    lengths = collections.defaultdict(list)
    for (variant, number, _), found in spans.items():
        for path, length in _with_paths(found):
            lengths[variant, path, number].append(length)
    runs = {variant: len(seen) * launches.get(variant, 1) for variant, seen in programs.items()}
    return [
        ScopeCycles(variant, path, number, sum(found) / runs[variant], len(found) / runs[variant])
        for (variant, path, number), found in lengths.items()
    ]


def _in_tree_order(scopes: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    place = {scope: position for position, scope in enumerate(scopes)}
    return sorted(scopes, key=lambda path: [place.get(path[: n + 1], 0) for n in range(len(path))])


def _table(rows: Sequence[ScopeCycles]) -> list[str]:
    warps = sorted({row.warp for row in rows})
    cells = [["scope", "entries", "cycles", *(f"warp {warp}" for warp in warps)]]
    for scope in _in_tree_order(list(dict.fromkeys(row.scope for row in rows))):
        found = {row.warp: row for row in rows if row.scope == scope}
        name = "  " * (len(scope) - 1) + printable(scope[-1])
        entries = statistics.fmean(row.entries for row in found.values())
        cycles = statistics.fmean(row.cycles for row in found.values())
        by_warp = [f"{found[warp].cycles:.0f}" if warp in found else "-" for warp in warps]
        cells.append([name, f"{entries:.4g}", f"{cycles:.0f}", *by_warp])
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells]


def tree_text(rows: Sequence[ScopeCycles]) -> str:
    """Each variant's scopes as a tree, with a column for each warp."""
    return "\n\n".join(
        "\n".join([printable(variant), *_table([row for row in rows if row.variant == variant])])
        for variant in dict.fromkeys(row.variant for row in rows)
    )
