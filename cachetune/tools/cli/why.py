"""`cachetune why`."""

from __future__ import annotations

import argparse
import time

from cachetune.core import settings
from cachetune.tools.cli import output

HELP = "say which part of the key made each kernel's latest miss"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_kernels(parser)
    output.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from cachetune.store import manage, open_store

    store = open_store(settings.current())
    misses = manage.latest_misses(store, args.kernels)
    if args.kernels and not misses and not any(manage.list_entries(store, args.kernels)):
        raise ValueError(f"no kernel in {store.local.label} matches {' or '.join(args.kernels)}")
    if args.json:
        output.print_json(
            [
                {"kernel": m.key.kernel, "reason": m.reason, "created": m.created, "parts": dict(m.key.parts)}
                for m in misses
            ]
        )
    elif misses:
        rows = [
            [
                m.key.kernel,
                output.key_text(m.key.values),
                time.strftime("%F %T", time.localtime(m.created)),
                m.reason,
            ]
            for m in misses
        ]
        output.print_table(("KERNEL", "KEY", "WHEN", "WHY"), rows)
    else:
        output.print_line(f"no miss is noted in {store.local.label}")
    return 0
