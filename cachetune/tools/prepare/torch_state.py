"""Keeps the state that lies outside Python's containers: switches, random states and autograd's notes."""

import contextlib
import random
from collections.abc import Iterable

import numpy as np
import torch

from cachetune._torch import as_base_class, fakes
from cachetune.tools.prepare.holders import Groups


def _keep_switches(stack: contextlib.ExitStack) -> None:
    stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    for device in ("cpu", "cuda"):
        stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))


def _keep_random_states(objects: Groups, stack: contextlib.ExitStack) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    stack.callback(np.random.set_state, np.random.get_state())
    for kind, found in objects:
        for each in found if kind is random.Random else ():
            stack.callback(each.setstate, each.getstate())
        for each in found if issubclass(kind, np.random.BitGenerator) else ():
            stack.callback(setattr, each, "state", each.state)


def _put_back_leaf(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    # A view cannot be detached, and follows its base.
    with contextlib.suppress(RuntimeError), as_base_class():
        if not tensor.is_leaf:  # it was written in place, from a tensor that needs a gradient
            tensor.detach_()
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if tensor.grad is not grad:
            tensor.grad = grad


def _keep_autograd_state(tensors: Iterable[torch.Tensor], stack: contextlib.ExitStack) -> None:
    """Versions go back first, as torch refuses to look at some views whose base has been written."""
    versions = contextlib.ExitStack()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # it is such a view, or was made in inference mode
            versions.enter_context(fakes.keep_version(tensor))
        with contextlib.suppress(RuntimeError):
            if tensor.is_leaf:
                stack.callback(_put_back_leaf, tensor, tensor.requires_grad, tensor.grad)
            elif tensor.retains_grad:
                stack.callback(setattr, tensor, "grad", tensor.grad)
    stack.enter_context(versions)


def keep(objects: Groups, stack: contextlib.ExitStack) -> None:
    """Closing `stack` puts it all back."""
    _keep_switches(stack)
    _keep_random_states(objects, stack)
    real = [
        found for kind, found in objects if issubclass(kind, torch.Tensor) and kind is not fakes.FakeTensor
    ]
    with as_base_class():
        _keep_autograd_state([tensor for found in real for tensor in found], stack)
