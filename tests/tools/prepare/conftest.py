from tests.tools.prepare.steps import gpu as gpu
