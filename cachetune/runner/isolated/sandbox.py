"""The parent's handle on the child process, which is started again whenever a config has ended it."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any

from cachetune.core import Failure, FailureKind
from cachetune.core.children import Child, fill_standard_descriptors
from cachetune.runner.isolated.snapshot import CannotIsolate, PortableLaunch, Snapshot, capture
from cachetune.runtime.backends.base import Backend

CHILD_MODULE = "cachetune.runner.isolated.child"
SETUP_SECONDS = 120.0
"""For each of: starting the child, copying the arguments into it, and loading a binary."""

_SAMPLE_SECONDS = 0.02
_SAMPLE_MARGIN = 6


class Lost(Exception):
    """The child is gone. `SUSPECT` says that it ended without a word, as if something else had killed it."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(kind, f"{reason} (in the isolated process)")


def _exchange(child: Child, method: str, argument: object, timeout: float) -> Any:
    try:
        child.connection.send((method, argument))
        status, result = child.receive(time.monotonic() + timeout)
    except TimeoutError:
        raise Lost(FailureKind.HANG, f"it had not finished after {timeout:.3g} s") from None
    except (OSError, EOFError):
        last_line = child.take_output(last=300).strip().rpartition("\n")[2]
        reason = f"the process died: {last_line}" if last_line else "the process died"
        raise Lost(FailureKind.SUSPECT, reason) from None
    if status == "full":
        raise MemoryError(f"in the isolated process: {result}")
    if status == "failed":
        raise Lost(FailureKind.CRASH, result)
    return result


class Sandbox:
    """Runs launches in a child process. Methods raise `Lost`, `CannotIsolate` or `MemoryError`."""

    def __init__(self, backend: Backend, timeout: float) -> None:
        self._backend, self._timeout = backend, timeout
        self._image: IO[bytes] | None = None
        self._child: Child | None = None
        self._snapshot: Snapshot | None = None
        self._loaded: set[str] | None = None
        """What the child has loaded of the snapshot, or `None` if it has not seen the snapshot."""
        self._seconds: dict[str, float] = {}

    def show(self, launches: Mapping[str, PortableLaunch]) -> None:
        """Take a copy of these launches' memory as it is now. They replace any earlier ones."""
        try:
            fill_standard_descriptors()
            self._image = self._image or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise CannotIsolate(f"there is no temporary folder: {error}") from None
        self._snapshot = capture(launches, self._backend.device, self._image.fileno())
        self._loaded = None

    def _ask(self, method: str, argument: object, timeout: float) -> Any:
        assert self._child is not None
        try:
            return _exchange(self._child, method, argument, timeout)
        except BaseException:
            self._dismiss()
            raise

    def _prepare(self, names: Sequence[str]) -> None:
        try:
            if self._child is None:
                assert self._image is not None
                self._child = Child(CHILD_MODULE, self._image.fileno(), quiet=True)
                model = self._ask("open", self._backend.device, SETUP_SECONDS)
                if model != self._backend.name:
                    raise CannotIsolate(f"a child process finds another GPU ({model})")
            if self._loaded is None:
                self._ask("show", self._snapshot, SETUP_SECONDS)
                self._loaded = set()
            for name in sorted(set(names) - self._loaded):
                self._ask("load", name, SETUP_SECONDS)
                self._loaded.add(name)
        except (Lost, OSError) as error:
            raise CannotIsolate(f"the child process could not be set up: {error}") from None

    def _run(self, name: str) -> Failure | None:
        self._prepare([name])
        started = time.monotonic()
        refusal = self._ask("run", name, self._timeout)
        self._seconds[name] = time.monotonic() - started
        return None if refusal is None else Failure(FailureKind.LAUNCH, refusal)

    def run(self, name: str) -> Failure | None:
        """Launch once, and wait for the end. Gives a failure if the driver refused the launch."""
        try:
            return self._run(name)
        except Lost as lost:
            if lost.failure.kind is not FailureKind.SUSPECT:
                raise
        return self._run(name)

    def measure(self, names: Sequence[str]) -> list[float]:
        """Milliseconds for each of these launches, all of which have been `run`."""
        self._prepare(names)
        expected = sum(self._seconds[name] + _SAMPLE_SECONDS for name in names)
        return self._ask("measure", names, self._timeout + _SAMPLE_MARGIN * expected)

    def _dismiss(self) -> None:
        child = self._child
        self._child = self._loaded = None
        if child is not None:
            child.stop()

    def close(self) -> None:
        self._dismiss()
        if self._image is not None:
            self._image.close()
