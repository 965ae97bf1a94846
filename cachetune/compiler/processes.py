"""The parent's handles on the template process and on one worker."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cachetune._triton.stages import Job, Output
from cachetune.core.records import Failure, FailureKind, Target

START_SECONDS = 120
_LONGEST_POLL = 3600.0
_OUTPUT_BYTES = 2**20

_BOOTSTRAP = """\
import sys
sys.path[:] = sys.argv[6:]
from cachetune.compiler import worker
arch = int(sys.argv[4]) if sys.argv[4].isdecimal() else sys.argv[4]
worker.main(int(sys.argv[1]), int(sys.argv[2]), worker.Target(sys.argv[3], arch, int(sys.argv[5])))
"""


def search_path(*packages: str) -> list[str]:
    """This process's path, and the folders of these packages in case an import hook found them."""
    roots = [str(Path(sys.modules[name].__path__[0]).parent) for name in packages]
    return [*(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)), *roots]


class Template:
    """Forks workers on request. It ends, and takes them along, when this is closed or the process dies."""

    def __init__(self, target: Target) -> None:
        self._control, theirs = socket.socketpair()
        arguments = [theirs.fileno(), os.getpid(), target.backend, target.arch, target.warp_size]
        environment = {**os.environ, "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
        paths = search_path("triton", "cachetune")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-u", "-c", _BOOTSTRAP, *map(str, arguments), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    def request(self, channel: int, output: int) -> None:
        socket.send_fds(self._control, [b"+"], [channel, output])

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def disown(self) -> None:
        """In a forked child: let go of the parent's template."""
        self._control.close()
        self._process.returncode = 0


class Worker:
    """Raises `OSError` or `EOFError` if the process cannot be started."""

    def __init__(self, template: Template) -> None:
        from multiprocessing.connection import Pipe

        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with theirs:
            template.request(theirs.fileno(), self._output.fileno())
        self._pid: int = self._receive(time.monotonic() + START_SECONDS)
        self.usable = True

    def _receive(self, deadline: float) -> Any:
        while not self._connection.poll(min(max(0.0, deadline - time.monotonic()), _LONGEST_POLL)):
            if time.monotonic() >= deadline:
                raise TimeoutError("the compile worker did not answer")
        return self._connection.recv()

    def _take_output(self) -> str:
        size = self._output.tell()
        if size == 0:
            return ""
        text = os.pread(self._output.fileno(), _OUTPUT_BYTES, 0).decode(errors="replace")
        self._output.seek(0)
        self._output.truncate()
        return text

    def _diagnostics(self) -> str:
        words = ("error", "assert", "fatal")
        lines = [line.strip() for line in self._take_output().splitlines() if not line.startswith("ptxas")]
        return "".join(
            [f"\n{line[:300]}" for line in lines if any(word in line.lower() for word in words)][:3]
        )

    def run(
        self, job: Job, timeout: float, has_twin: Callable[[str], bool]
    ) -> tuple[Output | Failure | None, float]:
        """The outcome, which is `None` for a twin, and the milliseconds that it took."""
        started = time.monotonic()
        try:
            self._connection.send(job)
            while isinstance(reply := self._receive(started + timeout), str):
                self._connection.send(has_twin(reply))
        except (OSError, EOFError) as error:
            if isinstance(error, TimeoutError):
                failure = Failure(
                    FailureKind.COMPILER_TIMEOUT, f"the compile took over {timeout:g} s (compile_timeout)"
                )
            else:
                failure = Failure(
                    FailureKind.COMPILER_CRASH, f"the compiler's process died{self._diagnostics()}"
                )
            self.kill()
            return failure, (time.monotonic() - started) * 1000
        outcome, milliseconds, retiring = reply
        self.usable = self.usable and not retiring
        if isinstance(outcome, Failure):
            details = self._diagnostics()
            return Failure(
                outcome.kind, outcome.reason + ("" if "ptxas" in outcome.reason else details)
            ), milliseconds
        if (printed := self._take_output()) and sys.stderr is not None:
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(printed)
        return outcome, milliseconds

    def kill(self) -> None:
        self.usable = False
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """An idle worker ends when its socket closes."""
        self._connection.close()
        self._output.close()
