"""Nothing that cachetune does breaks a graph capture, in this thread or another."""

import contextlib
import gc
import threading

import pytest
import torch

import cachetune
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.driver import Allocation
from cachetune.runtime.backends.gpu import NvidiaGpu
from tests.runner.kernels import blocks, check_double, double, erring, grid, increment, tuned
from tests.runner.test_on_gpu import SPILLING, centre


@pytest.fixture
def broken(driver):
    """Some thread is capturing. `broken()` counts the driver calls that would have ended that."""
    driver.variable("capturing").value = 1
    driver.variable("captures_broken").value = 0
    yield lambda: driver.variable("captures_broken").value
    driver.variable("capturing").value = 0


def test_a_search_unloads_its_trials_beside_a_capture(driver, broken):
    unloaded = driver.variable("modules_unloaded").value
    tuned(configs=blocks(32, 64))[grid](torch.zeros(100), 100)
    assert driver.variable("modules_unloaded").value == unloaded + 2 and broken() == 0
    driver._driver.library.cuModuleUnload(0)
    assert broken() == 1, "the thread is left in the mode that it had"


def test_the_finalizer_of_a_copy_frees_it_beside_a_capture(driver, broken, monkeypatch):
    freed = driver.variable("allocations_freed").value
    monkeypatch.setattr(driver, "drain", lambda: pytest.fail("the current stream may be capturing"))
    Allocation(0x7000_0000_0000, 16, driver._free)
    assert driver.variable("allocations_freed").value == freed + 1 and broken() == 0


@contextlib.contextmanager
def captured(mode):
    """Captures `x += 1` around the block, and checks the replay."""
    x, graph = torch.zeros(8, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        x.add_(1)
        yield
        x.add_(1)
    graph.replay()
    assert x.eq(3).all()


def in_another_thread(work, stream):
    errors = []

    def run():
        try:
            with torch.cuda.stream(stream):
                work()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert not errors, errors


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["thread_local", "global"])
def test_cold_keys_in_one_thread_leave_anothers_capture_alone(counted, mode):
    small, large = torch.zeros(100, device="cuda"), torch.zeros(2**22, device="cuda")
    row, centred, doubled = torch.randn(3, 16384, device="cuda")

    def meet_cold_keys():
        tuned()[grid](small, 100)
        tuned(configs=blocks(256, 512), restore_value=["x"])[grid](large, 1000)
        tuned(double, erring(0.0, 0.0), verify=True)[grid](row, doubled, len(row))
        cachetune.autotune(SPILLING, key=[])(centre)[(1,)](row, centred)
        generated = cachetune.cached_autotune(blocks(128))(increment)
        generated[grid](small, 100)
        assert generated.bench(generated.launchers[0], small, 100, grid=grid) > 0

    stream = torch.cuda.Stream()
    with captured(mode):
        in_another_thread(meet_cold_keys, stream)
    stream.synchronize()
    assert counted.searches == 4 and small.eq(2).all() and large.sum() == 1000
    assert torch.equal(doubled, row * 2) and torch.equal(centred, row - row.max())


@pytest.mark.gpu
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_copy_that_a_hook_kept_can_be_dropped_during_a_capture(monkeypatch, elsewhere):
    kept, freed, free = [], [], NvidiaGpu._free
    monkeypatch.setattr(NvidiaGpu, "_free", lambda gpu, address: (free(gpu, address), freed.append(address)))
    check_double(
        tuned(double, erring(0.0, 0.0), pre_hook=lambda values, **_: kept.append(values)), 100, "cuda"
    )
    gc.collect()
    address = kept[0]["out"].data_ptr()
    freed.clear()
    with captured("global"):
        if elsewhere:
            in_another_thread(kept.clear, None)
        else:
            kept.clear()
    assert freed and not selection.current_gpu()._driver.can_reach(address)


@pytest.mark.gpu
def test_a_drain_waits_for_other_streams():
    other, backend = torch.cuda.Stream(), selection.current_gpu()
    with torch.cuda.stream(other):
        torch.cuda._sleep(2 * 10**9)
    assert not other.query()
    backend.drain()
    assert other.query()
