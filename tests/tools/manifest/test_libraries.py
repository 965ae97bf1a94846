"""Real libraries' kernels are found again from a manifest, and get the keys that their launches give."""

import pytest
import torch

import cachetune
from tests.tools.manifest.conftest import calls_in


def llama_step(length):
    """On the stand-in driver, so the results mean nothing."""
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    def trained(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    normed = LigerRMSNormFunction.apply(trained(1, length, 128), trained(128), 1e-6)
    heads, angles = normed.view(1, length, 2, 64).transpose(1, 2), trained(1, length, 64).detach()
    q, k = LigerRopeFunction.apply(heads, trained(1, 2, length, 64), angles, angles)
    gated = LigerSiLUMulFunction.apply(q.transpose(1, 2).reshape(length, 128), trained(length, 128))
    labels = torch.zeros(length, dtype=torch.int64)
    loss = LigerFusedLinearCrossEntropyFunction.apply(gated, trained(256, 128), labels)[0]
    (2 * loss + k.sum()).backward()


def test_ligers_llama_runs_sealed_at_another_length(work, tmp_path, installed, driver, script, deployed):
    pytest.importorskip("liger_kernel")
    with cachetune.record(work), cachetune.configure(dir=tmp_path / "recording"):
        llama_step(64)
        llama_step(128)
    assert len({call["name"] for call in calls_in(work)}) == 7
    command_line = "import sys; from cachetune.tools.cli.main import main; sys.exit(main(sys.argv[1:]))"
    script(command_line, "precompile", work, "--target", "sm_90", "--vary", "loss_ptr")
    launches = driver.last.count
    with deployed():
        llama_step(77)
        llama_step(3)  # its second chunk of losses is not aligned
    assert driver.last.count > launches
