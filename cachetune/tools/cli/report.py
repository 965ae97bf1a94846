"""`cachetune report`: every stored search, as one self-contained web page."""

import argparse
import dataclasses
from pathlib import Path

from cachetune.core import Binary, CachetuneError, Tuning
from cachetune.core.log import printable
from cachetune.store import manage, open_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="names or shell patterns (default: all)")
    meaning = "the page (default: report.html)"
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help=meaning)


def run(args: argparse.Namespace) -> int:
    from cachetune.tools.observe.report import content, page

    store = open_store()
    tunings, binaries = [], []
    for listed in manage.list_entries(store, args.kernels):
        record = listed.record
        if isinstance(record, Tuning):
            tunings.append(record)
        elif isinstance(record, Binary) and record.plain:
            binaries.append(dataclasses.replace(record, code=b""))
    if not (tunings or binaries):
        which = f" for {' or '.join(map(repr, args.kernels))}" if args.kernels else ""
        raise CachetuneError(f"nothing to report: {store.local.label} holds no search or plain kernel{which}")
    args.output.write_bytes(page.render(content.kernels(tunings), content.plain_kernels(binaries)).encode())
    names = {tuning.key.kernel for tuning in tunings} | {binary.key.kernel for binary in binaries}
    print(printable(f"wrote {args.output}: {len(names)} kernel(s), {len(tunings)} key(s)"))
    return 0
