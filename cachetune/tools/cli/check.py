"""`cachetune check`."""

import argparse
import collections
from pathlib import Path
from typing import TYPE_CHECKING

from cachetune.core import settings
from cachetune.store.tables import text
from cachetune.tools.cli import batch, output
from cachetune.tools.manifest.workload import Workload

if TYPE_CHECKING:
    from cachetune.tools.tables.checks import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It searches each key and races the table's config against the two best others, but stores no "
        "winner. The results slower, beaten, unusable and skipped fail. Unlisted (the table has no entry) "
        "and untimed (its time is for other sizes) fail only if they hold for every call."
    )
    batch.add_manifests(parser)
    parser.add_argument("--table", type=Path, required=True, help="the table, or a folder of them")
    meaning = "how much slower a call may be than the table says, or than another config (default: 5%%)"
    parser.add_argument("--tolerance", type=output.share, default=0.05, metavar="PERCENT", help=meaning)
    batch.add_inputs(parser)


def _time(us: float | None) -> str | None:
    return None if us is None else f"{us:.1f}"


def _print(findings: list["Finding"]) -> None:
    header = ("RESULT", "KERNEL", "KEY", "TABLE (us)", "NOW (us)", "NEXT BEST (us)", "")
    rows = []
    for each in findings:
        times = map(_time, (each.table_us, each.us, each.rival_us))
        rows.append([each.status, each.kernel, output.key_text(each.key), *times, each.reason])
    if rows:
        output.print_table(header, rows)
    counts = collections.Counter(each.status for each in findings)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(output.counted(len(findings), "key") + (f": {summary}" if summary else ""))


def run(args: argparse.Namespace) -> int:
    contents = text.read(args.table)
    workload = Workload(args.manifests, exact=True)
    with settings.configure(jobs=args.jobs, mode="tune", tables=[args.table]):
        from cachetune.tools.manifest import calls, tune
        from cachetune.tools.manifest.replay import search_folders
        from cachetune.tools.tables import checks

        made_up = calls.Calls(search_folders(args.manifests, args.path), args.inputs, edited=True)
        checker = checks.Checker(made_up, args.table.absolute(), args.tolerance)
        findings: list[Finding] = []
        with batch.reporting("calls", workload.calls) as report:
            for group in tune.by_key(workload, report):
                findings += checker.check(group)
                report.advance(len(group))
            if all(each.status in (checks.UNLISTED, checks.UNTIMED) for each in findings):
                report.problem(str(args.table), "it was made with none of the recorded calls")
    problems = [*contents.faults, *report.problems]
    if args.json:
        output.print_json({"keys": findings, "problems": problems})
    else:
        contents.warn()
        _print(findings)
    return int(bool(problems) or any(each.fails for each in findings))
