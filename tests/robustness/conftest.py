import logging
import multiprocessing
import signal

import pytest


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
