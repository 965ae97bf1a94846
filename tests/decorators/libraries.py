"""Runs one operator of fla or Liger under `install()`, then on stock Triton, and compares the two.

Each config list is cut to three, to save compiling. Stock Triton finds the winners in `cache`.
"""

import gc
import sys

import torch
from triton.runtime.autotuner import Autotuner

import cachetune
from cachetune.runtime.dispatch import native


def random(*shape, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_()


def simple_gla():
    from fla.ops.simple_gla import chunk_simple_gla

    return lambda *a: chunk_simple_gla(*a)[0], [random(1, 256, 2, 64) for _ in range(3)]


def delta_rule():
    from fla.ops.delta_rule import chunk_delta_rule

    beta = torch.rand(1, 256, 2, device="cuda").bfloat16().requires_grad_()
    return lambda *a: chunk_delta_rule(*a)[0], [*(random(1, 256, 2, 64, scale=0.1) for _ in range(3)), beta]


def dyt():
    from liger_kernel.ops.dyt import LigerDyTFunction

    return LigerDyTFunction.apply, [random(64, 2048), random(1), random(2048), random(2048)]


def mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    def both(*inputs):
        return LigerMLPFunction.apply(*inputs) + LigerMLPFunction.apply(
            *(tensor.detach() for tensor in inputs)
        )

    weights = [random(512, 256, scale=0.1), random(512, 256, scale=0.1), random(256, 512, scale=0.1)]
    return both, [random(2, 256, 256), *weights]


def moe():
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    weights, experts = torch.rand(256, 4, device="cuda").topk(2)

    def routed(x, up, down, weights):
        return LigerFusedMoEFunction.apply(x, up, down, experts.int(), weights)

    projections = [random(4, 512, 256, scale=0.1), random(4, 256, 256, scale=0.1)]
    return routed, [random(256, 256), *projections, weights.bfloat16().requires_grad_()]


def int8_matmul():
    from liger_kernel.ops.experimental.mm_int8int2 import matmul

    a = torch.randint(-100, 100, (256, 1024), device="cuda", dtype=torch.int8)
    return matmul, [a, torch.randint(0, 255, (256, 256), device="cuda", dtype=torch.uint8)]


def main(name):
    cachetune.install()
    operator, inputs = globals()[name]()
    for tuner in [found for found in gc.get_objects() if issubclass(type(found), Autotuner)]:
        tuner.configs = tuner.configs[:: max(1, len(tuner.configs) // 3)][:3]

    def step():
        output = operator(*inputs)
        return [
            output,
            *(torch.autograd.grad(output, inputs, output.detach()) if output.requires_grad else ()),
        ]

    cold, _, _ = step(), step(), step()
    before, from_c = cachetune.stats(), sum(native.extension.launches())
    warm, after = step(), cachetune.stats()
    direct = sum(native.extension.launches()) - from_c
    cachetune.uninstall()
    stock = step()
    assert before.searches > 0 and before.stand_ins == 0 and cachetune.stats() == after
    for ours in (cold, warm):
        for mine, theirs in zip(ours, stock, strict=True):
            torch.testing.assert_close(
                mine, theirs, rtol=1.6e-2, atol=1.6e-2 * theirs.float().abs().mean().item()
            )
    counters = ("direct_launches", "fallback_launches", "jit_launches")
    total = sum(getattr(after, name) - getattr(before, name) for name in counters)
    print(f"{name}: {before.searches} searches; {direct} of {total} warm launches are direct")


if __name__ == "__main__":
    main(sys.argv[1])
