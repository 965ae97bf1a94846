"""Shallow copies of every place in the process that can hold a reference, to put back those that need it."""

import collections
import contextlib
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

LARGEST = 2**16
"""A longer container is data, and is not copied."""
DEPTH = 3
"""How deep the containers of one object lie, as from an optimizer's groups to one group's parameters."""

_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_ALWAYS_COPIED: tuple[type, ...] = (
    *_CONTAINERS,
    collections.defaultdict,
    collections.Counter,
    types.CellType,
)
_LRU_CACHE = type(functools.lru_cache(len))
_UNSET = object()

Groups = Sequence[tuple[type, list[Any]]]
"""Objects by their type."""
Copy = dict[Any, Any] | list[Any]


def _base_of(kind: type) -> Any:
    """The built-in container that it derives from, whose methods run none of the program's code."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def _fields_of(kind: type) -> list[Any]:
    """The descriptors of what an instance holds outside its `__dict__`."""
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _read_fields(fields: list[Any], owner: object) -> Copy:
    found = {}
    for field in fields:
        try:
            found[field] = field.__get__(owner)
        except (AttributeError, ValueError):  # it is unset
            continue
    return found


def _copier(kind: type) -> Callable[[Any], Copy]:
    base = _base_of(kind)
    if base is None:
        return functools.partial(_read_fields, _fields_of(kind))
    if kind is dict or kind is list:
        return kind.copy
    if issubclass(base, dict):
        return lambda mapping: dict(base.items(mapping))
    return lambda items: list(base.__iter__(items))


def _values(copy: Copy) -> Iterable[Any]:
    return copy.values() if isinstance(copy, dict) else copy


def _are_same(now: Copy, before: Copy) -> bool:
    return len(now) == len(before) and all(
        map(operator.is_, [*now, *_values(now)], [*before, *_values(before)])
    )


def _writers(holder: Any) -> tuple[Callable[[Any, Any], object], Callable[[Any], object]]:
    """What sets and what deletes an entry. Python caches what a class holds, so its dict goes by it."""
    base = _base_of(type(holder))
    if base is None:
        return (lambda field, value: field.__set__(holder, value)), (lambda field: field.__delete__(holder))
    may_be_a_class = type(holder) is dict and "__module__" in holder and "__doc__" in holder
    for owner in gc.get_referrers(holder) if may_be_a_class else ():
        if issubclass(type(owner), type):
            return functools.partial(type.__setattr__, owner), functools.partial(type.__delattr__, owner)
    return functools.partial(base.__setitem__, holder), functools.partial(base.__delitem__, holder)


def _write_back(holder: Any, now: Copy, before: Copy) -> None:
    """A mapping is never empty in between, as it may be a module's globals."""
    if isinstance(before, dict) and isinstance(now, dict):
        write, delete = _writers(holder)
        for key in now.keys() - before.keys():
            delete(key)
        for key, value in before.items():
            if now.get(key, _UNSET) is not value:
                write(key, value)
        return
    base = _base_of(type(holder))
    base.clear(holder)
    refill = set.update if base is set else base.extend
    refill(holder, before)


def namespaces(instances: Iterable[object]) -> Iterator[dict[str, Any]]:
    """Their `__dict__`s, which Python makes only when it is asked."""
    for instance in instances:
        with contextlib.suppress(Exception):  # it has none, or is a proxy that fails
            found = object.__getattribute__(instance, "__dict__")
            if type(found) is dict:
                yield found


def _untracked_dicts(owners: Iterable[object]) -> list[dict[Any, Any]]:
    """The collector leaves out a dict of numbers and text alone, and so an empty cache."""
    return [each for each in gc.get_referents(*owners) if type(each) is dict and not gc.is_tracked(each)]


class Holders:
    """`objects` are all that the collector knows of. Of `instances` the attributes are copied too."""

    def __init__(self, objects: Groups, instances: Groups) -> None:
        def of_type(wanted: type) -> list[Any]:
            return next((found for kind, found in objects if kind is wanted), [])

        self._copies: dict[int, tuple[Any, Copy]] = {}
        self._caches, self._functions = of_type(_LRU_CACHE), of_type(types.FunctionType)
        for kind in _ALWAYS_COPIED:
            self._copy(kind, of_type(kind))
        for kind, found in instances:
            self._copy(dict, namespaces(found))
            if _base_of(kind) or _fields_of(kind):
                self._copy(kind, found)
        self._copy(
            dict, _untracked_dicts([*self._functions, *(holder for holder, _ in self._copies.values())])
        )
        for inner in gc.get_referents(*self._caches):  # its dict must agree with a list that is hidden
            self._copies.pop(id(inner), None)

    def _copy(self, kind: type, holders: Iterable[Any]) -> None:
        copy, base = _copier(kind), _base_of(kind)
        for holder in holders:
            try:
                if base is None or base.__len__(holder) <= LARGEST:
                    self._copies[id(holder)] = (holder, copy(holder))
            except (RuntimeError, KeyError):  # another thread is changing it
                continue

    def __contains__(self, holder: object) -> bool:
        return id(holder) in self._copies

    def put_back(self, holders: Iterable[Any]) -> None:
        """With the containers that they held."""
        level = {id(holder) for holder in holders}
        for _ in range(DEPTH + 1):
            found = [self._copies[each] for each in level if each in self._copies]
            for holder, before in found:
                now = _copier(type(holder))(holder)
                if not _are_same(now, before):
                    _write_back(holder, now, before)
            level = {id(inner) for _, before in found for inner in _values(before)}

    def _holding(self, wanted: set[int]) -> list[Any]:
        holders = (holder for holder, _ in self._copies.values())
        return [holder for holder in holders if not wanted.isdisjoint(map(id, gc.get_referents(holder)))]

    def _with_owners(self, holders: list[Any]) -> list[Any]:
        """Also the namespaces and closures that they lie in, where a flag or a length may describe them."""
        found, level = list(holders), holders
        for _ in range(DEPTH):
            inner = {id(each) for each in level if not (type(each) is dict and "__name__" in each)}
            level = self._holding(inner) if inner else []
            found += level
        cells = {id(each) for each in found if type(each) is types.CellType}
        closures = filter(None, (function.__closure__ for function in self._functions if cells))
        return found + [
            cell for closure in closures if not cells.isdisjoint(map(id, closure)) for cell in closure
        ]

    def let_go_of(self, unwanted: set[int]) -> None:
        """Put back each place that now holds an object with one of these ids."""
        self.put_back(self._with_owners(self._holding(unwanted)))
        for attributes in gc.get_referents(*self._functions):
            if type(attributes) is dict and id(attributes) in unwanted:  # the function had none before
                attributes.clear()
        for cache in self._caches:
            parts = [cache, *(inner for inner in gc.get_referents(cache) if type(inner) is dict)]
            if not unwanted.isdisjoint(map(id, gc.get_referents(*parts))):
                cache.cache_clear()
