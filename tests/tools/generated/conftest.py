from tests.tools.manifest.conftest import command, deployed, work  # noqa: F401
