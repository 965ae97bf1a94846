"""Finds the integers and pointers about which a kernel's general binaries assume nothing."""

import dataclasses
import fnmatch
from collections.abc import Hashable, Iterator, Mapping
from typing import Any


def _leaves(encoded: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A manifest's values, by names such as `n` and, in a tuple, `strides[0]`."""
    for name, value in encoded.items():
        match value:
            case {"tuple": list(items)} | {"namedtuple": [_, list(items)]}:
                yield from _leaves({f"{name}[{position}]": item for position, item in enumerate(items)})
            case _:
                yield name, value


def integers_in(encoded: Mapping[str, Any]) -> dict[str, int]:
    return {name: value for name, value in _leaves(encoded) if type(value) is int}


def parameter_of(name: str) -> str:
    return name.partition("[")[0]


def _values_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A line's arguments, with its defaults and what its heuristics gave, as its first config sees them."""
    return {**fields["arguments"], **fields["configs"][0]["values"]}


def integers_of(fields: Mapping[str, Any]) -> dict[str, int]:
    return integers_in(_values_of(fields))


def pointers_of(fields: Mapping[str, Any]) -> dict[str, bool]:
    """Whether each is aligned."""
    found = {}
    for name, value in _leaves(_values_of(fields)):
        match value:
            case {"tensor": {"align": align}} | {"reinterpret": [{"tensor": {"align": align}}, _]}:
                found[name] = align == 0
    return found


@dataclasses.dataclass
class _Seen:
    first: dict[str, int] = dataclasses.field(default_factory=dict)
    varied: set[str] = dataclasses.field(default_factory=set)


def _identity(kernel: Mapping[str, Any]) -> Hashable:
    """Without the source, whose digest differs in the first release's lines."""
    return str(kernel.get("module")), str(kernel.get("attribute"))


class Variation:
    """Which integers and alignments differ between a kernel's calls. A `kernel` is that field of a line."""

    def __init__(self) -> None:
        self._kernels: dict[Hashable, _Seen] = {}

    def _seen(self, kernel: Mapping[str, Any]) -> _Seen:
        return self._kernels.setdefault(_identity(kernel), _Seen())

    def newly_varied(self, kernel: Mapping[str, Any], values: Mapping[str, int]) -> set[str]:
        seen = self._seen(kernel)
        return {name for name, value in values.items() if seen.first.get(name, value) != value} - seen.varied

    def add(self, fields: Mapping[str, Any]) -> None:
        seen, values = self._seen(fields["kernel"]), {**integers_of(fields), **pointers_of(fields)}
        seen.varied |= self.newly_varied(fields["kernel"], values)
        seen.first = {**values, **seen.first}

    def varied(self, kernel: Mapping[str, Any]) -> set[str]:
        return self._seen(kernel).varied


def named(pattern: str, fields: Mapping[str, Any]) -> list[str]:
    """Those of a line's integers and pointers that fit `[KERNEL.]ARGUMENT`. No wildcard fits a pointer."""
    kernel, _, argument = pattern.rpartition(".")
    if not fnmatch.fnmatchcase(fields["name"], kernel or "*"):
        return []
    integers = integers_of(fields)
    return [
        name
        for name in (*integers, *pointers_of(fields))
        if argument in (name, parameter_of(name))
        or (name in integers and fnmatch.fnmatchcase(parameter_of(name), argument))
    ]
