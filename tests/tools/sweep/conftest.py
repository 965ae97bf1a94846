from tests.tools.manifest.conftest import command, installed, library

__all__ = ["command", "installed", "library"]
