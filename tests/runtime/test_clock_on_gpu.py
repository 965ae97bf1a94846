"""The real clock tells light work from heavy."""

import pytest
import torch
import triton
import triton.language as tl

import cachetune

pytestmark = pytest.mark.gpu


@triton.jit(do_not_specialize=["position"])
def iterate(x, out, position, STEPS: tl.constexpr):
    """Each step needs the one before it, so the compiler can neither drop nor overlap them."""
    value = tl.load(x)
    for _ in range(STEPS):
        value = value * value + 0.125
    tl.store(out, value)


def test_the_light_config_wins_from_any_position(counted):
    light = triton.Config({"STEPS": 1})
    heavy = [triton.Config({"STEPS": steps}) for steps in (400_000, 600_000)]
    x = torch.full((1,), 0.5, device="cuda")
    for position in range(3):
        configs = heavy.copy()
        configs.insert(position, light)
        kernel = cachetune.autotune(configs, ["position"])(iterate)
        out = torch.zeros(1, device="cuda")
        kernel[(1,)](x, out, position)
        assert kernel.best_config is light
        assert out.item() == 0.375
    assert (counted.searches, counted.configs_timed) == (3, 9)
