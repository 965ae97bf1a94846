from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

from cachetune.core.guards import Guard
from cachetune.runtime.dispatch.routes import OnMiss
from cachetune.runtime.dispatch.values import Known

@final
class Function:
    def __new__(
        cls,
        handle: int,
        threads: int,
        shared: int,
        device: int,
        layout: bytes,
        /,
        *,
        maps: tuple[tuple[int, int, int, tuple[int, ...]], ...] = (),
        cluster: Sequence[int] = (1, 1, 1),
        dependent: bool = False,
        cooperative: bool = False,
        scratch: int = 0,
        allocate: Callable[[int, int, int], tuple[object, int]] | None = None,
    ) -> Function: ...
    def launch(self, grid: Sequence[int], stream: object, values: tuple[object, ...], /) -> bool: ...

@final
class Guards:
    def __new__(cls, guards: tuple[Guard, ...], /) -> Guards: ...
    def hold(self) -> bool: ...

@final
class Bound:
    @property
    def target(self) -> Any: ...
    @property
    def grid(self) -> Any: ...
    @property
    def has_dispatcher(self) -> bool: ...
    def __copy__(self) -> Bound: ...
    def __deepcopy__(self, memo: object, /) -> Bound: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

@final
class Dispatcher:
    def __new__(
        cls,
        on_miss: OnMiss,
        owner: object,
        plain: bool,
        names: tuple[str, ...],
        roles: bytes,
        positional: bytes,
        defaults: Mapping[str, object],
        /,
    ) -> Dispatcher: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def __copy__(self) -> Dispatcher: ...
    def __deepcopy__(self, memo: object, /) -> Dispatcher: ...
    def bind(self, grid: object, /) -> Bound: ...
    def rehearse(self, /, **kwargs: Any) -> Any: ...
    def reset(self, guards: tuple[Guard, ...], /) -> None: ...

def connect(
    driver_functions: bytes,
    stream_function: int,
    tensor_functions: Sequence[int],
    tensor_layout: Sequence[int],
    tensor_types: tuple[type, type],
    lacks_data: Callable[[Any], bool],
    stream_of: Callable[[int], int],
    known_types: tuple[dict[int, Known], Callable[[Any], Known]],
    known_objects: tuple[dict[int, Known], Callable[[Any], Known]],
    grid_limits: Sequence[int],
    /,
) -> None: ...
def disconnect() -> None: ...
def launches() -> tuple[int, int]: ...
def speed_up(function: Callable[..., Any], entry: int, /) -> None: ...
def show_call(function: Callable[..., Any], /) -> None: ...
def has_data(tensor: object, /) -> bool: ...
