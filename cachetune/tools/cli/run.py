"""`cachetune run`. The program replaces this process, so signals and exit codes are its own."""

import argparse
import json
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from cachetune.core import log, origin, settings
from cachetune.tools.cli import attach
from cachetune.tools.manifest.manifest import Appender


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Dumps and profiles are completed when a process exits normally, and not by a child that was only "
        "forked. While calls are recorded, a seed adds a few lines and a learning rate none, unless "
        "triton.heuristics lies below the tuner."
    )
    parser.usage = "%(prog)s [options] (script.py | -m module | command) [args ...]"
    add = parser.add_argument
    add("--record", metavar="FILE", help="add each distinct call of a kernel to this manifest")
    add("--record-contents", action="store_true", help="record integer tensors' data too, for `tune`")
    add("--verify", action="store_true", help="reject configs whose outputs differ from the others'")
    add("--mode", help="what a miss does: tune, background, frozen, strict or sealed")
    add("--search", help=f"the strategy of tuners that name none: {', '.join(settings.SEARCHES)}")
    add("--prepare", metavar="FILE", help="start this manifest's compiles while the program loads")
    add("--no-jit", action="store_true", help="leave kernels that have no tuner to Triton")
    add("--dump", metavar="DIR", help="write the IR of each launched kernel here")
    add("--profile", metavar="PATH", help="profile with Proton, and write the result here")
    add("--profile-mode", metavar="MODE", help="the `mode` of `cachetune.profile`")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, help="a script, or a command such as torchrun")


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.program]
    words: list[str] = args.program[args.program[:1] == ["--"] :]
    if not words:
        raise ValueError("nothing to run: give a script, -m with a module, or a command")
    first = words[0]
    is_here = os.path.isfile(first) or os.path.isfile(os.path.join(first, "__main__.py"))
    search = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if not first.endswith(".py") and (executable := shutil.which(first, path=search)):
        return [executable, *words[1:]]
    if is_here or first.endswith(".py") or first == "-":
        return [sys.executable, *words]
    raise ValueError(f"{first!r} is neither a script nor a command")


def _environment(args: argparse.Namespace) -> dict[str, str]:
    if args.record_contents and args.record is None:
        raise ValueError("--record-contents needs --record")
    if args.profile_mode and args.profile is None:
        raise ValueError("--profile-mode needs --profile")
    with settings.configure(mode=args.mode, search=args.search, prepare=args.prepare):
        now = settings.current()
    if args.record is not None:
        Appender(args.record)  # fails now, not in each rank
    paths = {name: getattr(args, name) for name in ("record", "dump", "profile")}
    options = {name: os.path.abspath(path) for name, path in paths.items() if path is not None}
    search = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    options.update(contents=args.record_contents, profile_mode=args.profile_mode)
    variables = {
        attach.VARIABLE: json.dumps(options),
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
        "CACHETUNE_DIR": (args.dir or os.environ.get("CACHETUNE_DIR")) and str(now.dir),
        "CACHETUNE_MOUNTS": os.pathsep.join(map(str, now.mounts)),
        "CACHETUNE_MODE": args.mode and now.mode,
        "CACHETUNE_SEARCH": args.search and now.search,
        "CACHETUNE_PREPARE": args.prepare and str(now.prepare),
        "CACHETUNE_VERIFY": args.verify and "1",
        "CACHETUNE_JIT": args.no_jit and "0",
    }
    given = {name: value for name, value in variables.items() if value}
    return {**os.environ, **origin.path_variables(), **given}


def run(args: argparse.Namespace) -> int:
    command, environment = _command(args), _environment(args)
    if strays := attach.unknown_variables():
        log.say(logging.WARNING, log.printable(f"no such setting: {', '.join(strays)}"))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, environment)
