"""Wraps attributes of Triton or torch for a while, beside other libraries that wrap the same ones."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


class Patch:
    """Replaces `owner.name` by what `make(patch)` gives. An empty hook slot counts as doing nothing.

    If someone has wrapped it again by the time of `close`, it has to stay in place. So it must pass
    calls on to `previous` once the patch is not `active`.
    """

    def __init__(self, owner: object, name: str, make: Callable[["Patch"], Method]) -> None:
        self._owner, self._name = owner, name
        self._found = getattr(owner, name)
        self.previous: Method = (lambda *args, **kwargs: None) if self._found is None else self._found
        self.active = True
        self.function = functools.wraps(self.previous)(make(self))
        setattr(owner, name, self.function)

    def close(self) -> None:
        self.active = False
        if getattr(self._owner, self._name) is self.function:
            setattr(self._owner, self._name, self._found)


def copy_function(function: types.FunctionType) -> Method:
    """A function that does what this one does now, even after an `InnerPatch` of it."""
    duplicate = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    duplicate.__defaults__ = function.__defaults__
    duplicate.__kwdefaults__ = function.__kwdefaults__
    duplicate.__qualname__ += " (copy)"  # never to be taken for `function`
    return duplicate


def _forward(*args: Any, _cachetune_target: Method, **kwargs: Any) -> Any:
    return _cachetune_target(*args, **kwargs)


class InnerPatch:
    """Makes `function` itself do what `make(patch)` gives, for wrappers that already hold it."""

    def __init__(self, function: types.FunctionType, make: Callable[["InnerPatch"], Method]) -> None:
        self.function = function
        self._code, self._defaults = function.__code__, function.__kwdefaults__
        self.previous = copy_function(function)
        self.active = True
        function.__kwdefaults__ = {"_cachetune_target": make(self)}
        function.__code__ = _forward.__code__

    def close(self) -> None:
        self.active = False
        self.function.__code__ = self._code
        self.function.__kwdefaults__ = self._defaults


def wrapped(owner: object, name: str, wrapper: Method) -> contextlib.closing[Patch]:
    """For a block, send calls of `owner.name` to `wrapper(previous, ...)`."""

    def make(patch: Patch) -> Method:
        def ours(*args: Any, **kwargs: Any) -> Any:
            if patch.active:
                return wrapper(patch.previous, *args, **kwargs)
            return patch.previous(*args, **kwargs)

        return ours

    return contextlib.closing(Patch(owner, name, make))


def is_patch(method: Any) -> bool:
    """Whether `wrapped` made it."""
    return getattr(getattr(method, "__code__", None), "co_filename", None) == __file__


class Shared:
    """A context manager that is set up for its first user and undone after its last."""

    def __init__(self, set_up: Callable[[contextlib.ExitStack], None]) -> None:
        self._set_up, self._users = set_up, 0
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as stack:
                    self._set_up(stack)
                    self._stack = stack.pop_all()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()
