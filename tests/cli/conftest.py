from tests.fleet.conftest import command

__all__ = ["command"]
