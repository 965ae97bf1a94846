"""Lets one thread's plain launches give up where a binary is not ready, so that many can compile at once."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator

from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import Build
from cachetune.core import Binary, Failure, Key

_thread = threading.local()


class Unbuilt(BaseException):
    """It ends the caller's function, which can be run again when the build is done.

    It is no `Exception`, so that the function's own handlers let it pass.
    """

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.build = build


class Impatience:
    def __init__(self) -> None:
        self.config = ""
        """The name that new binaries are stored with."""
        self.failure: Failure | None = None
        """Behind the latest of Triton's errors that a launch raised."""
        self.variants: dict[Key, Variant] = {}
        """By the key of each binary that a launch has got."""
        self._builds: dict[Hashable, Build] = {}

    def finished(self, slot: Hashable, submit: Callable[[str], Build]) -> Build:
        """Raises `Unbuilt`. A failure is kept, or a compile that crashes would be tried without end."""
        build = self._builds.get(slot) or self._builds.setdefault(slot, submit(self.config))
        if build.outcome is None:
            raise Unbuilt(build)
        if isinstance(build.outcome, Binary):
            del self._builds[slot]
            self.variants[build.outcome.key] = build.variant
        return build

    def expect(self, build: Build) -> None:
        """A launch is likely to ask for it."""
        self._builds[build] = build

    def under_way(self) -> list[Build]:
        return [build for build in self._builds.values() if build.outcome is None]

    @contextlib.contextmanager
    def in_this_thread(self, config: str) -> Iterator[None]:
        self.config, self.failure = config, None
        _thread.impatience = self
        try:
            yield
        finally:
            _thread.impatience = None


def current() -> Impatience | None:
    return getattr(_thread, "impatience", None)
