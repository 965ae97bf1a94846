"""`cachetune ls`."""

import argparse
from collections.abc import Iterator
from typing import Any

from cachetune.core import Binary, Tuning, names
from cachetune.core.keys import Key, distinctions, with_distinction
from cachetune.core.records import TableChoice
from cachetune.store import manage, open_store, versions
from cachetune.store.versions import History
from cachetune.tools.cli import output
from cachetune.tools.observe import contrast
from cachetune.tools.observe.groups import grouped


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
        "from": "search" if tuning.winner_ms is not None else "only config",
    }


def winner_order(winner: dict[str, Any]) -> Any:
    """Sizes sort as numbers."""
    values = [(name, text.zfill(24) if text.isdecimal() else text) for name, text in winner["key"].items()]
    return winner["superseded"], str(winner["gpu"]), values, str(winner["dtypes"])


def _choice(choice: TableChoice) -> dict[str, Any]:
    as_tuning = Tuning(choice.key, choice.config, (), {}, choice.created)
    return summary(as_tuning) | {"ms": choice.ms, "from": "table", "table": choice.place}


def _origin(winner: dict[str, Any]) -> str:
    return f"table {winner['table']}" if winner["from"] == "table" else str(winner["from"])


def _targets(kernel: dict[str, Any]) -> str:
    return ", ".join(f"{target} ({count})" for target, count in kernel["binaries"].items())


def _config(winner: dict[str, Any]) -> str:
    return str(winner["config"]) + " (provisional)" * winner["provisional"]


def _versions_without_winners(kernel: dict[str, Any]) -> list[str]:
    shown = set(map(versions.label, kernel["winners"]))
    return [label for label in map(versions.label, kernel["versions"]) if label not in shown]


def _rows(kernel: dict[str, Any]) -> Iterator[dict[str, Any]]:
    start = {"BINARIES": _targets(kernel) or None, "SIZE": output.size_text(kernel["bytes"])}
    rows = []
    for winner in kernel["winners"]:
        key = with_distinction(output.key_text(winner["key"]) or "", winner["variant"])
        row = {"GPU": winner["gpu"], "KEY": key or None, "TIME (us)": output.microseconds(winner["ms"])}
        row["WINNER"] = _config(winner)
        rows.append({**row, "VERSION": versions.label(winner), "FROM": _origin(winner)})
    for label in _versions_without_winners(kernel):
        rows.append({"VERSION": label, "WINNER": "(plain)" if kernel["plain"] else None})
    for row in rows:
        yield {"KERNEL": kernel["kernel"], **start, **row}
        start = dict.fromkeys(start, "")


def _table(kernels: list[dict[str, Any]]) -> list[str]:
    """Versions and origins are shown only where they differ from the usual."""
    header = ["KERNEL", "BINARIES", "SIZE", "GPU", "KEY", "TIME (us)", "WINNER"]
    if any(len(kernel["versions"]) > 1 for kernel in kernels):
        header.insert(3, "VERSION")
    if any(winner["from"] == "table" for kernel in kernels for winner in kernel["winners"]):
        header.append("FROM")
    rows = [row for kernel in kernels for row in _rows(kernel)]
    return output.table_lines(header, [[row.get(name) for name in header] for row in rows])


def _short_rows(labelled: list[tuple[dict[str, Any], str]]) -> Iterator[list[str]]:
    times = ["-" if each["ms"] is None else f"{output.microseconds(each['ms'])} us" for each, _ in labelled]
    longest = max(map(len, times))
    for (winner, label), time in zip(labelled, times, strict=True):
        origin = f" ({_origin(winner)})" if winner["from"] == "table" else ""
        yield [*filter(None, [label]), time.rjust(longest), _config(winner) + origin]


def _print_block(kernel: dict[str, Any], width: int) -> None:
    """Says once what the kernel's winners share, so that each row has room for what tells it apart."""
    facts = ["plain" * kernel["plain"], _targets(kernel), output.size_text(kernel["bytes"])]
    output.print_wrapped([[f"{kernel['kernel']}: {', '.join(filter(None, facts))}"]], width)
    winners = kernel["winners"]
    keys = contrast.of([contrast.values(winner["key"].items()) for winner in winners])
    gpus = contrast.of([contrast.facts(gpu=winner["gpu"]) for winner in winners])
    shared = "; ".join(filter(None, [gpus.shared, keys.shared]))
    if shared:
        output.print_wrapped([[shared]], width, 2)
    labelled = zip(winners, keys.own, strict=True)
    entries = grouped(labelled, lambda pair: tuple(pair[0]["setting"].items()))
    headings = contrast.of(list(map(dict, entries))).own
    for heading, pairs in zip(headings, entries.values(), strict=True):
        if heading:
            mark = " (superseded)" * pairs[0][0]["superseded"]
            output.print_wrapped([[f"[{heading}]{mark}"]], width, 2)
        output.print_wrapped(_short_rows(pairs), width, 4)
    if len(kernel["versions"]) > 1:
        output.print_wrapped([[label] for label in _versions_without_winners(kernel)], width, 2)


def _print(kernels: list[dict[str, Any]]) -> None:
    """One line a winner, unless that is too wide for the terminal."""
    lines, width = _table(kernels), output.terminal_width()
    if width is None or max(map(len, lines)) <= width:
        print(*lines, sep="\n")
        return
    for place, kernel in enumerate(kernels):
        if place:
            print()
        _print_block(kernel, width)


class _Listing:
    def __init__(self, tunings: list[Tuning]) -> None:
        self._history = History(tunings)
        self._swept = {names.bare(name) for tuning in tunings for name in tuning.kernels}
        self._kernels: dict[str, dict[str, Any]] = {}
        self._winners: list[tuple[Key, dict[str, Any]]] = []

    def kernel_of(self, key: Key) -> dict[str, Any]:
        blank = {
            "kernel": key.kernel,
            "plain": False,
            "binaries": {},
            "bytes": 0,
            "versions": [],
            "winners": [],
        }
        kernel, version = self._kernels.setdefault(key.kernel, blank), self._history.facts(key)
        if version not in kernel["versions"]:
            kernel["versions"].append(version)
        return kernel

    def add_winner(self, key: Key, winner: dict[str, Any]) -> None:
        winner |= self._history.facts(key)
        self._winners.append((key, winner))
        self.kernel_of(key)["winners"].append(winner)

    def add_binary(self, binary: Binary) -> None:
        kernel, target = self.kernel_of(binary.key), binary.key.parts.get("target", "?")
        kernel["plain"] |= binary.plain or binary.key.kernel in self._swept
        kernel["binaries"][target] = kernel["binaries"].get(target, 0) + 1

    def tell_apart(self) -> None:
        shown = {
            key: (key.kernel, winner["gpu"], versions.label(winner), *key.values.items())
            for key, winner in self._winners
        }
        variants = distinctions(shown)
        for key, winner in self._winners:
            winner["variant"] = variants[key]
            winner["setting"] = contrast.setting_of(key)

    def kernels(self) -> list[dict[str, Any]]:
        for kernel in self._kernels.values():
            kernel["winners"].sort(key=winner_order)
            kernel["versions"].sort(key=lambda version: (version["superseded"], versions.label(version)))
            kernel["binaries"] = dict(sorted(kernel["binaries"].items()))
        return [self._kernels[name] for name in sorted(self._kernels)]


def run(args: argparse.Namespace) -> int:
    store = open_store()
    listing = _Listing(manage.tunings(store))
    for choice in manage.table_choices(store, args.kernels):
        listing.add_winner(choice.key, _choice(choice))
    for entry in manage.list_entries(store, args.kernels):
        listing.kernel_of(entry.record.key)["bytes"] += entry.size
        if isinstance(entry.record, Tuning):
            listing.add_winner(entry.record.key, summary(entry.record))
        elif isinstance(entry.record, Binary) and entry.record.failure is None:
            listing.add_binary(entry.record)
    kernels = listing.kernels()
    if args.json:
        output.print_json(kernels)
    elif kernels:
        listing.tell_apart()
        _print(kernels)
    elif not args.kernels:
        output.print_line(f"{store.local.label} is empty")
    if args.kernels and not kernels:
        raise manage.no_such_kernel(store, args.kernels)
    return 0
