"""`cachetune report`: every stored search, as one self-contained web page."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from cachetune.core import Binary, CachetuneError, Key, Tuning, names
from cachetune.store import Store, manage, open_store, transfer
from cachetune.store.tables.entry import Entry
from cachetune.tools.cli import output
from cachetune.tools.observe.report import changes, content, page
from cachetune.tools.tables import differences, exports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="names or shell patterns (default: all)")
    meaning = "the page (default: report.html)"
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help=meaning)
    meaning = "a table, a folder of them, a store or a bundle, to compare the store's winners with"
    parser.add_argument("--before", type=Path, metavar="PATH", help=meaning)
    meaning = "another, in the store's place; the page then holds only the comparison"
    parser.add_argument("--after", type=Path, metavar="PATH", help=meaning)


def _records(store: Store, kernels: list[str]) -> tuple[list[Tuning], list[Binary]]:
    """The searches, and the binaries of plain kernels."""
    tunings, binaries = [], []
    for listed in manage.list_entries(store, kernels):
        record = listed.record
        if isinstance(record, Tuning):
            tunings.append(record)
        elif isinstance(record, Binary) and record.plain:
            binaries.append(dataclasses.replace(record, code=b""))
    return tunings, binaries


def _entries(path: Path, kernels: list[str]) -> list[Entry]:
    contents = differences.contents_of(path)
    contents.warn()
    return [
        each
        for each in contents.entries
        if transfer.matches(Key({"kernel": names.bare(each.kernel)}), kernels)
    ]


def _comparison(args: argparse.Namespace, after: list[Entry], label: str) -> dict[str, Any]:
    found = changes.between(_entries(args.before, args.kernels), after)
    if not found:
        raise CachetuneError(f"nothing to compare: {args.before} and {label} hold no winner{_which(args)}")
    return {"before": str(args.before), "after": label, "kernels": found}


def _which(args: argparse.Namespace) -> str:
    return f" for {' or '.join(map(repr, args.kernels))}" if args.kernels else ""


def _of_two_paths(args: argparse.Namespace) -> tuple[str, str]:
    """The page, and what it holds."""
    if args.before is None:
        raise ValueError("--after needs --before")
    comparison = _comparison(args, _entries(args.after, args.kernels), str(args.after))
    return page.render([], [], comparison), f"{output.counted(len(comparison['kernels']), 'kernel')} compared"


def _of_the_store(args: argparse.Namespace) -> tuple[str, str]:
    """The page, and what it holds."""
    store = open_store()
    tunings, binaries = _records(store, args.kernels)
    if not (tunings or binaries):
        label = store.local.label
        raise CachetuneError(f"nothing to report: {label} holds no search or plain kernel{_which(args)}")
    searches = exports.among(tunings, args.kernels)
    kernels = content.kernels(tunings, [*searches.current, *searches.noisy])
    comparison = args.before and _comparison(args, searches.entries, store.local.label)
    count = len(kernels) + len({binary.key.kernel for binary in binaries})
    summary = f"{output.counted(count, 'kernel')}, {output.counted(len(tunings), 'key')}"
    return page.render(kernels, content.plain_kernels(binaries), comparison), summary


def run(args: argparse.Namespace) -> int:
    text, summary = _of_two_paths(args) if args.after else _of_the_store(args)
    args.output.write_bytes(text.encode())
    output.print_line(f"wrote {args.output}: {summary}")
    return 0
