"""The `cachetune` command.

Each subcommand is a module with `HELP`, `add_arguments(parser)` and `run(args)`. Importing one must
load neither Triton, torch nor rich.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Collection, Sequence

from cachetune import __version__
from cachetune.core import settings
from cachetune.core.errors import CachetuneError
from cachetune.core.log import printable

COMMANDS = "run precompile tune export import ls show why verify prune doctor inspect report".split()  # noqa: SIM905


def _parser(commands: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cachetune", description="A disk-caching autotuner for Triton GPU kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"cachetune {__version__}")
    store = "the store's folder (default: CACHETUNE_DIR, else ~/.cache/cachetune)"
    parser.add_argument("--dir", help=store)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands:
        module = importlib.import_module(f"cachetune.tools.cli.{'import_' if name == 'import' else name}")
        subparser = subparsers.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        subparser.add_argument("--dir", default=argparse.SUPPRESS, help=store)
        module.add_arguments(subparser)
        subparser.set_defaults(handler=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 0 for success, 1 for a failure and 130 after Ctrl-C. Bad usage exits with 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(words[:1] if words and words[0] in COMMANDS else COMMANDS).parse_args(words)
    try:
        if args.dir is not None and os.path.isfile(args.dir):
            raise ValueError(f"--dir {args.dir} is a file; to read a bundle, name it in CACHETUNE_MOUNTS")
        with settings.configure(**({} if args.dir is None else {"dir": args.dir})):
            code = int(args.handler(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CachetuneError, ValueError, OSError) as error:
        print(f"cachetune: error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cachetune: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
