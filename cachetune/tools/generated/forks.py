"""Runs front ends in forks of this process.

The front end is a large part of a small kernel's compile, so one caller cannot keep many workers busy.
A jitted function cannot be sent to another process, but a fork has it already. Forks never use the GPU.
"""

import contextlib
import gc
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import connection

from cachetune._triton import hooks
from cachetune.core import children, log
from cachetune.tools.generated.files import Fault
from cachetune.tools.generated.lowering import Job, Lowered, Lowering, place_of


def _serve(channel: connection.Connection, jobs: Sequence[Job], lowering: Lowering) -> None:
    """It is sent a job's number, and answers with each result and then `None`."""
    try:
        gc.freeze()  # collecting the parent's garbage could call into CUDA
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        children.die_with_parent()
        while True:
            for result in lowering(jobs[channel.recv()]):
                channel.send(result)
            channel.send(None)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        log.to_stderr(traceback.format_exc())
    finally:
        os._exit(0)


class Forks:
    """Raises `OSError` if a process cannot be forked."""

    def __init__(self, jobs: Sequence[Job], lowering: Lowering) -> None:
        self._jobs, self._lowering = jobs, lowering
        self._left = list(reversed(range(len(jobs))))
        self._pids: dict[connection.Connection, int] = {}
        self._busy: dict[connection.Connection, Job] = {}

    def add(self) -> None:
        children.fill_standard_descriptors()
        ours, theirs = connection.Pipe()
        with theirs, hooks.language_lock(), warnings.catch_warnings():
            # Python warns of other threads' locks. A fork makes its own of those that it uses.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
            if pid == 0:
                _serve(theirs, self._jobs, self._lowering)
        self._pids[ours] = pid
        self._employ(ours)

    def _employ(self, channel: connection.Connection) -> None:
        if not self._left:
            self._stop(channel)
            return
        number = self._left.pop()
        self._busy[channel] = self._jobs[number]
        with contextlib.suppress(OSError):  # its end shows when it is read
            channel.send(number)

    def _stop(self, channel: connection.Connection) -> None:
        pid = self._pids.pop(channel)
        self._busy.pop(channel, None)
        channel.close()
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _replace(self, channel: connection.Connection, reason: str) -> Fault:
        fault = Fault(place_of(self._busy[channel]), reason)
        self._stop(channel)
        if self._left:
            self.add()
        return fault

    def results(self, advance: Callable[[int], None]) -> Iterator[Lowered | Fault]:
        """A fork waits while its results are not read."""
        timeout = self._lowering.settings.compile_timeout
        while self._busy:
            ready = connection.wait(list(self._busy), timeout)
            for channel in [each for each in self._busy if each in ready or not ready]:
                try:
                    if not ready:
                        raise TimeoutError
                    result = channel.recv()
                except (EOFError, OSError):
                    reason = "its process died" if ready else f"it took over {timeout:g} s (compile_timeout)"
                    yield self._replace(channel, reason)
                    advance(1)
                    continue
                if result is None:
                    self._employ(channel)
                    advance(1)
                else:
                    yield result

    def close(self) -> None:
        for channel in list(self._pids):
            self._stop(channel)
