import importlib.util
import re

import pytest

pytestmark = pytest.mark.gpu

OPERATORS = {"fla": ["simple_gla", "delta_rule"], "liger_kernel": ["dyt", "mlp", "moe", "int8_matmul"]}


@pytest.mark.parametrize(
    ("library", "name"), [(lib, name) for lib, names in OPERATORS.items() for name in names]
)
def test_outputs_and_gradients_are_those_of_stock_triton(script, record_property, library, name):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    printed = script(f"from tests.decorators import libraries; libraries.main({name!r})").stdout
    record_property("launches", printed.strip())
    share = re.search(r"(\d+) of (\d+) warm launches are direct", printed)
    assert share, printed
    direct, total = map(int, share.groups())
    assert direct == total > 0
