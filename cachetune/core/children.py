"""Starts and supervises cachetune's child processes. Both ends of every socket belong to one program."""

import contextlib
import ctypes
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from cachetune.core import origin

EXIT_SECONDS = 30.0
_LONGEST_POLL = 3600.0
_OUTPUT_BYTES = 2**20
_PR_SET_PDEATHSIG = 1
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; import cachetune.core.children as c; c.run_main()"


def _search_path() -> list[str]:
    """This process's path, and the folders of the packages that an import hook may have found."""
    packages = [sys.modules[name] for name in ("triton", "torch", "cachetune") if name in sys.modules]
    roots = [str(Path(package.__path__[0]).parent) for package in packages]
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)] + roots


def fill_standard_descriptors() -> None:
    """Open the null device in place of a closed stdin, stdout or stderr.

    A socket would otherwise take that number, and be replaced in the child or have text printed into it.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def start(
    module: str, arguments: Sequence[object], *, tied: bool, flags: Sequence[str] = (), **options: Any
) -> subprocess.Popen[bytes]:
    """Run `module.main(*arguments)` in a fresh interpreter, which never imports the user's main module.

    A `tied` child is killed when the thread that started it ends. `options` go to `Popen`.
    """
    order = json.dumps([module, arguments, os.getpid() if tied else None])
    options["env"] = {**options.get("env", os.environ), **origin.path_variables()}
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP, order, *_search_path()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the parent to act on
        **options,
    )


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run_main() -> None:
    """The child's half of `start`."""
    module, arguments, parent = json.loads(sys.argv[1])
    del sys.argv[1:]
    fill_standard_descriptors()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every exit status reads as 0
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if parent is not None:
        die_with_parent()
        if os.getppid() != parent:
            return
    importlib.import_module(module).main(*arguments)


def kill_group(pid: int) -> None:
    """Kill a child together with whatever it has started."""
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


class Channel:
    """The parent's socket to one child, and a file for what the child prints."""

    def __init__(self) -> None:
        fill_standard_descriptors()
        self.connection, self._theirs = Pipe()
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def receive(self, deadline: float) -> Any:
        """Raises `TimeoutError` at the deadline, and `EOFError` or `OSError` if the child has died."""
        while not self.connection.poll(min(max(0.0, deadline - time.monotonic()), _LONGEST_POLL)):
            if time.monotonic() >= deadline:
                raise TimeoutError("the child process did not answer")
        return self.connection.recv()

    def take_output(self, last: int | None = None) -> str:
        """What the child has printed since this was last called, or the `last` bytes of that."""
        start = 0 if last is None else max(0, self._output.tell() - last)
        printed = os.pread(self._output.fileno(), _OUTPUT_BYTES, start)
        self._output.seek(0)
        self._output.truncate()
        return printed.decode(errors="replace")

    def close(self) -> None:
        """An idle child ends when its socket closes."""
        self.connection.close()
        self._output.close()


class Child(Channel):
    """Runs `module.main(socket, *files)`, given as descriptors. If not `quiet` it prints to our stderr."""

    def __init__(self, module: str, *files: int, quiet: bool, **options: Any) -> None:
        super().__init__()
        with self._theirs:
            descriptors = [self._theirs.fileno(), *files]
            stderr = self._output if quiet else None
            self._process = start(
                module, descriptors, tied=True, stderr=stderr, pass_fds=descriptors, **options
            )

    def stop(self, patience: float = 0.0) -> int | None:
        """Kill the child unless it ends by itself within `patience` seconds. Gives its exit status."""
        self.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        kill_group(self._process.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        return self._process.returncode
