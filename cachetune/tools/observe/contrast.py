"""Splits the descriptions of several rows into what all of them share and what tells each apart."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cachetune.core import Key
from cachetune.core.keys import VALUE_PREFIX
from cachetune.store import versions
from cachetune.store.tables import entry as entries

Terms = Mapping[str, str]
"""Texts by name. Key values start with `VALUE_PREFIX`, and dtypes with `_DTYPE_PREFIX`."""

_DTYPE_PREFIX = "dtype."


class Contrast(NamedTuple):
    shared: str
    own: list[str]
    """For each row. Rows that are alike in everything have none."""


def values(pairs: Iterable[tuple[str, object]]) -> dict[str, str]:
    return {VALUE_PREFIX + name: str(value) for name, value in pairs}


def dtypes(pairs: Iterable[tuple[str, object]]) -> dict[str, str]:
    return {_DTYPE_PREFIX + name: str(kind) for name, kind in pairs}


def facts(**texts: str) -> dict[str, str]:
    return {name: text for name, text in texts.items() if text}


def version_of(key: Key) -> dict[str, str]:
    source = versions.source_of(key)[: versions.SHOWN_LENGTH]
    others = {name: key.parts.get(name, "") for name in ("toolchain", "environment")}
    return facts(source=source and f"source {source}", **others)


def setting_of(key: Key) -> dict[str, str]:
    """All of a winner's key but its kernel and its values."""
    machine = {name: key.parts.get(name, "") for name in ("gpu", "device", "options")}
    return facts(**machine) | version_of(key) | dtypes(entries.dtypes_of(key))


def _text(terms: Terms, names: Iterable[str]) -> str:
    """Such as `K=128, V=64; H100; bf16: q, k; no h0`."""
    assigned, others, absent = [], [], []
    by_dtype: dict[str, list[str]] = {}
    for name in names:
        own_name = name.split(".", 1)[-1]
        if name not in terms:
            absent.append(own_name)
        elif name.startswith(VALUE_PREFIX):
            assigned.append(f"{own_name}={terms[name]}")
        elif name.startswith(_DTYPE_PREFIX):
            by_dtype.setdefault(terms[name] and f"{terms[name]}: ", []).append(own_name)
        else:
            others.append(terms[name])
    typed = [kind + ", ".join(arguments) for kind, arguments in by_dtype.items()]
    lacking = [f"no {', '.join(absent)}"] if absent else []
    return "; ".join(filter(None, [", ".join(assigned), *others, *typed, *lacking]))


def of(rows: Sequence[Terms]) -> Contrast:
    names = dict.fromkeys(name for row in rows for name in row)
    varying = [name for name in names if len({row.get(name) for row in rows}) > 1]
    shared = [name for name in names if name not in varying]
    return Contrast(_text(rows[0], shared) if rows else "", [_text(row, varying) for row in rows])
