from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

from cachetune.core.guards import Guard
from cachetune.runtime.dispatch.dispatcher import OnMiss

@final
class Function:
    def __new__(cls, handle: int, threads: int, shared: int, device: int, layout: bytes, /) -> Function: ...
    def launch(self, grid: Sequence[int], stream: object, values: tuple[object, ...], /) -> bool: ...

@final
class Bound:
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

@final
class Dispatcher:
    def __new__(
        cls,
        on_miss: OnMiss,
        key_text: Callable[[Any, bool], str | None],
        published: dict[str, Any],
        names: tuple[str, ...],
        roles: bytes,
        positional: bytes,
        defaults: Mapping[str, object],
        /,
    ) -> Dispatcher: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def bind(self, grid: object, /) -> Bound: ...
    def reset(self, guards: tuple[Guard, ...], /) -> None: ...

def connect(
    driver_functions: Sequence[int],
    stream_function: int,
    tensor_functions: Sequence[int],
    tensor_offset: int,
    tensor_types: tuple[type, ...],
    stream_of: Callable[[int], int],
    grid_limits: Sequence[int],
    /,
) -> None: ...
def disconnect() -> None: ...
def direct_launches() -> int: ...
