"""`cachetune inspect`: a stored config's resources, options and stages, or the diff of two."""

import argparse
import json
from collections.abc import Iterable

from cachetune.core.log import printable

_STAGES = ("source", "ttir", "ttgir", "llir", "ptx", "sass", "amdgcn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", help="a kernel's name, or a shell pattern. Alone, it lists the configs")
    meaning = "an id from the list, or terms joined by commas: NAME=VALUE, `winner`, `latest`, sm_90, ..."
    parser.add_argument("config", nargs="?", help=meaning)
    parser.add_argument("other", nargs="?", help="a second config, to compare the first with")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--stage", choices=_STAGES, help="print this stage, or its diff between two configs")
    output.add_argument("--json", action="store_true", help="print a JSON list with one object per config")


def _lines(args: argparse.Namespace) -> Iterable[str]:
    from cachetune.store import open_store
    from cachetune.tools.observe.inspection import catalog, details, text

    store = open_store()
    entries = catalog.entries(store, args.kernel)
    chosen = [catalog.select(entries, words) for words in (args.config, args.other) if words is not None]
    if args.stage and len(chosen) == 2:
        return details.stage_diff(store, chosen[0], chosen[1], args.stage)
    if args.stage:
        has_winner = any(each.wins for each in entries)
        entry = chosen[0] if chosen else catalog.select(entries, "winner" if has_winner else "")
        return details.stage(store, entry, args.stage).splitlines()
    facts = [details.facts(store, entry) for entry in chosen] or list(map(details.summary, entries))
    if args.json:
        return json.dumps(facts, indent=2).splitlines()
    if not chosen:
        return text.listing(facts)
    return text.description(*facts) if len(chosen) == 1 else text.comparison(*facts)


def run(args: argparse.Namespace) -> int:
    for line in _lines(args):
        print(line if line.isprintable() else "\t".join(map(printable, line.split("\t"))))
    return 0
