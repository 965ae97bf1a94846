"""What the commands that read manifests share: their arguments, progress on stderr, and the summary."""

import argparse
import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping

from cachetune.core import log
from cachetune.tools.cli import output
from cachetune.tools.manifest.report import Report

_LINE_SECONDS = 10.0
_FAILURES_SHOWN = 10


def add_manifests(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifests", nargs="+", metavar="MANIFEST", help="from `cachetune run --record`")
    meaning = "also look here for the kernels' code"
    parser.add_argument("--path", action="append", default=[], metavar="FOLDER", help=meaning)
    parser.add_argument("-j", "--jobs", type=int, help="compile workers (default: all that fit)")
    output.add_json(parser)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    meaning = "function(kernel_name, arguments) gives a dict of valid arguments, such as indices"
    parser.add_argument("--inputs", metavar="MODULE:FUNCTION", help=meaning)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests(parser)
    meaning = "also build for any value of these integers, or any alignment of this pointer"
    parser.add_argument("--vary", action="append", default=[], metavar="[KERNEL.]ARGUMENT", help=meaning)
    parser.add_argument("--exact", action="store_true", help="leave open only what --vary names")
    parser.add_argument("--ray", metavar="ADDRESS", help="spread the work over this Ray cluster")


@contextlib.contextmanager
def reporting(noun: str, steps: int) -> Iterator[Report]:
    """A bar on a terminal, and elsewhere a line every few seconds."""
    if sys.stderr.isatty() and log.enabled(logging.INFO):
        from rich import console, progress

        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), noun, progress.TimeElapsedColumn())
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task(noun, total=steps)
            yield Report(lambda count: bar.advance(task, count), output.warn)
        return
    done, said = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, said
        done += count
        if time.monotonic() - said >= _LINE_SECONDS:
            said = time.monotonic()
            log.say(logging.INFO, f"{done} {noun} done, of {steps}")

    yield Report(advance, output.warn)


def finish(args: argparse.Namespace, report: Report, wording: Mapping[str, str]) -> int:
    """Print the counts that `wording` names, and give the exit code."""
    if not report.counts["calls"]:
        report.problem(", ".join(args.manifests), "no call is recorded")
    if args.json:
        counts = {name: report.counts[name] for name in ("calls", *wording)}
        output.print_json({**counts, "failures": report.failures, "problems": report.problems})
    else:
        for failure in report.failures[:_FAILURES_SHOWN]:
            output.print_line(f"does not compile: {failure}")
        parts = [f"{report.counts[name]} {words}" for name, words in wording.items()]
        parts += [output.counted(len(report.problems), "problem")] if report.problems else []
        print(f"{output.counted(report.counts['calls'], 'call')}: {', '.join(parts)}")
    return 1 if report.problems else 0
