import time

import pytest
import torch

import cachetune
from examples import moe
from tests.tools.sweep.functions import spin

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("waits", [False, True])
def test_the_hosts_time_does_not_count(warned, waits):
    out = torch.zeros(1, device="cuda")

    def run(config):
        spin[(1,)](out, config["STEPS"])
        if waits:
            out.item()
        time.sleep(config["NAP"])
        spin[(1,)](out, config["STEPS"])

    configs = [{"STEPS": 2**17, "NAP": 0}, {"STEPS": 2**10, "NAP": 0.02}]
    assert cachetune.sweep(lambda: run, configs, [{}], name="f").lookup("f").kwargs == configs[1]
    assert any("waits for the GPU" in message for message in warned()) == waits


def test_torchs_own_kernels_count():
    out, large = torch.zeros(1, device="cuda"), torch.zeros(2**28, device="cuda")

    def run(config):
        large[: config["FILLED"]].add_(1)
        spin[(1,)](out, config["STEPS"])

    configs = [{"STEPS": 2**6, "FILLED": 2**28}, {"STEPS": 2**11, "FILLED": 1}]
    assert cachetune.sweep(lambda: run, configs, [{}], name="f").lookup("f").kwargs == configs[1]


CRASHING = """
    import cachetune
    from tests.tools.sweep.functions import spinning

    configs = [{"STEPS": steps} for steps in (32, 4096, 65536)]
    print(cachetune.sweep(spinning, configs, [{"wild": 32}], name="f").lookup("f", wild=32).kwargs)
"""


def test_a_config_that_crashes_is_named_and_left_out_by_the_next_start(script):
    first = script(CRASHING, check=False)
    assert "[STEPS=32, num_warps=4, num_stages=3] took the GPU down" in first.stderr
    assert script(CRASHING).stdout == "{'STEPS': 4096}\n"


def test_the_moe_example_is_verified_and_serves_other_batches():
    layer = {"E": 6, "N": 200, "K": 328, "top_k": 2}
    keys = [{"M": M, **layer} for M in (1, 700)]
    table = cachetune.sweep(moe.setup, moe.CONFIGS[::71], keys, name=moe.NAME, verify=moe.reference)
    inputs = moe.random_inputs(1500, **layer)
    assert table.lookup(moe.NAME, M=1500, **layer) is not None
    torch.testing.assert_close(moe.tuned_moe(inputs, table), moe.in_torch(inputs), rtol=3e-2, atol=3e-2)
