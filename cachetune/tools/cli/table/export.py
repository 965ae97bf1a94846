"""`cachetune table export`."""

import argparse
import dataclasses
from pathlib import Path

from cachetune.core import names
from cachetune.core.records import TableChoice
from cachetune.store import manage, open_store
from cachetune.store.tables import text
from cachetune.store.tables.entry import Entry, as_text
from cachetune.store.versions import source_of
from cachetune.tools.cli import output, versions
from cachetune.tools.tables import exports
from cachetune.tools.tables.exports import Searches

_AGAIN = "`cachetune tune MANIFEST --force` searches again"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Superseded sources are left out unless --source names them. With --update, an entry that has "
        "served since the store's search stays as it is, and any other config that is replaced is named."
    )
    parser.add_argument("table", metavar="TABLE", type=Path, help="the JSON file to write")
    output.add_repeatable(parser, "--kernel", "only these: a name or a shell pattern")
    versions.add_arguments(parser)
    meaning = "keep the file's entries for the calls that the store has not searched"
    parser.add_argument("--update", action="store_true", help=meaning)


def _merged(path: Path, found: Searches, choices: list[TableChoice]) -> tuple[list[Entry], list[Entry]]:
    """The store's entries and the file's that stay. One that has served since the search may be an edit."""
    contents = text.read(path)
    if contents.faults:
        raise ValueError(f"{path} is left as it is, since a bad entry would be lost: {contents.faults[0]}")
    served = {choice.key: choice.created for choice in choices}
    old = {entry.slot: entry for entry in reversed(contents.entries)}
    fresh = []
    for tuning in found.current:
        first, *others = exports.entries_of(tuning)
        before = old.get(first.slot)
        if before is not None and served.get(tuning.key, 0) > tuning.created:
            continue
        if before is not None and before.config != first.config:
            output.warn(f"{before.place}: [{as_text(first.config)}] replaces [{as_text(before.config)}]")
        fresh += [dataclasses.replace(first, note=before.note if before else ""), *others]
    replaced = {entry.slot for entry in fresh}
    return fresh, [entry for entry in contents.entries if entry.slot not in replaced]


def _warn_of_edits(kept: list[Entry], choices: list[TableChoice]) -> None:
    """A table serves an edited kernel too, so running the program again has searched nothing."""
    sources = {choice.key.kernel: source_of(choice.key) for choice in reversed(choices)}
    for kernel, source in sources.items():
        count = sum(names.bare(each.kernel) == kernel and not source.startswith(each.source) for each in kept)
        if count:
            entries = output.counted(count, "entry", "entries")
            output.warn(f"{kernel} has been edited since it was timed for {entries}: {_AGAIN}")


def run(args: argparse.Namespace) -> int:
    store = open_store()
    manage.check_filters(store, args.kernel)
    found = exports.searches(store, args.kernel, versions.chosen(args, store))
    for tuning in found.noisy:
        key = output.key_text(tuning.key.values)
        output.warn(f"{tuning.key.kernel} ({key}) is left out: its timings were noisy, so tune it again")
    fresh, choices = found.entries, manage.table_choices(store, args.kernel)
    if not fresh:
        advice = f". Tables chose instead: {_AGAIN}" if choices else ""
        raise ValueError(f"{args.table} is not written: {store.local.label} has no search that fits{advice}")
    fresh, kept = _merged(args.table, found, choices) if args.update and args.table.exists() else (fresh, [])
    searched = {tuning.key for tuning in found.current}
    unsearched = [each for each in choices if each.key not in searched]
    if unsearched and not args.update:
        count = output.counted(len(unsearched), "key")
        output.warn(f"tables have chosen for {count} that the store lacks. --update keeps a file's entries")
    _warn_of_edits(kept, choices)
    text.write(args.table, [*fresh, *kept])
    counts = {"entries": len(fresh), "kept": len(kept), "superseded": len(found.superseded)}
    if args.json:
        output.print_json({**counts, "noisy": len(found.noisy)})
        return 0
    parts = [f"exported {output.counted(len(fresh), 'entry', 'entries')} to {args.table}"]
    parts += [f"kept {len(kept)}"] * bool(kept)
    parts += [f"left out {len(found.superseded)} of superseded sources"] * bool(found.superseded)
    output.print_line(", ".join(parts))
    return 0
