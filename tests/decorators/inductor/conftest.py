from tests.tools.manifest.conftest import command, installed, work  # noqa: F401
