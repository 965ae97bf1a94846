"""`cachetune verify`."""

import argparse
import os

from cachetune.store import manage, open_store
from cachetune.tools.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repair", action="store_true", help="remove the store's damaged entries")
    output.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.dir is not None and not os.path.isdir(args.dir):
        raise ValueError(f"there is no store at {args.dir}")
    found = manage.verify(open_store(), repair=args.repair)
    if args.json:
        output.print_json(found)
    else:
        for problem in found.problems:
            where = os.path.join(problem.location, problem.name) if problem.name else problem.location
            output.print_line(f"{where}: {problem.reason}" + " (removed)" * problem.removed)
        newer = f", {found.newer} of a newer format" if found.newer else ""
        print(f"{found.intact} intact, {len(found.problems)} damaged{newer}")
    return 0 if all(problem.removed for problem in found.problems) else 1
