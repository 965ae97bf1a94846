import importlib.util
import os
import socket
import subprocess
import sys
import tempfile

import pytest
import torch

import cachetune
from tests.conftest import ROOT
from tests.tools.sweep.test_elsewhere import swept

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray: cachetune[ray]")

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

CLUSTER = """
import sys, ray, ray._private.node

# Even with the dashboard and usage statistics off, that process asks cloud metadata servers where it runs.
ray._private.node.Node.start_api_server = lambda self, **options: None
ray._private.node.Node._webui_url = None
started = ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=80 * 2**20,
                   _temp_dir=sys.argv[1], log_to_driver=False)
print(started.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""

LIBRARY = """
import os, pathlib, signal, sys, triton, triton.language as tl, cachetune
from cachetune.core import events

def die_once(event):
    midway = isinstance(event, (events.CompileFinished, events.SearchAdvanced))
    if midway and not (mark := pathlib.Path(__file__).with_name("killed")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[0].endswith("default_worker.py"):
    events.subscribe(die_once)

@cachetune.autotune([triton.Config({"BLOCK": 2**power}) for power in range(4, 10)], key=["n"])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, mask=at < n)
"""


@pytest.fixture(scope="module")
def address():
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name, value in {**LOOPBACK_ONLY, "PYTHONPATH": search, "HOME": folder}.items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER, folder], **pipes) as head:
            found = head.stdout.readline().strip()
            assert found.startswith("127.0.0.1:")
            yield found


@pytest.fixture
def module(work, library):
    loaded = library(LIBRARY)
    cachetune.Manifest(work).add(loaded.fill, torch.zeros(16), 16, grid=(1,))
    return loaded


def was_killed(module):
    return os.path.exists(os.path.join(os.path.dirname(module.__file__), "killed"))


def test_precompile_survives_a_killed_worker(address, work, module, command, counted):
    result = command("precompile", work, "--target", "sm_90", "--ray", address, "--json")
    assert (result.code, result.data["compiled"], counted.compiles) == (0, 6, 0), result
    assert was_killed(module)
    assert command("precompile", work, "--target", "sm_90", "--json").data["stored"] == 6


def test_tune_survives_a_killed_worker(address, work, module, command, counted):
    with cachetune.configure(backend="interpreter"):
        result = command("tune", work, "--ray", address, "--json")
    assert (result.code, result.data["tuned"], counted.searches) == (0, 1, 0), result
    assert was_killed(module)
    assert command("ls", "--json").data[0]["winners"][0]["key"] == {"n": "16"}


def test_an_address_where_nothing_listens_is_refused(address, work, module, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = command("tune", work, "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.code == 1 and "cannot reach Ray" in result.err


def test_a_cluster_without_gpus_is_refused(address, work, module, command):
    result = command("tune", work, "--ray", address)
    assert result.code == 1 and "has no GPU" in result.err


def test_a_sweep_goes_to_the_cluster_that_the_program_has_joined(address, script, tmp_path, command):
    entries, searches, workers, _ = swept(script, tmp_path, address, 1, 2, CACHETUNE_BACKEND="interpreter")
    assert (entries, searches, sorted(workers)) == (2, 0, [1, 2])
    created = [search["created"] for search in command("show", "f", "--json").data["searches"]]
    assert swept(script, tmp_path, address, 1, 2, CACHETUNE_BACKEND="interpreter")[:2] == (2, 0)
    assert [search["created"] for search in command("show", "f", "--json").data["searches"]] == created
