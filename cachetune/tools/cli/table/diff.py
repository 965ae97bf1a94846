"""`cachetune table diff`."""

import argparse
import collections
from pathlib import Path

from cachetune.core.keys import with_distinction
from cachetune.store.tables.entry import Entry, as_text, fields_of
from cachetune.tools.cli import output
from cachetune.tools.tables import differences
from cachetune.tools.tables.differences import Difference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", type=Path, help="a table, a folder of them, a store or a bundle")
    parser.add_argument("after", type=Path, help="another")
    meaning = "times of one config that differ by no more are the same (default: 5%%)"
    parser.add_argument(
        "--within", type=output.share, default=differences.WITHIN, metavar="PERCENT", help=meaning
    )


def _both(difference: Difference) -> tuple[str, str]:
    """The configs and the times. Of two configs, what differs."""
    sides = [entry for entry in (difference.before, difference.after) if entry is not None]
    first, last = (set(entry.config) for entry in (sides[0], sides[-1]))
    parts = [first] if first == last else [first - last, last - first]
    configs = " -> ".join(as_text(tuple(sorted(part, key=lambda pair: pair[0]))) or "-" for part in parts)
    times = " -> ".join("-" if entry.us is None else f"{entry.us:.1f}" for entry in sides)
    return configs, times + ("" if difference.change is None else f" ({difference.change:+.0%})")


def _keys(listed: list[Entry]) -> dict[Entry, str]:
    """Entries that would look alike also say how their dtypes and options differ."""
    alike: dict[object, dict[Entry, list[str]]] = {}
    for entry in listed:
        terms = [*(f"{name}: {kind}" for name, kind in entry.dtypes), entry.options, entry.device]
        alike.setdefault((entry.kernel, entry.gpu, entry.key), {})[entry] = terms
    shown = {}
    for group in alike.values():
        shared = set.intersection(*map(set, group.values()))
        for entry, terms in group.items():
            own = ", ".join(term for term in terms if term and term not in shared)
            shown[entry] = with_distinction("any" if entry.key is None else as_text(entry.key), own)
    return shown


def run(args: argparse.Namespace) -> int:
    sides = [differences.contents_of(path) for path in (args.before, args.after)]
    for side in sides:
        side.warn()
    found = differences.between(sides[0].entries, sides[1].entries)
    kinds = [(each.kind(args.within), each) for each in found]
    counts = collections.Counter(kind for kind, _ in kinds)
    differing = [(kind, each) for kind, each in kinds if kind != "same"]
    if args.json:
        listed = [
            {
                "change": kind,
                "before": e.before and fields_of(e.before),
                "after": e.after and fields_of(e.after),
            }
            for kind, e in differing
        ]
        output.print_json({"same": counts["same"], "differences": listed})
    else:
        keys, rows = _keys([each.entry for each in found]), []
        for kind, each in differing:
            configs, times = _both(each)
            rows.append(
                [kind, each.entry.kernel, each.entry.gpu or None, keys[each.entry] or None, times, configs]
            )
        if rows:
            output.print_table(("CHANGE", "KERNEL", "GPU", "KEY", "TIME (us)", "CONFIG"), rows)
        print(", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "both are empty")
    return int(any(side.faults for side in sides))
