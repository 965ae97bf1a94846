"""Real servers on loopback. `.ci/install-servers` installs them."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.store.samples import ROOT

ACCESS_KEY, SECRET = "dummy-access", "dummy-s3cret"


def program(name):
    found = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ.get('PATH', '')}")
    return found or pytest.skip(f"{name} is missing: run .ci/install-servers")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def running(command, folder, port):
    log = folder / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while True:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                    break
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def valkey(folder):
    """Gives the process and its URL."""
    (port,) = free_ports(1)
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", SECRET]
    with running([program("valkey-server"), *options], folder, port) as process:
        yield process, f"redis://:{SECRET}@127.0.0.1:{port}/0"


@contextlib.contextmanager
def sftp(folder):
    """Gives the process and its URL."""
    (port,) = free_ports(1)
    command = [sys.executable, str(ROOT / "tests/store/sftp_server.py"), str(folder), str(port), SECRET]
    with running(command, folder, port) as process:
        yield process, f"sftp://user:{SECRET}@127.0.0.1:{port}"


@contextlib.contextmanager
def seaweedfs(folder):
    """Gives the process and its S3 endpoint."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program("weed"), "server", "-s3", "-s3.config=s3.json", f"-dir={folder}", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
    command += ["-master.volumeSizeLimitMB=16", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    try:
        with running(command, folder, ports[0]) as process:
            yield process, f"http://127.0.0.1:{ports[0]}"
    finally:
        for name, port in zip(names, ports, strict=True):  # No option moves these sockets.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
