import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import types

import pytest
import torch

import cachetune
from tests.conftest import ROOT
from tests.tools.sweep.test_elsewhere import swept
from tests.watching import wait_until

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray: cachetune[ray]")

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

NO_DASHBOARD = """
import ray, ray._private.node

# Even with the dashboard and usage statistics off, that process asks cloud metadata servers where it runs.
ray._private.node.Node.start_api_server = lambda self, **options: None
ray._private.node.Node._webui_url = None
small = {"num_gpus": 0, "include_dashboard": False, "object_store_memory": 80 * 2**20}
"""

CLUSTER = """
import select, sys, time
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster

def demands():
    return get_cluster_resource_state(cluster.head_node.get_gcs_client()).pending_resource_requests

# As an autoscaler does, it adds a node once tasks wait for one. It has no GPUs to offer.
cluster = Cluster(initialize_head=True, head_node_args={**small, "num_cpus": int(sys.argv[1])})
print(cluster.address, flush=True)
can_grow = sys.argv[1] == "0"
while True:
    if select.select([sys.stdin], [], [], 0.2)[0]:
        if not sys.stdin.readline():
            break
        print(len(demands()), flush=True)
    elif can_grow and any("GPU" not in each.request.resources_bundle for each in demands()):
        time.sleep(2)
        cluster.add_node(**small, num_cpus=1)
        can_grow = False
cluster.shutdown()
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


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    """Ray reads these when it is imported."""
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name, value in {
            **LOOPBACK_ONLY,
            "PYTHONPATH": search,
            "HOME": folder,
            "RAY_TMPDIR": folder,
        }.items():
            patch.setenv(name, value)
        yield


@contextlib.contextmanager
def started(cpus):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NO_DASHBOARD + CLUSTER, str(cpus)], **pipes) as head:

        def demands():
            print(file=head.stdin, flush=True)
            return int(head.stdout.readline())

        found = head.stdout.readline().strip()
        assert found.startswith("127.0.0.1:")
        yield types.SimpleNamespace(address=found, demands=demands)


@pytest.fixture(scope="module")
def fixed():
    with started(cpus=1) as cluster:
        yield cluster


@pytest.fixture
def address(fixed):
    return fixed.address


@pytest.fixture
def empty():
    """The address of a cluster whose head runs no tasks, and which has no other node yet."""
    with started(cpus=0) as cluster:
        yield cluster.address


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


def test_the_wait_for_a_gpu_is_bounded(address, work, module, command, monkeypatch, warned):
    monkeypatch.setattr("cachetune.tools.manifest.on_ray._NODE_SECONDS", 0.6)
    result = command("tune", work, "--ray", address)
    assert result.code == 1 and "has no GPU, and added none in 0.01 minutes" in result.err
    (notice,) = warned()
    assert "has no GPU: waiting up to 0.01 minutes" in notice


def test_precompile_waits_for_the_first_node(empty, work, module, command, counted, warned):
    result = command("precompile", work, "--target", "sm_90", "--ray", empty, "--json")
    assert (result.code, result.data["compiled"], counted.compiles) == (0, 6, 0), result
    assert "has no CPU: waiting" in warned()[0]


def test_tune_waits_for_the_first_node(empty, work, module, command, counted):
    with cachetune.configure(backend="interpreter"):
        result = command("tune", work, "--ray", empty, "--json")
    assert (result.code, result.data["tuned"], counted.searches) == (0, 1, 0), result


def test_a_sweep_waits_for_the_first_node(empty, script, tmp_path):
    entries, searches, workers, _ = swept(script, tmp_path, empty, 1, 2, CACHETUNE_BACKEND="interpreter")
    assert (entries, searches, sorted(workers)) == (2, 0, [1, 2])


GIVING_UP = """
import sys, ray, torch, cachetune
from cachetune.tools.manifest import on_ray

def setup(n):
    return lambda config: None

if __name__ == "__main__":
    ray.init(sys.argv[1])
    torch.cuda.is_available = lambda: True
    assert not on_ray.is_driver_of("GPU"), "a program with a GPU of its own uses that"
    torch.cuda.is_available = lambda: False
    on_ray._NODE_SECONDS = 3
    try:
        cachetune.sweep(setup, [{"BLOCK": 1}], [{"n": 1}])
    except cachetune.CachetuneError as error:
        print("gave up:", error, flush=True)
        sys.stdin.read()
"""


def test_a_sweep_that_gives_up_asks_for_no_node_any_more(fixed, script):
    program = script.start(GIVING_UP, fixed.address)
    try:
        assert any(line.startswith("gave up: the Ray cluster has no GPU") for line in program.stdout)
        wait_until(lambda: fixed.demands() == 0, seconds=30)
    finally:
        script.finish(program)


def test_a_cluster_that_the_program_started_is_not_waited_for(script):
    program = """
from cachetune.tools.manifest import on_ray
ray.init("local", num_cpus=1, **small)
print(on_ray.is_driver_of("CPU"), on_ray.is_driver_of("GPU"))
"""
    assert script(NO_DASHBOARD + program).stdout.split()[-2:] == ["True", "False"]


def test_a_sweep_goes_to_the_cluster_that_the_program_has_joined(address, script, tmp_path, command):
    entries, searches, workers, _ = swept(script, tmp_path, address, 1, 2, CACHETUNE_BACKEND="interpreter")
    assert (entries, searches, sorted(workers)) == (2, 0, [1, 2])
    created = [search["created"] for search in command("show", "f", "--json").data["searches"]]
    assert swept(script, tmp_path, address, 1, 2, CACHETUNE_BACKEND="interpreter")[:2] == (2, 0)
    assert [search["created"] for search in command("show", "f", "--json").data["searches"]] == created
