"""`cachetune import`."""

import argparse

from cachetune.store import open_store, transfer
from cachetune.tools.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a zip file from `cachetune export`")
    output.add_json(parser)


def run(args: argparse.Namespace) -> int:
    done = transfer.import_bundle(open_store(), args.bundle)
    if args.json:
        output.print_json({"winners": done.tunings, "binaries": done.binaries, "unchanged": done.unchanged})
    else:
        known = output.counted(done.unchanged, "entry was", "entries were")
        print(f"imported {output.contents(done.tunings, done.binaries)}; {known} there already")
    return 0
