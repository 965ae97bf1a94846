"""`cachetune table trim`. What it prints is Python."""

import argparse

from cachetune.store import manage, open_store
from cachetune.tools.cli import output, versions
from cachetune.tools.tables import exports, trims
from cachetune.tools.tables.trims import Trimmed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_kernels(parser)
    meaning = "how much slower than the best a key may get (default: 3%%)"
    parser.add_argument("--within", type=output.share, default=trims.WITHIN, metavar="PERCENT", help=meaning)
    versions.add_arguments(parser)


def _print(trimmed: Trimmed) -> None:
    size = f"{len(trimmed.configs)} of {output.counted(trimmed.tried, 'config')}"
    loss = f"at most {trimmed.worst:.1%} slower on {output.counted(trimmed.keys, 'key')}"
    output.print_line(f"# {trimmed.kernel}: {size}, {loss}")
    print(f"# saves {trimmed.saved_seconds:.1f} s of {trimmed.compile_seconds:.1f} s of compiling")
    if not trimmed.is_smallest:
        print("# a shorter list may exist: there were too many to try")
    print("configs = [")
    for trial in trimmed.configs:
        output.print_line(f"    {trims.as_code(trial)},")
    print("]\n")


def run(args: argparse.Namespace) -> int:
    store = open_store()
    manage.check_filters(store, args.kernels)
    searches = exports.searches(store, args.kernels, versions.chosen(args, store))
    found = trims.by_kernel([*searches.current, *searches.noisy], args.within)
    if not found:
        raise ValueError(f"nothing to trim: {store.local.label} has no search that fits")
    if args.json:
        output.print_json([{**vars(each), "configs": [t.params for t in each.configs]} for each in found])
        return 0
    for trimmed in found:
        _print(trimmed)
    return 0
