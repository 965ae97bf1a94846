"""Shallow copies of every place in the process that can hold a reference, to put back those that need it."""

import collections
import contextlib
import functools
import gc
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

LARGEST = 2**16
"""A longer container is data, and is not copied."""

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_COLLECTIONS = (list, set, collections.deque)
_LRU_CACHE = type(functools.lru_cache(len))
_UNSET = object()

ByType = Mapping[type, list[Any]]


def _fields_of(kind: type) -> list[Any]:
    """The descriptors of what an instance holds outside its `__dict__`."""
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _read(field: Any, owner: object) -> object:
    try:
        return field.__get__(owner)
    except (AttributeError, ValueError):
        return _UNSET


def namespaces(instances: Iterable[object]) -> Iterator[dict[str, Any]]:
    """Their `__dict__`s. Python makes one only when it is asked for, and none of their code runs."""
    for instance in instances:
        with contextlib.suppress(AttributeError, TypeError):
            yield object.__getattribute__(instance, "__dict__")


def _class_of(namespace: dict[str, Any]) -> type | None:
    owners = gc.get_referrers(namespace) if "__module__" in namespace and "__doc__" in namespace else ()
    return next((owner for owner in owners if issubclass(type(owner), type)), None)


def _put_back_attributes(kind: type, now: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    """Python caches what classes hold, so their dicts must not be written to."""
    for name in now.keys() - before.keys():
        type.__delattr__(kind, name)
    for name, value in before.items():
        if now.get(name, _UNSET) is not value:
            type.__setattr__(kind, name, value)


def _put_back_items(now: dict[Any, Any], before: Mapping[Any, Any]) -> None:
    """It is never empty in between, as it may be a module's globals."""
    for key in [key for key in now if key not in before]:
        del now[key]
    for key, value in before.items():
        now[key] = value


def _is_unchanged(now: Any, before: Any) -> bool:
    values = not isinstance(now, dict) or all(map(operator.is_, now.values(), before.values()))
    return len(now) == len(before) and values and all(map(operator.is_, now, before))


def _put_back(now: Any, before: Any) -> None:
    if not isinstance(now, dict):
        now.clear()
        now.update(before) if isinstance(now, set) else now.extend(before)
        return
    kind = _class_of(now)
    if kind is None:
        _put_back_items(now, before)
    else:
        _put_back_attributes(kind, now, before)


class Holders:
    """`objects` are all that the collector knows of. Only for `instances` are attributes copied too."""

    def __init__(self, objects: ByType, instances: ByType) -> None:
        self._caches = objects.get(_LRU_CACHE, [])
        containers = [each for kind in (*_MAPPINGS, *_COLLECTIONS) for each in objects.get(kind, ())]
        containers += [found for each in instances.values() for found in namespaces(each)]
        containers = [each for each in containers if len(each) <= LARGEST]
        cells = objects.get(types.CellType, [])
        # The collector leaves out a dict of numbers and text alone, and so an empty cache.
        containers += [
            each
            for each in gc.get_referents(*containers, *cells)
            if type(each) is dict and not gc.is_tracked(each)
        ]
        self._copies = {id(each): (each, each.copy()) for each in containers if len(each) <= LARGEST}
        for inner in gc.get_referents(*self._caches):  # its dict must agree with a list that is hidden
            self._copies.pop(id(inner), None)
        self._fields = [
            (field, owners, [_read(field, owner) for owner in owners])
            for kind, owners in {**instances, types.CellType: cells}.items()
            for field in _fields_of(kind)
        ]

    def __contains__(self, container: object) -> bool:
        return id(container) in self._copies

    def put_back(self, container: Any, depth: int = 0) -> None:
        """And, to this depth, the containers that it held."""
        if container not in self:
            return
        before = self._copies[id(container)][1]
        if not _is_unchanged(container, before):
            _put_back(container, before)
        for inner in (before.values() if isinstance(before, dict) else before) if depth else ():
            self.put_back(inner, depth - 1)

    def let_go_of(self, unwanted: set[int]) -> None:
        """Put back each place that now holds an object with one of these ids."""

        def holds(*owners: object) -> bool:
            return not unwanted.isdisjoint(map(id, gc.get_referents(*owners)))

        for container, _ in self._copies.values():
            if holds(container):
                self.put_back(container)
        for field, owners, values in self._fields:
            for owner, before in zip(owners, values, strict=True):
                if id(_read(field, owner)) in unwanted:
                    field.__delete__(owner) if before is _UNSET else field.__set__(owner, before)
        for cache in self._caches:
            if holds(cache, *[inner for inner in gc.get_referents(cache) if type(inner) is dict]):
                cache.cache_clear()
