import pytest

from cachetune.core import log
from cachetune.store import locks
from tests.store import samples


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """What cachetune has said during this test."""
    messages = []
    monkeypatch.setattr(log, "_said", {})
    monkeypatch.setattr(log, "say", lambda level, message: messages.append(message))
    return messages


@pytest.fixture
def store(tmp_path):
    return samples.make_store(tmp_path / "store")


@pytest.fixture
def spawn():
    """`samples.python`, with every process ended after the test."""
    started = []

    def start(code, *arguments):
        started.append(samples.python(code, *arguments))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1.0)
