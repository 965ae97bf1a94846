"""`cachetune prune`."""

import argparse
import re

from cachetune.core import settings
from cachetune.store import manage, open_store
from cachetune.tools.cli import output, versions

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _age(text: str) -> float:
    if (match := re.fullmatch(r"([0-9]+(?:\.[0-9]*)?) *([smhdw])", text.strip())) is None:
        raise argparse.ArgumentTypeError(f"must be an age such as 12h or 30d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _size(text: str) -> int:
    try:
        return settings.parse_size(text)
    except ValueError as wanted:
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    output.add_repeatable(parser, "--kernel", "remove these: a name or a shell pattern")
    versions.add_arguments(parser)
    add("--superseded", action="store_true", help="remove the sources that a later search has superseded")
    add("--older-than", type=_age, metavar="AGE", help="remove what was last used this long ago, such as 30d")
    add("--max-size", type=_size, metavar="SIZE", help="then cut the store to this size (default: its cap)")
    output.add_json(parser)


def run(args: argparse.Namespace) -> int:
    store = open_store()
    wanted = versions.chosen(args, store, superseded=args.superseded or None)
    done = manage.prune(
        store, max_size=args.max_size, older_than=args.older_than, kernels=args.kernel, versions=wanted
    )
    if not done.entries:
        manage.check_filters(store, args.kernel)
    if args.json:
        output.print_json({"entries": done.entries, "bytes": done.size})
    else:
        print(f"removed {output.counted(done.entries, 'entry', 'entries')}, {output.size_text(done.size)}")
    return 0
