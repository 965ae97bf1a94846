"""Without the GIL the extension stays out, and launches are still right. Any Python can run these."""

import sys
import sysconfig
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachetune._triton import loaded
from cachetune.core import counters, guards

_FOUR_THREADS = """
    import sys
    import sysconfig
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys._is_gil_enabled = lambda: False

    import torch

    import cachetune
    from cachetune.runtime.dispatch import native
    from tests.doubles import under_triton
    from tests.runner.kernels import blocks, grid, tuned

    under_triton.plug_in(Path.cwd())
    tuner = tuned(configs=blocks(32, 64))
    sys.setswitchinterval(1e-5)

    def launch(thread):
        x, n = torch.zeros(64), 16 + thread % 2
        return frozenset(tuner[grid](x, n).hash for _ in range(5000))

    with ThreadPoolExecutor(4) as threads:
        binaries = list(threads.map(launch, range(4)))
    assert [len(each) for each in binaries] == [1] * 4, binaries
    assert binaries[0] == binaries[2] != binaries[1] == binaries[3]
    assert "cachetune.runtime.dispatch._dispatch" not in sys.modules
    print(cachetune.stats().fallback_launches, native.obstacle())
"""


def test_four_threads_launch_through_python_without_the_gil(script):
    environment = {"PYTHON_GIL": "0"} if sysconfig.get_config_var("Py_GIL_DISABLED") else {}
    printed = script(_FOUR_THREADS, CUDA_VISIBLE_DEVICES="", **environment).stdout
    assert printed.startswith("20000 Python runs without the GIL")


class Interleaving(float):
    """Runs `meanwhile` after a total has been read, and before the sum is written."""

    def __new__(cls, meanwhile):
        amount = super().__new__(cls, 1.0)
        amount.meanwhile = meanwhile
        return amount

    def __radd__(self, total):
        self.meanwhile()
        return total + 1.0


def test_no_count_is_lost_between_threads(counted):
    other = threading.Thread(target=counters.add, args=("compile_seconds",))

    def let_the_other_count():
        other.start()
        time.sleep(0.1)

    counters.add("compile_seconds", Interleaving(let_the_other_count))
    other.join()
    assert counted.compile_seconds == pytest.approx(2)


def test_a_child_forked_while_another_thread_counts_starts_from_zero(fork):
    tick, counting, forked = counters.ticker("fallback_launches"), threading.Event(), threading.Event()
    amount = Interleaving(lambda: counting.set() or forked.wait(60))
    other = threading.Thread(target=counters.add, args=("compile_seconds", amount))

    def child():
        tick()
        assert [counters.stats().fallback_launches for _ in range(2)] == [1, 1]

    tick()
    other.start()
    counting.wait(60)
    process = fork(child)
    forked.set()
    process.join(30)
    assert process.exitcode == 0


def holds_if_emptied_at(moment, container):
    """The container loses its items before that instruction, as it could to another thread."""
    hold, steps = guards.checker([guards.watch_contents(container)]), iter(range(moment))

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if next(steps, None) is None:
            container.clear()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return hold()
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("container", [[1, 2], {"a": 1, "b": 2}])
def test_a_container_that_empties_during_the_check_raises_nothing(container):
    assert {holds_if_emptied_at(moment, container.copy()) for moment in range(80)} == {False, True}


def test_tritons_launchers_are_built_one_at_a_time(monkeypatch):
    module = types.SimpleNamespace()

    def launcher_cls(source, metadata):
        module.launch = source
        time.sleep(0.05)
        return module.launch

    def launcher_of(source):
        kernel = object.__new__(loaded.StoredKernel)
        vars(kernel).update(module=1, _run=None, src=source, metadata=None)
        return kernel.run

    active = types.SimpleNamespace(launcher_cls=launcher_cls)
    monkeypatch.setattr(loaded, "driver", types.SimpleNamespace(active=active))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(launcher_of, range(4))) == [0, 1, 2, 3]
