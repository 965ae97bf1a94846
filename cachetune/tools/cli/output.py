"""Tables for people and JSON for scripts. Stored text never steers the terminal."""

import argparse
import dataclasses
import json
import math
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cachetune.core.log import columns, printable, to_stderr


def add_store(parser: argparse.ArgumentParser, default: object = argparse.SUPPRESS) -> None:
    meaning = "the store's folder (default: CACHETUNE_DIR, else ~/.cache/cachetune)"
    parser.add_argument("--dir", default=default, help=meaning)


def share(text: str) -> float:
    """From a percentage. A bare number could mean either."""
    found = re.fullmatch(r"([0-9]*\.?[0-9]+) *%|0", text.strip())
    if found is None:
        raise argparse.ArgumentTypeError(f"must be a percentage such as 3%, not {text!r}")
    return float(found[1] or 0) / 100


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def add_repeatable(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    parser.add_argument(flag, action="append", default=[], help=f"{meaning}; may be repeated")


def add_kernels(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    count = "+" if required else "*"
    parser.add_argument("kernels", nargs=count, metavar="KERNEL", help="a kernel's name or a shell pattern")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), indent=2))


def print_line(text: str) -> None:
    print(printable(text))


def warn(message: str) -> None:
    to_stderr(f"cachetune: {printable(message)}\n")


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in (header, *rows)]
    return columns(cells, indent)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """One line a row, never wrapped or cut, so that it can be searched."""
    print(*table_lines(header, rows, indent), sep="\n")


def terminal_width() -> int | None:
    """`None` where the output goes to a pipe or a file."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_wrapped(rows: Iterable[Sequence[str]], width: int, indent: int = 0) -> None:
    """A table whose cells go on in the next line where the width requires it. Nothing is cut."""
    from rich import console, table, text

    grid = table.Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(text.Text(printable(cell), overflow="fold") for cell in row))
    screen = console.Console()
    for line in screen.render_lines(grid, screen.options.update_width(width - indent)):
        print((" " * indent + "".join(segment.text for segment in line)).rstrip())


def size_text(size: float) -> str:
    power = min(4, int(math.log2(max(size, 1))) // 10)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def contents(winners: int, binaries: int) -> str:
    return f"{counted(winners, 'winner')} and {counted(binaries, 'binary', 'binaries')}"


def key_text(values: Mapping[str, str]) -> str | None:
    return ", ".join(f"{name}={text}" for name, text in values.items()) or None


def microseconds(ms: float | None) -> str | None:
    return None if ms is None else f"{ms * 1000:.1f}"
