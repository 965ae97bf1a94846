import logging
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from cachetune.core import log, settings

ROOT = Path(__file__).parent.parent


def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_store(tmp_path_factory, monkeypatch):
    """Each test starts with an empty store, default settings and no notice yet given."""
    for name in [name for name in os.environ if name.startswith("CACHETUNE_")]:
        monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("store") / "store"
    monkeypatch.setenv("CACHETUNE_DIR", str(folder))
    monkeypatch.setitem(settings.state, "configured", {})
    monkeypatch.setattr(settings, "added_tables", [])
    monkeypatch.setattr(log, "_said", {})
    return folder


@pytest.fixture
def device():
    return "cuda" if has_gpu() else "cpu"


@pytest.fixture
def counted():
    """`counted.searches` and the like: how far each counter has moved since the test began or `reset()`."""
    from cachetune import stats

    class Counted:
        def reset(self):
            self.before = stats()

        def __getattr__(self, name):
            return getattr(stats(), name) - getattr(self.before, name)

    counter = Counted()
    counter.reset()
    return counter


@pytest.fixture
def script(tmp_path):
    """`script(text)` runs a program in a new process on the test's store; `.start(text)` only starts it."""

    class Script:
        count = 0

        def start(self, text, *args, **environment):
            self.count += 1
            path = tmp_path / f"script_{self.count}.py"
            path.write_text(textwrap.dedent(text))
            search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
            return subprocess.Popen(
                [sys.executable, str(path), *map(str, args)],
                env={**os.environ, "PYTHONPATH": search_path, **environment},
                cwd=tmp_path,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )

        def finish(self, process, check=True):
            try:
                out, err = process.communicate(timeout=300)
            finally:
                process.kill()
            assert not check or process.returncode == 0, err
            return subprocess.CompletedProcess(process.args, process.returncode, out, err)

        def __call__(self, text, *args, check=True, **environment):
            return self.finish(self.start(text, *args, **environment), check)

    return Script()


@pytest.fixture
def simulated(monkeypatch):
    """A `SimulatedGpu` that every call uses. Set its `cost`, `compiles` and so on."""
    from tests.doubles.simulated import SimulatedGpu

    if has_gpu():
        pytest.skip("the real GPU's dispatcher is connected in this process")
    return SimulatedGpu().plug_in(monkeypatch.setattr)


@pytest.fixture
def driver(monkeypatch):
    """A `DriverGpu` that every call uses, through the C dispatcher."""
    from cachetune.runtime.dispatch import native
    from tests.doubles.driver import DriverGpu

    if has_gpu():
        pytest.skip("the real GPU's dispatcher is connected in this process")
    if native.extension is None:
        pytest.skip("the C extension is not built")
    yield DriverGpu().plug_in(monkeypatch.setattr)
    native.extension.disconnect()


@pytest.fixture
def warned(caplog):
    """`warned()` lists cachetune's warnings so far."""
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "cachetune" and r.levelno >= logging.WARNING
    ]


@pytest.fixture
def fork():
    """`fork(function)` starts it in a copy of this process. Whatever is left at the end is killed."""
    started = []

    def start(function, *args):
        started.append(process := multiprocessing.get_context("fork").Process(target=function, args=args))
        process.start()
        return process

    yield start
    for process in started:
        process.kill()
        process.join()


@pytest.fixture(autouse=True)
def usual_interrupts():
    """Background jobs inherit an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def left_to_inductor(tmp_path, monkeypatch):
    """`torch.compile` on empty caches, with or without a GPU. Lists the kernels that Inductor launches."""
    import torch

    from cachetune.runner import race
    from tests.doubles import inductor_on_cpu

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    left = inductor_on_cpu.plug_in(monkeypatch.setattr)
    torch._inductor.utils.clear_caches()
    monkeypatch.setattr(
        race, "NOISY_SPREAD", math.inf
    )  # tests share the GPU, and tables take no noisy winner
    depth = sys.getrecursionlimit()  # Inductor raises it
    with inductor_on_cpu.configured():
        yield left
    sys.setrecursionlimit(depth)
    torch.compiler.reset()
