"""A small training step: a tuned kernel in the forward pass, and a plain one in the backward pass."""

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from tests.kernels import blocks, covering


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index, index < n), index < n)


tuned_scale = triton.autotune(blocks(16, 32), ["n"])(scale)


def make_double():
    tuned, plain = (
        triton.autotune(blocks(16, 32, 64), ["n"])(triton.jit(scale.fn)),
        triton.jit(scale.fn),
    )

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            out = torch.empty_like(x)
            tuned[covering(x.numel())](x, out, x.numel())
            return out

        @staticmethod
        def backward(context, upstream):
            upstream = upstream.contiguous()
            out = torch.empty_like(upstream)
            plain[(triton.cdiv(out.numel(), 128),)](upstream, out, out.numel(), BLOCK=128)
            return out

    return Double.apply


class Training:
    def __init__(self, device="cpu", **options):
        torch.manual_seed(0)
        layers = (torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
        self.model = torch.nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1, **options)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.double = make_double()

    def __call__(self, batch):
        self.optimizer.zero_grad()
        loss = self.double(self.model(batch)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss


@pytest.fixture
def gpu(simulated):
    """With real compiles, under `install()`."""
    simulated.compiles = True
    cachetune.install()
    yield simulated
    cachetune.uninstall()
    assert cachetune.wait_for_compiles(200)
