import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples.codegen import fuse


def test_the_second_process_starts_warm(tmp_path):
    command = [sys.executable, "-m", "examples.demo", "--folder", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    cold, warm = done.stdout.split("Second process")
    assert cold.count("matches torch") == warm.count("matches torch") == 3
    assert " 2 searches" in cold
    assert " 0 searches, 0 configs timed, 0 compiles" in warm


def row_maximum(x):
    return (-x.relu() - 1).amax(-1, keepdim=True)


def inverse_norm(x):
    return torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("function", [row_maximum, inverse_norm])
def test_other_functions_fuse(device, tmp_path, function):
    x = torch.randn(5, 37, device=device)
    torch.testing.assert_close(fuse(function, [x], tmp_path)(x), function(x))


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: x.sum(0), "keepdim"), (lambda x: x.cos(), "cannot generate")]
)
def test_what_cannot_be_generated_is_named(tmp_path, function, message):
    with pytest.raises(ValueError, match=message):
        fuse(function, [torch.ones(2, 2)], tmp_path)
