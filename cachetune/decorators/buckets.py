"""Buckets, which let nearby sizes share a winner."""

import bisect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

Bucket = str | int | Sequence[int] | Callable[[Any], Any]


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
