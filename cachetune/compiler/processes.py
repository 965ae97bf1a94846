"""The parent's handles on the template process and on one worker."""

import dataclasses
import os
import socket
import subprocess
import time
from collections.abc import Callable

from cachetune._triton.stages import Job, Outcome
from cachetune.core import Failure, FailureKind, Target, children, log

START_SECONDS = 120


class Template:
    """Forks workers on request. It ends, and takes them along, when this is closed or the process dies."""

    def __init__(self, target: Target | None) -> None:
        children.fill_standard_descriptors()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = children.start(
                "cachetune.compiler.worker",
                [theirs.fileno(), os.getpid(), target and vars(target)],
                tied=False,  # it outlives the thread that starts it
                flags=["-S", "-u"],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"},
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    def fork_worker(self, channel: int, output: int) -> None:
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


class Worker(children.Channel):
    """Raises `OSError` or `EOFError` if the process cannot be started."""

    def __init__(self, template: Template) -> None:
        super().__init__()
        with self._theirs:
            template.fork_worker(self._theirs.fileno(), self._output.fileno())
        self._pid: int = self.receive(time.monotonic() + START_SECONDS)
        self.usable = True

    def _diagnostics(self) -> str:
        """The first lines in which the compiler complained."""
        lines = [line.strip() for line in self.take_output().splitlines() if not line.startswith("ptxas")]
        words = ("error", "assert", "fatal")
        complaints = [line for line in lines if any(word in line.lower() for word in words)]
        return "".join(f"\n{line[:300]}" for line in complaints[:3])

    def run(self, job: Job, timeout: float, has_twin: Callable[[str], bool]) -> tuple[Outcome | None, float]:
        """The outcome, which is `None` for a twin, and the milliseconds that it took."""
        started = time.monotonic()
        try:
            self.connection.send(job)
            reply = self.receive(started + timeout)
            while isinstance(reply, str):  # the digest of its TTGIR
                self.connection.send(has_twin(reply))
                reply = self.receive(started + timeout)
        except (OSError, EOFError) as error:
            if isinstance(error, TimeoutError):
                kind = FailureKind.COMPILER_TIMEOUT
                reason = f"the compile took over {timeout:g} s (compile_timeout)"
            else:
                kind = FailureKind.COMPILER_CRASH
                reason = f"the compiler's process died{self._diagnostics()}"
            self.kill()
            return Failure(kind, reason), (time.monotonic() - started) * 1000
        outcome, milliseconds, retiring = reply
        if retiring:
            self.usable = False
        if isinstance(outcome, Failure):
            details = self._diagnostics()
            if "ptxas" not in outcome.reason:  # which has said it all
                outcome = dataclasses.replace(outcome, reason=outcome.reason + details)
        printed = self.take_output()
        if printed:
            log.to_stderr(printed)
        return outcome, milliseconds

    def kill(self) -> None:
        self.usable = False
        children.kill_group(self._pid)
