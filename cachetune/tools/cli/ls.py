"""`cachetune ls`."""

import argparse
from collections.abc import Iterator
from typing import Any

from cachetune.core import Binary, Tuning
from cachetune.core.keys import Key, distinctions, with_distinction
from cachetune.store import manage, open_store
from cachetune.tools.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_kernels(parser)
    output.add_json(parser)


def summary(tuning: Tuning) -> dict[str, Any]:
    parts = tuning.key.parts
    return {
        "gpu": parts.get("gpu"),
        "key": tuning.key.values,
        "dtypes": parts.get("dtypes"),
        "config": tuning.winner,
        "ms": tuning.winner_ms,
        "provisional": tuning.provisional,
    }


def winner_order(winner: dict[str, Any]) -> Any:
    """Sizes sort as numbers."""
    values = [(name, text.zfill(24) if text.isdecimal() else text) for name, text in winner["key"].items()]
    return str(winner["gpu"]), values, str(winner["dtypes"])


def _rows(kernel: dict[str, Any]) -> Iterator[list[Any]]:
    targets = ", ".join(f"{target} ({count})" for target, count in kernel["binaries"].items())
    start = [kernel["kernel"], targets or None, output.size_text(kernel["bytes"])]
    for winner in kernel["winners"]:
        config = winner["config"] + (" (provisional)" if winner["provisional"] else "")
        key = with_distinction(output.key_text(winner["key"]) or "", winner["variant"])
        yield [*start, winner["gpu"], key or None, output.microseconds(winner["ms"]), config]
        start = [kernel["kernel"], "", ""]
    if not kernel["winners"]:
        yield [*start, None, None, None, "(plain)" if kernel["plain"] else None]


def run(args: argparse.Namespace) -> int:
    store = open_store()
    found: dict[str, dict[str, Any]] = {}
    winners: dict[Key, dict[str, Any]] = {}
    for entry in manage.list_entries(store, args.kernels):
        name = entry.record.key.kernel
        blank = {"kernel": name, "plain": False, "binaries": {}, "bytes": 0, "winners": []}
        kernel = found.setdefault(name, blank)
        kernel["bytes"] += entry.size
        if isinstance(entry.record, Tuning):
            winners[entry.record.key] = summary(entry.record)
            kernel["winners"].append(winners[entry.record.key])
        elif isinstance(entry.record, Binary) and entry.record.failure is None:
            kernel["plain"] |= entry.record.plain
            target = entry.record.key.parts.get("target", "?")
            kernel["binaries"][target] = kernel["binaries"].get(target, 0) + 1
    kernels = [found[name] for name in sorted(found)]
    for kernel in kernels:
        kernel["winners"].sort(key=winner_order)
        kernel["binaries"] = dict(sorted(kernel["binaries"].items()))
    if args.json:
        output.print_json(kernels)
    elif kernels:
        shown = {key: (key.kernel, winner["gpu"], *key.values.items()) for key, winner in winners.items()}
        for key, text in distinctions(shown).items():
            winners[key]["variant"] = text
        header = ("KERNEL", "BINARIES", "SIZE", "GPU", "KEY", "TIME (us)", "WINNER")
        output.print_table(header, [row for kernel in kernels for row in _rows(kernel)])
    elif not args.kernels:
        output.print_line(f"{store.local.label} is empty")
    if args.kernels and not kernels:
        raise ValueError(f"no kernel in {store.local.label} matches {' or '.join(args.kernels)}")
    return 0
