import time

import pytest

from cachetune.core import origin


@pytest.fixture
def restart(monkeypatch):
    """`restart()` makes this a process that began just now. Use a new tuner after it."""

    def begin():
        now = time.time()
        monkeypatch.setattr(origin, "started", lambda: now)

    return begin
