"""`cachetune report`: every stored search, as one self-contained web page."""

import argparse
from pathlib import Path

from cachetune.core import CachetuneError, Tuning
from cachetune.core.log import printable
from cachetune.store import manage, open_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="names or shell patterns (default: all)")
    meaning = "the page (default: report.html)"
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help=meaning)


def run(args: argparse.Namespace) -> int:
    from cachetune.tools.observe.report import content, page

    store = open_store()
    records = (listed.record for listed in manage.list_entries(store, args.kernels, binaries=False))
    if not (tunings := [record for record in records if isinstance(record, Tuning)]):
        which = f" for {' or '.join(map(repr, args.kernels))}" if args.kernels else ""
        raise CachetuneError(f"nothing to report: {store.local.label} holds no search{which}")
    args.output.write_bytes(page.render(content.kernels(tunings)).encode())
    names = {tuning.key.kernel for tuning in tunings}
    print(printable(f"wrote {args.output}: {len(names)} kernel(s), {len(tunings)} key(s)"))
    return 0
