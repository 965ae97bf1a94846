import logging

import pytest


@pytest.fixture
def warned(caplog):
    """`warned()` lists cachetune's warnings so far."""
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "cachetune" and r.levelno >= logging.WARNING
    ]
