"""Lays out the facts of stored configs for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cachetune.core.keys import with_distinction
from cachetune.core.log import columns
from cachetune.store import versions
from cachetune.tools.observe.inspection.catalog import ID_LENGTH

Facts = Mapping[str, Any]

_SECTIONS = ("resources", "options", "specialization")


def _shown(name: str, value: Any) -> str:
    if name == "occupancy":
        return f"{value:.0%}"
    if isinstance(value, list):
        return ", ".join("=".join(map(str, item)) if isinstance(item, list) else str(item) for item in value)
    return str(value)


def _note(entry: Facts) -> str:
    if entry["failure"]:
        return f"failed: {entry['failure']['kind']}"
    return f"won {entry['wins']}" if entry["wins"] else ""


def listing(entries: Sequence[Facts]) -> list[str]:
    """With their versions, if a kernel has several."""
    rows = [("ID", "KERNEL", "VERSION", "TARGET", "RESULT", "CONFIG")]
    for entry in entries:
        config = with_distinction(entry["config"], entry["variant"])
        about = (entry["id"][:ID_LENGTH], entry["kernel"], versions.label(entry))
        rows.append((*about, entry["target"] or "-", _note(entry), config))
    has_several = len({row[1:3] for row in rows}) > len({row[1] for row in rows})
    return columns(rows if has_several else [(*row[:2], *row[3:]) for row in rows])


def _heading(entry: Facts) -> Iterator[str]:
    yield f"{entry['id'][:ID_LENGTH]}  {entry['kernel']}  {entry['target'] or 'no binary'}  {entry['config']}"
    yield f"  version: {versions.label(entry)}"
    if failure := entry["failure"]:
        yield from (f"  {line}" for line in f"{failure['kind']}: {failure['reason']}".splitlines())


def _times(entry: Facts) -> dict[str, str]:
    times = {}
    for search in entry["searches"]:
        where = ", ".join([str(search["gpu"]), *(f"{name}={value}" for name, value in search["key"].items())])
        time = "not timed" if search["ms"] is None else f"{1e3 * search['ms']:.2f} us"
        times[where] = search["failure"] or time + (" (winner)" if search["won"] else "")
    return dict(sorted(times.items(), key=lambda item: (len(item[0]), item[0])))


def _sections(entry: Facts) -> dict[str, dict[str, str]]:
    sections = {"times": _times(entry)}
    for title in _SECTIONS:
        sections[title] = {name: _shown(name, value) for name, value in entry[title].items()}
    return sections


def description(entry: Facts) -> Iterator[str]:
    yield from _heading(entry)
    for title, values in _sections(entry).items():
        if values:
            yield from ("", title.capitalize(), *columns(list(values.items()), "  "))
    if entry["stages"]:
        yield from ("", f"Stages, for --stage: {', '.join(entry['stages'])}")


def comparison(first: Facts, second: Facts) -> Iterator[str]:
    """All times and resources side by side, and of the rest only what differs."""
    yield from (*_heading(first), *_heading(second))
    for (title, ours), theirs in zip(_sections(first).items(), _sections(second).values(), strict=True):
        rows = [
            (name, ours.get(name, "-"), "->", theirs.get(name, "-"))
            for name in {**ours, **theirs}
            if title in ("times", "resources") or (ours and theirs and ours.get(name) != theirs.get(name))
        ]
        if rows:
            yield from ("", title.capitalize(), *columns(rows, "  "))
