"""`cachetune table`. Each of its commands is a module like those of `cachetune` itself."""

import argparse

from cachetune.tools.cli import output
from cachetune.tools.cli.table import convert, diff, export, trim

_COMMANDS = {
    "export": (export, "write the store's winners as a table"),
    "convert": (convert, "read the configs of Triton, fla, vLLM or SGLang, or write those of the last two"),
    "diff": (diff, "compare the winners of two tables, stores or bundles"),
    "trim": (trim, "give the fewest configs that are close to the best on every stored key"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        output.add_store(subparser)
        module.add_arguments(subparser)
        output.add_json(subparser)
        subparser.set_defaults(table_handler=module.run)


def run(args: argparse.Namespace) -> int:
    return int(args.table_handler(args))
