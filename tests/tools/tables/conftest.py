from tests.tools.manifest.conftest import command, installed, library, work

__all__ = ["command", "installed", "library", "work"]
