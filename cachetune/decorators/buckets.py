"""Buckets, which let nearby sizes share a winner, and the warning for a size that needs them."""

import bisect
import collections
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cachetune.core import Key, log

Bucket = str | int | Sequence[int] | Callable[[Any], Any]

CHURN_LIMIT = 16
"""Searches for this many values of one unbucketed argument bring a warning."""


def _sized(name: str, round_up: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def bucket(value: Any) -> Any:
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"argument {name!r} is bucketed by size, so it must be an integer, not {value!r}")
        return round_up(int(value))

    return bucket


def _rule(name: str, bucket: Bucket) -> Callable[[Any], Any]:
    if callable(bucket):
        return bucket
    if bucket == "pow2":
        return _sized(name, lambda size: size if size < 1 else 1 << (size - 1).bit_length())
    if type(bucket) is int and bucket > 0:
        return _sized(name, lambda size: -(-size // bucket) * bucket)
    if isinstance(bucket, (list, tuple, range)) and bucket and all(type(edge) is int for edge in bucket):
        edges = sorted(set(bucket))
        tops = [*edges, edges[-1] + 1]
        return _sized(name, lambda size: tops[bisect.bisect_left(edges, size)])
    raise ValueError(
        f"buckets[{name!r}] must be 'pow2', a positive step, a list of edges or a function, not {bucket!r}"
    )


def parse(buckets: Mapping[str, Bucket] | None, key: Collection[str]) -> dict[str, Callable[[Any], Any]]:
    """For each bucketed argument, the function from its value to its bucket's."""
    if not isinstance(buckets or {}, Mapping):
        raise TypeError(f"buckets must be a dict from names in key to rules, not {buckets!r}")
    if strays := [name for name in buckets or {} if name not in key]:
        raise ValueError(f"buckets names {strays[0]!r}, which is not in key")
    return {name: _rule(name, bucket) for name, bucket in (buckets or {}).items()}


class ChurnWatch:
    def __init__(self, kernel: str, names: Collection[str]) -> None:
        self._kernel, self._names = kernel, names
        self._seen: dict[str, set[str]] = collections.defaultdict(set)

    def note(self, key: Key) -> None:
        """Count a search."""
        for name, text in key.values.items():
            if name in self._names:
                self._seen[name].add(text)
                if len(self._seen[name]) >= CHURN_LIMIT:
                    self._names = ()
                    log.once(
                        self,
                        f"{self._kernel} has been tuned for {CHURN_LIMIT} values of {name!r}, and each new "
                        f"one costs a search. Let nearby sizes share a winner with "
                        f"buckets={{{name!r}: 'pow2'}}",
                    )
