"""`cachetune table convert`."""

import argparse
import dataclasses
from pathlib import Path

from cachetune.core import names
from cachetune.store.tables import entry as entries, text
from cachetune.store.tables.entry import Entry, Value
from cachetune.tools.cli import output
from cachetune.tools.tables import foreign, moe_files


def _pair(given: str) -> tuple[str, Value]:
    name, equals, value = given.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, not {given!r}")
    return name, entries.value_of(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Triton's files give their fastest config without its time. fla's are for the GPU that their folder "
        "is named for, and their default_config serves every other key. Of two files with the same call, "
        "the newer Triton's counts, and then the newer file. A server's file keeps its other batch sizes. "
        "SGLang looks in configs/triton_3_6_0 and the like. The servers take the nearest batch size by its "
        "difference, and not by its ratio."
    )
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="a file, or a folder such as a Triton cache")
    add("-o", "--output", type=Path, required=True, help="the table, or the folder for a server's files")
    add("--to", choices=("table", *moe_files.SERVERS), default="table", help="what to write (default: table)")
    add("--gpu", default="", help="the GPU's name, for entries that have none")
    meaning = f"the table's name for the MoE layer (default: {moe_files.KERNEL} when read, any when written)"
    add("--name", help=meaning)
    meaning = "for a server's files: a value that the keys lack, such as E=8; may be repeated"
    add("--key", type=_pair, action="append", default=[], metavar="NAME=VALUE", help=meaning)
    add(
        "--batch", metavar="NAME", help="for a server's files: the key's name for the batch size (default: M)"
    )


def _write_table(args: argparse.Namespace, found: list[Entry], unmapped: list[str]) -> tuple[int, list[Path]]:
    is_input = any(args.output.resolve().is_relative_to(path.resolve()) for path in args.inputs)
    if unmapped and is_input and args.output.exists():
        raise ValueError(f"{args.output} is left as it is, since it is an input and something is not mapped")
    if args.name:
        found = [
            dataclasses.replace(e, kernel=args.name) if e.kernel == moe_files.KERNEL else e for e in found
        ]
    if found:
        text.write(args.output, found)
    return len(found), [args.output] * bool(found)


def _write_files(args: argparse.Namespace, found: list[Entry], unmapped: list[str]) -> tuple[int, list[Path]]:
    found = [entry for entry in found if not args.name or names.may_be_one(entry.kernel, args.name)]
    made = moe_files.files_for(
        sorted(found, key=text.order), args.to, gpu=args.gpu, given=dict(args.key), batch=args.batch
    )
    unmapped += made.unmapped
    lacking = {name for entry in found for name in moe_files.TILE if name not in dict(entry.config)}
    if made.configs and lacking:
        output.warn(f"the servers' kernel needs {', '.join(sorted(lacking))}, which some configs lack")
    texts = {
        args.output / name: moe_files.updated(args.output / name, new) for name, new in made.configs.items()
    }
    for path, content in texts.items():
        text.write_text(path, content)
    return sum(map(len, made.configs.values())), list(texts)


def run(args: argparse.Namespace) -> int:
    contents, replaced = foreign.read(args.inputs, gpu=args.gpu)
    unmapped = contents.faults
    write = _write_table if args.to == "table" else _write_files
    try:
        count, written = write(args, contents.entries, unmapped)
    finally:
        for reason in unmapped:
            output.warn(f"not mapped: {reason}")
    if not written:
        raise ValueError(f"{args.output} is not written: nothing could be mapped")
    anywhere = sum(not entry.gpu for entry in contents.entries)
    if anywhere and args.to == "table":
        output.warn(f"with no GPU named, {anywhere} of the entries serve on any. --gpu names one")
    if args.json:
        files = list(map(str, written))
        output.print_json({"entries": count, "replaced": replaced, "files": files, "unmapped": unmapped})
    else:
        parts = [f"wrote {output.counted(count, 'entry', 'entries')} to {args.output}"]
        parts += [f"left out {replaced} that newer ones replace"] * bool(replaced)
        parts += [f"could not map {len(unmapped)}"] * bool(unmapped)
        output.print_line(", ".join(parts))
    return int(bool(unmapped))
