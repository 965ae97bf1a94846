import threading

import pytest

import cachetune
from cachetune.compiler import builds
from cachetune.compiler.pool import CANCELLED, pool
from cachetune.compiler.schedule import Priority
from cachetune.core import settings
from tests import kernels
from tests._triton.test_compiles import F32, variant
from tests.watching import wait_until


def submit(block, priority=Priority.NORMAL):
    return builds.submit(variant(kernels.mark, F32, 5, block), str(block), settings.current(), priority)


@pytest.fixture
def gate(monkeypatch):
    """The pool's only worker is held on a first build until `gate.set()`."""
    cachetune.configure(jobs=1)
    gate, held, run = threading.Event(), threading.Event(), pool()._run

    def run_later(task, worker):
        if not held.is_set():
            held.set()
            gate.wait(200)
        return run(task, worker)

    monkeypatch.setattr(pool(), "_run", run_later)
    submit(1000)
    wait_until(held.is_set)
    yield gate
    gate.set()
    assert cachetune.wait_for_compiles(200)


def test_an_urgent_build_passes_the_queue(gate):
    queued, urgent = submit(1001), submit(1002, Priority.URGENT)
    builds.wait_for_any([urgent], 60)
    assert urgent.outcome.code and queued.outcome is None


def test_a_queued_build_is_hurried_when_it_becomes_urgent(gate):
    first, second = submit(1001), submit(1002)
    builds.wait_for_any([submit(1002, Priority.URGENT)], 60)
    assert second.outcome.code and first.outcome is None


def test_a_cancelled_build_is_not_compiled_and_can_be_submitted_again(gate, counted):
    build = submit(1001)
    build.cancel()
    gate.set()
    assert cachetune.wait_for_compiles(200) and (build.outcome, counted.compiles) == (CANCELLED, 1)
    assert submit(1001).binary().code


def test_a_compile_goes_on_while_another_build_wants_it(gate):
    dropped, wanted = submit(1001), submit(1001)
    dropped.cancel()
    dropped.cancel()
    gate.set()
    assert wanted.binary().code
