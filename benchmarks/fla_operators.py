"""Training steps of fla-core's operators on random bf16 data: forward, then the gradients of all inputs."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

SHAPES = {
    "gla": (1, 512, 4, 128),
    "delta_rule": (2, 2048, 8, 128),
    "gated_delta_rule": (1, 4096, 16, 128),
    "retention": (2, 1024, 4, 256),
}
"""Batch, tokens, heads and head size, by the name after `chunk_`."""


def make_step(name: str, shape: tuple[int, ...] | None = None) -> Callable[..., list[Any]]:
    """The step gives the output and the gradients. It takes another operator to run on the same inputs."""
    import torch
    from torch.nn.functional import logsigmoid, normalize

    chunked = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    torch.manual_seed(0)
    shape = shape or SHAPES[name]
    q, k, v, g, upstream = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(5))
    beta = torch.rand(shape[:3], device="cuda", dtype=torch.bfloat16)
    inputs = {
        "gla": lambda: (q, k, v, logsigmoid(g)),
        "delta_rule": lambda: (q, normalize(k, dim=-1), v, beta),
        "gated_delta_rule": lambda: (q, normalize(k, dim=-1), v, logsigmoid(g[..., 0].float()), beta),
        "retention": lambda: (q, k, v),
    }[name]()
    inputs = [tensor.requires_grad_() for tensor in inputs]
    torch.autograd.grad(q * 2, q, upstream)  # starts autograd's thread for the device

    def step(operator: Callable[..., Any] = chunked) -> list[Any]:
        output = operator(*inputs)[0]
        return [output, *torch.autograd.grad(output, inputs, upstream)]

    return step


def largest_error(results: list[Any], expected: list[Any]) -> float:
    """Relative to each tensor's norm. Raises if it is 2% or more."""
    pairs = zip(results, expected, strict=True)
    errors = [((ours.float() - right.float()).norm() / right.float().norm()).item() for ours, right in pairs]
    if not all(error < 0.02 for error in errors):
        raise AssertionError(f"the step's results are off by {errors}")
    return max(errors)
