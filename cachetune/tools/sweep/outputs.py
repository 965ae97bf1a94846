"""What a swept function computes, for `verify`. No config may pass on what an earlier one left in memory."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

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


class _Filling(torch.overrides.TorchFunctionMode):
    """Torch hands out the block that held the last config's result again."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = function(*args, **(kwargs or {}))
        if function in _UNINITIALISED:
            made.untyped_storage().fill_(0xFF if made.is_floating_point() else 0)  # NaN in most formats
        return made


class Written:
    """The memory that the function's kernels write and that outlives a call, with its first contents."""

    def __init__(self) -> None:
        self._first: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._views: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()
        self._is_noting = False

    def listen(self, event: events.Event) -> None:
        if not (self._is_noting and isinstance(event, Launched)):
            return
        for name in event.program.binary.access.writes:
            for tensor in arguments.tensors_in(event.values.get(name)):
                storage = tensor.untyped_storage()
                if storage not in self._first:
                    self._first[storage], self._views[storage] = storage.clone(), tensor.dtype

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Around a call whose outputs count, or that may be the first to write something."""
        for storage, first in list(self._first.items()):
            if storage.nbytes() == first.nbytes():
                storage.copy_(first)
        self._is_noting = True
        try:
            with _Filling():
                yield
        finally:
            self._is_noting = False

    def outputs(self, result: object) -> Outputs:
        """What the function returned or, if that holds no tensor, the memory that it wrote."""
        found = named(result)
        for place, (storage, dtype) in enumerate([] if found else list(self._views.items())):
            found[f"written[{place}]"] = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        if not found:
            raise ValueError("verify has nothing to compare: run(config) must return its tensors")
        return found
