"""What a swept function computes, for `verify`. No config may pass on what an earlier one left in memory."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from cachetune.core import events
from cachetune.runner.verification import Outputs
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Launched

_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


def named(result: object, name: str = "result") -> Outputs:
    """The tensors in what a function returned."""
    if isinstance(result, torch.Tensor):
        return {name: result.detach()}
    if isinstance(result, (tuple, list)):
        result = dict(enumerate(result))
    found: Outputs = {}
    for place, item in result.items() if isinstance(result, Mapping) else ():
        found |= named(item, f"{name}[{place!r}]")
    return found


def are_all_nan(found: Outputs) -> bool:
    """Such outputs would agree with each other, whatever the configs compute."""
    tensors = [tensor for tensor in found.values() if tensor.numel()]
    return bool(tensors) and all(each.is_floating_point() and each.isnan().all() for each in tensors)


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in named(value).values() if each.layout is torch.strided]


class Filling(torch.overrides.TorchFunctionMode):
    """Fills what is left uninitialised, as torch hands out the block that held the last result again."""

    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _UNINITIALISED and result.layout is torch.strided:
            if result.is_floating_point():
                result.untyped_storage().fill_(0xFF)  # NaN in most formats
            else:
                result.fill_(1)  # harmless as an index, and wrong for a counter
        self.made.update(set(_storages(result)).difference(_storages((args, kwargs))))
        return result


class _First(NamedTuple):
    contents: torch.UntypedStorage
    dtype: torch.dtype


class Written:
    """The memory that the function's kernels write and that outlives a call, with its first contents.

    What the function has made itself and does not return, such as packed weights, it may not write again.
    """

    def __init__(self) -> None:
        self._first: weakref.WeakKeyDictionary[Any, _First] = weakref.WeakKeyDictionary()
        self._filling = Filling()
        self._is_noting = False

    def listen(self, event: events.Event) -> None:
        if not (self._is_noting and isinstance(event, Launched)):
            return
        for name in event.program.binary.access.writes:
            for tensor in arguments.tensors_in(event.values.get(name)):
                storage = tensor.untyped_storage()
                if storage not in self._first:
                    self._first[storage] = _First(storage.clone(), tensor.dtype)

    def _restorable(self) -> list[tuple[Any, _First]]:
        return [pair for pair in list(self._first.items()) if pair[0] not in self._filling.made]

    def restore(self) -> None:
        for storage, first in self._restorable():
            if storage.nbytes() == first.contents.nbytes():
                storage.copy_(first.contents)

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Around a call whose outputs count, or that may be the first to write something."""
        self.restore()
        self._is_noting = True
        try:
            with self._filling:
                yield
        finally:
            self._is_noting = False

    def outputs(self, result: object) -> Outputs:
        """What the function returned or, if that holds no tensor, the memory that it wrote."""
        found = named(result)
        self._filling.made.difference_update(_storages(result))
        for place, (storage, first) in enumerate([] if found else self._restorable()):
            found[f"written[{place}]"] = torch.empty(0, dtype=first.dtype, device=storage.device).set_(
                storage
            )
        if not found:
            raise ValueError("verify has nothing to compare: run(config) must return its tensors")
        return found
