"""`cachetune export`."""

from __future__ import annotations

import argparse

from cachetune.core import devices, settings
from cachetune.tools.cli import output

HELP = "write winners and binaries to a bundle"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", help="the zip file to write")
    add(
        "--kernel", action="append", default=[], help="only these: a name or a shell pattern; may be repeated"
    )
    add("--target", action="append", default=[], help="only for this target, such as sm_90; may be repeated")
    add("--winners-only", action="store_true", help="leave out IR, and the binaries of configs that lost")
    output.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from cachetune.store import manage, open_store

    store = open_store(settings.current())
    targets = [devices.parse_target(target).name for target in args.target]
    manage.check_filters(store, args.kernel, targets)
    done = manage.export_bundle(
        store, args.bundle, kernels=args.kernel, targets=targets, winners_only=args.winners_only
    )
    if not (done.tunings or done.binaries):
        raise ValueError(f"{args.bundle} is not written: {store.local.label} is empty")
    if args.json:
        output.print_json({"winners": done.tunings, "binaries": done.binaries})
    else:
        output.print_line(f"exported {output.contents(done.tunings, done.binaries)} to {args.bundle}")
    return 0
