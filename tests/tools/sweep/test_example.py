import json

import pytest
import torch

from examples import moe
from tests.releases.common import python


def test_the_example_writes_a_table_that_drops_into_a_server(tmp_path, command, device):
    if device == "cuda":
        pytest.skip("on a GPU it is a whole sweep, as in benchmarks/moe_sweep.py")
    assert python("-m", "examples.moe", tmp_path / "moe.json").count("matches torch") == 2
    done = command("table", "convert", tmp_path / "moe.json", "--to", "vllm", "-o", tmp_path / "out")
    written = json.loads((tmp_path / "out" / "E=2,N=32,device_name=interpreter.json").read_text())
    assert (done.code, done.err, list(written)) == (0, "", ["1", "32"])


@pytest.mark.parametrize("config", [moe.DEFAULT, moe.CONFIGS[4]], ids=["default", "grouped"])
def test_the_layer_is_right_at_sizes_that_fit_no_tile(installed, config):
    inputs = moe.random_inputs(M=21, E=3, N=40, K=72, top_k=2)
    torch.testing.assert_close(moe.fused_moe(inputs, config), moe.in_torch(inputs), rtol=3e-2, atol=3e-2)
