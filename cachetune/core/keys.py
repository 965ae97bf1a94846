"""Keys: named parts, kept by name so that a miss can be explained, and their digest.

Every key has the kernel's source, the toolchain and the variables that change code. A binary's adds the
target, signature, constants, alignment, compile options and the name that `repr` gives. A winner's adds the
GPU's name, architecture and SM count, the key values, the dtypes and the call's options. Within a stored
winner, each decision also has a digest of the candidates and of the strategy.
"""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

VALUE_PREFIX = "key."
"""Starts the names of those parts of a winner's key that hold the call's key values."""

NAMELESS = "nameless"
"""A part of a generated kernel's binary's key: a digest of the source without the kernel's name."""

_VERSION_PARTS = frozenset({"source", "toolchain", "environment"})

Shape = tuple[tuple[str, str | None], ...]

_MARKS = {"tt.divisibility": "div", "tt.pointer_range": "range"}
"""Short names for what a binary assumes of an argument."""

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def digest_of(value: object) -> str:
    """SHA-256 hex digest of anything that JSON can hold."""
    return hashlib.sha256(_ENCODER.encode(value).encode()).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Key:
    """Identifies a winner or a binary.

    Both have the parts `kernel` (the function's name), `source`, `toolchain` and `environment`.
    A winner adds `gpu`, `device`, `dtypes`, `options` and one `key.<name>` per key value. A binary adds
    `target`, `signature`, `constants`, `attributes` and `options`. With `NAMELESS`, the parts `kernel` and
    `source` only say whose compile made the binary.
    """

    parts: Mapping[str, str]
    find_former: Callable[[], "Former | None"] | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def former(self) -> "Former | None":
        """What the first release stored the same thing under, if that can be trusted. Ask after a miss."""
        return None if self.find_former is None else self.find_former()

    @functools.cached_property
    def digest(self) -> str:
        left_out = ("kernel", "source") if NAMELESS in self.parts else ()
        return digest_of({name: text for name, text in self.parts.items() if name not in left_out})

    @functools.cached_property
    def family(self) -> str:
        """The digest shared by keys that differ in their key values alone."""
        return digest_of(self.common)

    @property
    def common(self) -> dict[str, str]:
        """The parts that are no key values."""
        return {name: text for name, text in self.parts.items() if not name.startswith(VALUE_PREFIX)}

    @functools.cached_property
    def shape(self) -> Shape:
        """The key values by name, with `None` for sizes. Keys at a finite distance have one shape."""
        return tuple(
            [(name, None if text.isdecimal() else text) for name, text in sorted(self.values.items())]
        )

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple([int(self.parts[VALUE_PREFIX + name]) for name, text in self.shape if text is None])

    @property
    def kernel(self) -> str:
        return self.parts["kernel"]

    @property
    def values(self) -> dict[str, str]:
        """The key values as text, by argument name."""
        names = [name for name in self.parts if name.startswith(VALUE_PREFIX)]
        return {name.removeprefix(VALUE_PREFIX): self.parts[name] for name in names}

    def differences(self, other: "Key") -> list[str]:
        """Names of the parts in which two keys differ."""
        names = (self.parts.keys() | other.parts.keys()) - {NAMELESS}
        return sorted(name for name in names if self.parts.get(name) != other.parts.get(name))

    def distance(self, other: "Key") -> float:
        """How far apart two keys' values are: summed doublings, or infinity if a non-size differs."""
        total = 0.0
        for name in self.differences(other):
            ours, theirs = self.parts.get(name, ""), other.parts.get(name, "")
            if not (name.startswith(VALUE_PREFIX) and ours.isdecimal() and theirs.isdecimal()):
                return math.inf
            total += abs(math.log2(int(ours) + 1) - math.log2(int(theirs) + 1))
        return total

    def is_version_of(self, other: "Key") -> bool:
        return _VERSION_PARTS.issuperset(self.differences(other))

    def unlikeness(self, other: "Key") -> tuple[bool, bool, bool, float, int]:
        """Ranks other keys by how well their winners should suit this one."""
        differing = self.differences(other)
        values = {name: text for name, text in other.parts.items() if name.startswith(VALUE_PREFIX)}
        distance = self.distance(Key(self.common | values))
        return "gpu" in differing, "dtypes" in differing, "options" in differing, distance, len(differing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.parts,)


@dataclasses.dataclass(frozen=True)
class Former:
    key: Key
    renames: Callable[[], Mapping[str, str]] = dict
    """Gives today's text for those names of configs and digests in its records that have changed."""
    accepts: Callable[[Mapping[str, str]], bool] | None = None
    """Where the key alone cannot be trusted, says whether a binary with these stages is the right one."""

    def restated(self, other: Key, key: Key) -> Key:
        """`other` is a key of the first release. Gives `key`, changed as `other` differs from this one."""
        differing = self.key.differences(other)
        kept = {name: text for name, text in key.parts.items() if name not in differing}
        return Key(kept | {name: other.parts[name] for name in differing if name in other.parts})


def short_mark(mark: str, size: object) -> str:
    """Such as `div16`, from `tt.divisibility` and 16."""
    return f"{_MARKS.get(mark, mark.removeprefix('tt.'))}{size}"


def _attribute_terms(text: str) -> Iterator[str]:
    """Such as `n:div16`, from `n=[['tt.divisibility', 16]]`."""
    for name, attributes in re.findall(r"([^\s,=]+)=(\[\[.*?\]\]|[^,]*)", text):
        marks = re.findall(r"(tt\.\w+)', (\d+)", attributes) or [(attributes, "")]
        yield from (f"{name}:{short_mark(mark, size)}" for mark, size in marks)


def _terms(key: Key) -> list[str]:
    terms = []
    for part, text in key.parts.items():
        if part in ("source", "ir"):
            terms.append(f"{part} {text[:8]}")
        elif part == "attributes":
            terms += _attribute_terms(text)
        elif part != NAMELESS:
            terms += filter(None, text.split(", "))
    return terms


def distinctions(shown: Mapping[Key, Hashable]) -> dict[Key, str]:
    """Given what a listing shows of each key, what tells it from the keys that look the same there."""
    groups: dict[Hashable, dict[Key, list[str]]] = {}
    for key, row in shown.items():
        groups.setdefault(row, {})[key] = _terms(key)
    found: dict[Key, str] = {}
    for group in groups.values():
        shared = set.intersection(*map(set, group.values()))
        for key, terms in group.items():
            found[key] = ", ".join(term for term in terms if term not in shared)
    return found


def with_distinction(text: str, distinction: str) -> str:
    return f"{text} [{distinction}]".lstrip() if distinction else text
