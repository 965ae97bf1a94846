"""The compile processes: one template that imports Triton once, and the workers that it forks.

The template is a fresh interpreter with no threads and no GPU context, so forking it is safe, and
it never imports the user's main module.
"""

import contextlib
import gc
import os
import resource
import select
import shutil
import signal
import socket
import tempfile
import traceback
from multiprocessing.connection import Connection
from typing import Any

from cachetune._triton import stages
from cachetune.core import Failure, Target, children

RETIRE_BYTES = 1536 * 2**20
"""A worker whose memory has peaked above this is replaced after its job."""


def _serve(connection: Connection, scratch: str) -> None:
    def has_twin(digest: str) -> bool:
        connection.send(digest)
        return bool(connection.recv())

    tempfile.tempdir = scratch
    connection.send(os.getpid())
    while True:
        job = connection.recv()
        stages.adopt_environment(job)
        outcome, milliseconds = stages.run(job, has_twin)
        retiring = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 > RETIRE_BYTES
        if isinstance(outcome, Failure) and outcome.kind.accidental:
            retiring = True  # what the accident left in this process must not meet the next job
        connection.send((outcome, milliseconds, retiring))


def _become_worker(channel: int, output: int, scratch: str) -> None:
    try:
        os.setpgid(0, 0)  # so that one signal reaches its ptxas too
        children.die_with_parent()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.set_inheritable(channel, False)
        _serve(Connection(channel), scratch)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _fork_on_request(control: socket.socket, parent: int, workers: set[int], scratch: str) -> None:
    requests = select.poll()
    requests.register(control, select.POLLIN)
    while os.getppid() == parent:
        workers -= {pid for pid in workers if os.waitpid(pid, os.WNOHANG)[0]}
        if not requests.poll(250):
            continue
        message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not message:
            return
        pid = os.fork()
        if pid == 0:
            control.close()
            _become_worker(descriptors[0], descriptors[1], scratch)
        workers.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)


def main(control: int, parent: int, target: dict[str, Any] | None) -> None:
    """Fork a worker for each request on `control`, until it is closed or `parent` is gone."""
    if target is not None:
        with contextlib.suppress(Exception):  # a job will meet the same fault, and report it
            stages.warm_up(Target(**target))
    gc.freeze()  # keeps the pages shared with the workers
    workers: set[int] = set()
    scratch = tempfile.mkdtemp(prefix="cachetune-")
    try:
        _fork_on_request(socket.socket(fileno=control), parent, workers, scratch)
    finally:
        for pid in workers:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(OSError):
                    kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)
