"""A dry run: the calls of one thread start their compiles, and launch nothing."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from cachetune.core import CachetuneError
from cachetune.core.errors import CompileVetoed

_thread = threading.local()


class NeedsRealRun(CachetuneError):
    """The program has asked for something that a dry run cannot give. It ends the dry run."""


class Unlaunched:
    """What a call returns in place of its compiled kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NeedsRealRun(f"it reads {name!r} of a kernel that is not compiled yet")

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *args, **kwargs: None


@dataclasses.dataclass(eq=False)
class DryRun:
    reading_arguments: Callable[[], contextlib.AbstractContextManager[object]]
    """Within this, Triton's binder can read the run's tensors."""
    undo: contextlib.ExitStack
    """It closes when the run ends."""
    calls: int = 0
    _seen: set[Hashable] = dataclasses.field(default_factory=set)

    def is_new(self, slot: Hashable) -> bool:
        new = slot not in self._seen
        self._seen.add(slot)
        return new

    def take(self, prepare: Callable[[], object] = lambda: None) -> Any:
        """Count a call, and have it start its compiles. Gives what the call is to return."""
        self.calls += 1
        with self.reading_arguments(), contextlib.suppress(CompileVetoed):
            prepare()
        return Unlaunched()

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        _thread.run = self
        try:
            yield
        finally:
            _thread.run = None


def current() -> DryRun | None:
    return getattr(_thread, "run", None)


def refuse(action: str) -> None:
    """Before what must not happen in a dry run. Raises `NeedsRealRun`."""
    if current() is not None:
        raise NeedsRealRun(f"it {action}")
