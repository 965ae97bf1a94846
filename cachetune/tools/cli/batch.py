"""What the commands that read manifests share: their arguments, progress on stderr, and the summary."""

import argparse
import contextlib
from collections.abc import Mapping

from cachetune.tools.cli import output
from cachetune.tools.manifest.report import Report, reporting as reporting_to

_FAILURES_SHOWN = 10


def add_manifests(parser: argparse.ArgumentParser, alternative: str = "") -> None:
    meaning = "from `cachetune run --record`" + alternative
    parser.add_argument("manifests", nargs="+", metavar="MANIFEST", help=meaning)
    meaning = "look here first for the kernels' code, before installed packages"
    parser.add_argument("--path", action="append", default=[], metavar="FOLDER", help=meaning)
    parser.add_argument("-j", "--jobs", type=int, help="compile workers (default: all that fit)")
    output.add_json(parser)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    meaning = "function(kernel_name, arguments) gives a dict of valid arguments, such as indices"
    parser.add_argument("--inputs", metavar="MODULE:FUNCTION", help=meaning)


def add_arguments(parser: argparse.ArgumentParser, alternative: str = "") -> None:
    add_manifests(parser, alternative)
    meaning = "also build for any value of these integers, or any alignment of this pointer"
    parser.add_argument("--vary", action="append", default=[], metavar="[KERNEL.]ARGUMENT", help=meaning)
    parser.add_argument("--exact", action="store_true", help="leave open only what --vary names")
    parser.add_argument("--ray", metavar="ADDRESS", help="spread the work over this Ray cluster")


def reporting(noun: str, steps: int) -> contextlib.AbstractContextManager[Report]:
    return reporting_to(noun, steps, output.warn)


def finish(args: argparse.Namespace, report: Report, wording: Mapping[str, str]) -> int:
    """Print the counts that `wording` names, and give the exit code."""
    nouns = [noun for noun in ("call", "kernel") if f"{noun}s" in report.counts] or ["call"]
    if not any(report.counts[f"{noun}s"] for noun in nouns):
        lack = "no call is recorded" if "call" in nouns else "no generated kernel is defined there"
        report.problem(", ".join(args.manifests), lack)
    if args.json:
        counts = {name: report.counts[name] for name in (*(f"{noun}s" for noun in nouns), *wording)}
        output.print_json({**counts, "failures": report.failures, "problems": report.problems})
    else:
        for failure in report.failures[:_FAILURES_SHOWN]:
            output.print_line(f"does not compile: {failure}")
        parts = [f"{report.counts[name]} {words}" for name, words in wording.items()]
        parts += [output.counted(len(report.problems), "problem")] if report.problems else []
        subjects = " and ".join(output.counted(report.counts[f"{noun}s"], noun) for noun in nouns)
        print(f"{subjects}: {', '.join(parts)}")
    return 1 if report.problems else 0
