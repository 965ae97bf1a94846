"""Finds the integers about which a kernel's general binaries assume nothing."""

import dataclasses
import fnmatch
from collections.abc import Hashable, Iterator, Mapping
from typing import Any


def integers_in(encoded: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Those of a manifest's values, by names such as `n` and, in a tuple, `strides[0]`."""
    for name, value in encoded.items():
        match value:
            case int() if not isinstance(value, bool):
                yield name, value
            case {"tuple": list(items)} | {"namedtuple": [_, list(items)]}:
                yield from integers_in({f"{name}[{position}]": item for position, item in enumerate(items)})


def parameter_of(name: str) -> str:
    return name.partition("[")[0]


def integers_of(fields: Mapping[str, Any]) -> dict[str, int]:
    """A line's integers, with its defaults and what its heuristics gave, as its first config sees them."""
    return dict(integers_in({**fields["arguments"], **fields["configs"][0]["values"]}))


@dataclasses.dataclass
class _Seen:
    first: dict[str, int] = dataclasses.field(default_factory=dict)
    varied: set[str] = dataclasses.field(default_factory=set)


def _identity(kernel: Mapping[str, Any]) -> Hashable:
    return str(kernel.get("module")), str(kernel.get("attribute")), kernel["source"]


class Variation:
    """Which integers differ between calls of one kernel. A `kernel` is that field of a line."""

    def __init__(self) -> None:
        self._kernels: dict[Hashable, _Seen] = {}

    def _seen(self, kernel: Mapping[str, Any]) -> _Seen:
        return self._kernels.setdefault(_identity(kernel), _Seen())

    def newly_varied(self, kernel: Mapping[str, Any], integers: Mapping[str, int]) -> set[str]:
        seen = self._seen(kernel)
        return {
            name for name, value in integers.items() if seen.first.get(name, value) != value
        } - seen.varied

    def add(self, fields: Mapping[str, Any]) -> None:
        seen, integers = self._seen(fields["kernel"]), integers_of(fields)
        seen.varied |= self.newly_varied(fields["kernel"], integers)
        seen.first = {**integers, **seen.first}

    def varied(self, kernel: Mapping[str, Any]) -> set[str]:
        return self._seen(kernel).varied


def named(pattern: str, fields: Mapping[str, Any]) -> list[str]:
    """Those of a line's integers that fit `[KERNEL.]ARGUMENT`."""
    kernel, _, argument = pattern.rpartition(".")
    if not fnmatch.fnmatchcase(fields["name"], kernel or "*"):
        return []
    names = integers_of(fields)
    return [name for name in names if name == argument or fnmatch.fnmatchcase(parameter_of(name), argument)]
