"""Short file names that tell a folder's variants apart."""

import collections
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cachetune.tools.observe.usage import VariantFacts

_LONGEST = 120


def path_part(text: str) -> str:
    """`text` as one harmless part of a path. Where it had to change, a hash keeps it distinct."""
    plain = re.sub(r"^[.-]|[^A-Za-z0-9_.,=+-]", "_", text)[:_LONGEST]
    if plain == text and text not in ("", "index.tsv", "naming.md"):
        return text
    return f"{plain}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"


def abbreviations(names: Iterable[str]) -> dict[str, str]:
    """Each name's initials, or the whole name where another has the same."""
    initials = {
        name: name if len(name) <= 3 else "".join(re.findall(r"(?<![A-Za-z])[A-Za-z]|\d", name)).upper()
        for name in sorted(set(names))
    }
    uses = collections.Counter(initials.values())
    return {name: short if uses[short] == 1 else name for name, short in initials.items()}


def _varying(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({repr(table.get(name)) for table in tables}) > 1]


def varying_constexprs(variants: Sequence[VariantFacts]) -> list[str]:
    return _varying([variant.constexprs for variant in variants])


def _word(value: Any) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", str(value)).strip("-")[:24]


def _setting(short: str, value: Any) -> str:
    plain = type(value) in (int, bool) and value >= 0 and not short[-1:].isdigit()
    return f"{short}{int(value)}" if plain else f"{short}={value if type(value) is int else _word(value)}"


def _by_dtype(group: Sequence[VariantFacts]) -> list[list[str]]:
    types = [{name: kind for name, kind in v.signature.items() if kind != "constexpr"} for v in group]
    names = [name for name in _varying(types) if len({repr(t[name]) for t in types if name in t}) > 1]
    return [list(dict.fromkeys(_word(table[name]) for name in names if name in table)) for table in types]


def _by_specialization(group: Sequence[VariantFacts]) -> list[list[str]]:
    tables = [variant.specializations for variant in group]
    return [[f"{_word(n)}-{_word(table.get(n, 'any'))}" for n in _varying(tables)] for table in tables]


def _by_hash(group: Sequence[VariantFacts]) -> list[list[str]]:
    length = 8
    while len({variant.cache_hash[:length] for variant in group}) < len({v.cache_hash for v in group}):
        length += 4
    return [[variant.cache_hash[:length]] for variant in group]


def file_names(variants: Sequence[VariantFacts], short: Mapping[str, str]) -> dict[str, str]:
    """By hash, a distinct name for each variant of one folder. `short` abbreviates the constexprs."""
    varying, names = varying_constexprs(variants), {}
    for variant in variants:
        settings = [_setting(short[n], variant.constexprs[n]) for n in varying if n in variant.constexprs]
        names[variant.cache_hash] = "_".join([*settings, f"w{variant.num_warps}", f"s{variant.num_stages}"])
    for tie_break in (_by_dtype, _by_specialization, _by_hash):
        groups = collections.defaultdict(list)
        for variant in variants:
            groups[names[variant.cache_hash]].append(variant)
        for name, group in groups.items():
            if len(group) > 1:
                for variant, extra in zip(group, tie_break(group), strict=True):
                    names[variant.cache_hash] = "_".join([name, *extra])
    return {digest: path_part(name) for digest, name in names.items()}
