"""`cachetune export`."""

import argparse

from cachetune.core import devices
from cachetune.store import manage, open_store, transfer
from cachetune.tools.cli import output, versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the zip file to write")
    output.add_repeatable(parser, "--kernel", "only these: a name or a shell pattern")
    output.add_repeatable(parser, "--target", "only for this target, such as sm_90")
    versions.add_arguments(parser)
    parser.add_argument("--latest", action="store_true", help="leave out superseded sources")
    meaning = "leave out IR, and the binaries of configs that lost"
    parser.add_argument("--winners-only", action="store_true", help=meaning)
    output.add_json(parser)


def run(args: argparse.Namespace) -> int:
    store = open_store()
    targets = [devices.parse_target(target).name for target in args.target]
    manage.check_filters(store, args.kernel, targets)
    wanted = versions.chosen(args, store, superseded=False if args.latest else None)
    done = transfer.export_bundle(
        store,
        args.bundle,
        kernels=args.kernel,
        targets=targets,
        winners_only=args.winners_only,
        versions=wanted,
    )
    if done.left_out:
        output.warn(f"no binary of {', '.join(done.left_out)} is a winner's: run `cachetune tune` first")
    if not (done.tunings or done.binaries):
        cause = "has nothing that fits" if wanted or done.left_out else "is empty"
        raise ValueError(f"{args.bundle} is not written: {store.local.label} {cause}")
    if args.bundle.endswith(".json"):
        output.warn(f"{args.bundle} is a zip file. For a table, run `cachetune table export`")
    if args.json:
        output.print_json({"winners": done.tunings, "binaries": done.binaries})
    else:
        output.print_line(f"exported {output.contents(done.tunings, done.binaries)} to {args.bundle}")
    return 0
