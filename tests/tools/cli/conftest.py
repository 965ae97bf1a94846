from tests.tools.manifest.conftest import command

__all__ = ["command"]
