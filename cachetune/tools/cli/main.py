"""The `cachetune` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`. Importing one must
load neither Triton, torch nor rich.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Collection, Sequence

from cachetune import __version__
from cachetune.core import CachetuneError, settings
from cachetune.core.log import printable

COMMANDS = {
    "run": "run a program with its triton.autotune kernels routed through cachetune",
    "precompile": "compile a manifest's kernels into the store, with or without a GPU",
    "tune": "search a manifest's calls on made-up inputs, over all GPUs",
    "export": "write winners and binaries to a bundle",
    "import": "merge a bundle into the store",
    "ls": "list kernels, with their winners and the targets that they have binaries for",
    "show": "show a kernel's searches, with each config's time or failure",
    "why": "say which part of the key made each kernel's latest miss",
    "verify": "check every entry of the store and its mounts",
    "prune": "remove entries by kernel, age or size",
    "doctor": "check the installation, the GPUs, the compiler, the store and the remote",
    "inspect": "show a stored config's resources, options and IR, or compare two",
    "report": "write a web page with plots of every stored search",
}


def _parser(commands: Collection[str]) -> argparse.ArgumentParser:
    description = "A disk-caching autotuner for Triton GPU kernels."
    parser = argparse.ArgumentParser(prog="cachetune", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cachetune {__version__}")
    store = "the store's folder (default: CACHETUNE_DIR, else ~/.cache/cachetune)"
    parser.add_argument("--dir", help=store)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands:
        module = importlib.import_module(f"cachetune.tools.cli.{'import_' if name == 'import' else name}")
        summary = COMMANDS[name]
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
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
