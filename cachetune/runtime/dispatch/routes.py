"""What a dispatcher is, in C or in Python, and what it is told by its launcher."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from cachetune._triton.loaded import CompiledKernel
from cachetune.core import Guard
from cachetune.runtime.configs import Config


class Route(NamedTuple):
    """What to do with every later call that has the same key."""

    target: Any
    """The extension's `Function`, a `Prepared`, or a callable that takes `(args, kwargs, grid)` and launches.

    By returning `NotImplemented` a callable sends the call to the dispatcher's `on_miss`.
    """
    result: CompiledKernel | None
    config: Config
    constants: dict[str, Any]
    """What a callable grid is given beside the call's own arguments."""
    guards: tuple[Guard, ...]


Reply = tuple[Any, Route | None]
"""What the call returns, and the route for later ones like it."""
OnMiss = Callable[[tuple[Any, ...], dict[str, Any], object], Reply]


class Dispatcher(Protocol):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def bind(self, grid: Any, /) -> Callable[..., Any]: ...
    def reset(self, guards: tuple[Guard, ...], /) -> None: ...

    def rehearse(self, /, **kwargs: Any) -> Any:
        """Launch nothing. Unless the call has a route and its grid fits, `on_miss` gets it as a warmup."""
