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
from cachetune.core import CachetuneError, log, settings
from cachetune.tools.cli import output

COMMANDS = {
    "run": "run a program with its Triton kernels routed through cachetune",
    "precompile": "compile a manifest's kernels into the store, with or without a GPU",
    "tune": "search a manifest's calls on made-up inputs, over all GPUs",
    "check": "time a manifest's calls again, and fail if a table no longer holds",
    "table": "export, convert, compare and trim tables of winners",
    "export": "write winners and binaries to a bundle",
    "import": "merge a bundle into the store",
    "ls": "list kernels, with their winners and the targets that they have binaries for",
    "show": "show a kernel's searches, with each config's time or failure",
    "why": "say what made each kernel's latest miss, and which table chose for it",
    "verify": "check every entry of the store and its mounts",
    "prune": "remove entries by kernel, version, age or size",
    "doctor": "check the installation, the GPUs, the compiler, the store and the remote",
    "inspect": "show a stored config's resources, options and IR, or compare two",
    "report": "write a web page with plots of every stored search",
}
_WITHOUT_STORE = ("run", "doctor")
"""A program runs whatever is wrong with its store, and `doctor` says what is."""


def _parser(commands: Collection[str]) -> argparse.ArgumentParser:
    description = "A disk-caching autotuner for Triton GPU kernels."
    parser = argparse.ArgumentParser(prog="cachetune", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cachetune {__version__}")
    output.add_store(parser, default=None)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands:
        module = importlib.import_module(f"cachetune.tools.cli.{'import_' if name == 'import' else name}")
        summary = COMMANDS[name]
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        output.add_store(subparser)
        module.add_arguments(subparser)
        subparser.set_defaults(handler=module.run, needs_store=name not in _WITHOUT_STORE)
    return parser


def _check_store(args: argparse.Namespace) -> None:
    if args.dir is None and not args.needs_store:
        return
    folder = settings.current().dir
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if os.path.isdir(nearest):
        return
    named = f"the store {folder}" if args.dir is None else f"--dir {args.dir}"
    if nearest != folder:
        raise ValueError(f"{named} is not writable, because {nearest} is a file")
    raise ValueError(f"{named} is a file; to read a bundle, name it in CACHETUNE_MOUNTS")


def _run(words: list[str]) -> int:
    try:
        args = _parser(words[:1] if words and words[0] in COMMANDS else COMMANDS).parse_args(words)
        with settings.configure(**({} if args.dir is None else {"dir": args.dir})):
            _check_store(args)
            return int(args.handler(args))
    finally:
        sys.stdout.flush()


def _drop_unwritable_output() -> None:
    """Python would try to write it again at exit, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 0 for success, 1 for a failure and 130 after Ctrl-C. Bad usage exits with 2."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before the process began
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        return 128 + signal.SIGPIPE
    except (CachetuneError, ValueError, OSError) as error:
        log.to_stderr(f"cachetune: error: {log.printable(' '.join(str(error).splitlines()))}\n")
        return 1
    except KeyboardInterrupt:
        log.to_stderr("cachetune: interrupted\n")
        return 128 + signal.SIGINT
    finally:
        _drop_unwritable_output()
