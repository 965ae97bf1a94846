"""The parent's handle on the child process, which is started again whenever a config has ended it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from cachetune.compiler.processes import search_path
from cachetune.core.records import Failure, FailureKind
from cachetune.runner.isolated.snapshot import CannotIsolate, Launch, Scene, capture
from cachetune.runtime.backends.base import Backend

CHILD_MODULE = "cachetune.runner.isolated.child"
SETUP_SECONDS = 120.0
"""For each of: starting the child, copying the arguments into it, and loading a binary."""
EXIT_SECONDS = 30.0

_SAMPLE_SECONDS = 0.02
_SAMPLE_MARGIN = 6

# The signal comes when the thread that started the child ends, and a sandbox never outlives that thread.
_BOOTSTRAP = """\
import sys
sys.path[:] = sys.argv[5:]
import ctypes, importlib, os, resource, signal
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if os.getppid() == int(sys.argv[2]):
    importlib.import_module(sys.argv[1]).main(int(sys.argv[3]), int(sys.argv[4]))
"""


class Lost(Exception):
    """The child crashed or hung, and is gone."""

    def __init__(self, kind: FailureKind, reason: str, *, silent: bool = False) -> None:
        super().__init__(reason)
        self.failure = Failure(kind, f"{reason} (in the isolated process)")
        self.silent = silent
        """It ended without a word, as it would if something else had killed it."""


class _Child:
    def __init__(self, image: int) -> None:
        from multiprocessing.connection import Pipe

        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        numbers = [os.getpid(), theirs.fileno(), image]
        paths = search_path("triton", "torch", "cachetune")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, CHILD_MODULE, *map(str, numbers), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                pass_fds=numbers[1:],
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )

    def _last_words(self) -> str:
        start = max(0, self._output.tell() - 300)
        text = os.pread(self._output.fileno(), 300, start).decode(errors="replace").strip()
        return text and ": " + text.rpartition("\n")[2]

    def ask(self, method: str, argument: Any, timeout: float) -> Any:
        try:
            self._connection.send((method, argument))
            if not self._connection.poll(timeout):
                raise Lost(FailureKind.HANG, f"it had not finished after {timeout:.3g} s")
            status, result = self._connection.recv()
        except (OSError, EOFError):
            raise Lost(FailureKind.CRASH, f"the process died{self._last_words()}", silent=True) from None
        if status == "full":
            raise MemoryError(f"in the isolated process: {result}")
        if status == "failed":
            raise Lost(FailureKind.CRASH, result)
        return result

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._connection.close()
        self._output.close()


class Sandbox:
    """Runs launches in a child process. Methods raise `Lost`, `CannotIsolate` or `MemoryError`."""

    def __init__(self, backend: Backend, timeout: float) -> None:
        self._backend, self._timeout = backend, timeout
        self._image: Any = None
        self._child: _Child | None = None
        self._scene: Scene | None = None
        self._loaded: set[str] | None = None
        """What the child has loaded of the scene, or `None` if it has not seen the scene."""
        self._seconds: dict[str, float] = {}

    def show(self, launches: Mapping[str, Launch]) -> None:
        """Take a copy of these launches' memory as it is now. They replace any earlier ones."""
        try:
            self._image = self._image or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise CannotIsolate(f"there is no temporary folder: {error}") from None
        self._scene, self._loaded = capture(launches, self._backend.device, self._image.fileno()), None

    def _ask(self, method: str, argument: Any, timeout: float) -> Any:
        assert self._child is not None
        try:
            return self._child.ask(method, argument, timeout)
        except BaseException:
            self._dismiss()
            raise

    def _prepare(self, names: Sequence[str]) -> None:
        try:
            if self._child is None:
                self._child = _Child(self._image.fileno())
                if (model := self._ask("open", self._backend.device, SETUP_SECONDS)) != self._backend.name:
                    raise CannotIsolate(f"a child process finds another GPU ({model})")
            if self._loaded is None:
                self._ask("show", self._scene, SETUP_SECONDS)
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
            if not lost.silent:
                raise
        return self._run(name)

    def measure(self, names: Sequence[str]) -> list[float]:
        """Milliseconds for each of these launches, all of which have been `run`."""
        self._prepare(names)
        expected = sum(self._seconds[name] + _SAMPLE_SECONDS for name in names)
        return self._ask("measure", names, self._timeout + _SAMPLE_MARGIN * expected)

    def _dismiss(self) -> None:
        child, self._child, self._loaded = self._child, None, None
        if child is not None:
            child.close()

    def close(self) -> None:
        self._dismiss()
        if self._image is not None:
            self._image.close()
