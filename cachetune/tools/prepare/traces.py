"""Removes the traces that a dry run leaves in the program.

Fake tensors keep every real tensor's data as it is. But the program's Python does run: it clears gradients,
creates an optimizer's state, and puts fake tensors into its caches.
"""

import argparse
import collections
import contextlib
import gc
import random
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cachetune._torch import as_base_class, fakes
from cachetune.runtime.dry_runs import Unlaunched
from cachetune.tools.prepare.holders import ByType, Holders, namespaces

_MADE_UP = (fakes.FakeTensor, fakes.Address, Unlaunched)
_TRAINING_STATE = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.GradScaler,
)
_STATE_DEPTH = 3
"""From an optimizer's `__dict__` to its list of groups, to one group, to its parameters."""
_NOT_THE_PROGRAMS = {*sys.stdlib_module_names, "torch", "triton", "sympy", "networkx", "cachetune"}
"""Their objects are most of a process's, and the program keeps nothing in them."""


def _is_the_programs(kind: type) -> bool:
    if issubclass(kind, (*_TRAINING_STATE, torch.Tensor, types.SimpleNamespace, argparse.Namespace)):
        return True
    package = str(getattr(kind, "__module__", "builtins")).partition(".")[0]
    return package not in _NOT_THE_PROGRAMS and not issubclass(kind, type)


def _by_type(objects: Sequence[object]) -> ByType:
    found = collections.defaultdict(list)
    for each in objects:
        found[type(each)].append(each)
    return found


def _keep_random_states(stack: contextlib.ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _put_back_leaf(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if not tensor.is_leaf:  # it was written in place, from a tensor that needs a gradient
        with contextlib.suppress(RuntimeError):  # a view follows its base
            tensor.detach_()
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _keep_autograd_state(tensor: torch.Tensor, stack: contextlib.ExitStack) -> None:
    if not tensor.is_inference():
        stack.enter_context(fakes.keep_version(tensor))
    if tensor.is_leaf:
        stack.callback(_put_back_leaf, tensor, tensor.requires_grad, tensor.grad)
    elif tensor.retains_grad:
        stack.callback(setattr, tensor, "grad", tensor.grad)


def _leading_to(ends: list[Any], among: list[Any]) -> set[int]:
    """The ids of `ends`, and of those `among` that refer to one of them, directly or through one another."""
    referrers = collections.defaultdict(list)
    for each in among:
        for referent in gc.get_referents(each):
            referrers[id(referent)].append(id(each))
    found, fresh = set(), list(map(id, ends))
    while fresh:
        found.add(last := fresh.pop())
        fresh += referrers.pop(last, ())
    return found


class Traces:
    """The state from before the run."""

    def __init__(self, objects: Sequence[object]) -> None:
        by_type = _by_type(objects)
        instances = {kind: found for kind, found in by_type.items() if _is_the_programs(kind)}
        self._holders = Holders(by_type, instances)
        self._training = [
            each for kind in instances if issubclass(kind, _TRAINING_STATE) for each in instances[kind]
        ]
        self._undo = contextlib.ExitStack()
        _keep_random_states(self._undo)
        with as_base_class():
            for kind, found in instances.items():
                for tensor in (
                    found if issubclass(kind, torch.Tensor) and kind is not fakes.FakeTensor else ()
                ):
                    _keep_autograd_state(tensor, self._undo)

    def _made_up(self) -> list[Any]:
        gc.collect()
        return [each for each in gc.get_objects() if issubclass(type(each), _MADE_UP)]

    def _let_go_of(self, made_up: list[Any]) -> None:
        """A module that the run imported stays, whatever it holds."""
        modules = {id(found) for found in namespaces(list(sys.modules.values()))}
        new = [each for each in gc.get_objects() if each not in self._holders and id(each) not in modules]
        unwanted = _leading_to(made_up, new)
        gc.unfreeze()  # or no class would be found as the owner of its dict
        self._holders.let_go_of(unwanted)

    def remove(self) -> int:
        """Gives the number of fake tensors that the program still holds."""
        with as_base_class():
            self._undo.close()
        for namespace in namespaces(self._training):
            self._holders.put_back(namespace, _STATE_DEPTH)
        made_up = self._made_up()
        if not made_up:
            return 0
        left = weakref.WeakValueDictionary({id(each): each for each in made_up if fakes.is_fake(each)})
        self._let_go_of(made_up)
        del made_up
        if left:
            gc.collect()
        return len(left)


@contextlib.contextmanager
def watched() -> Iterator[Traces]:
    """Within it the collector lists only the objects that are made from now on, and is quick for that."""
    was_frozen, was_enabled = gc.get_freeze_count() > 0, gc.isenabled()
    gc.disable()
    try:
        gc.unfreeze()
        traces = Traces(gc.get_objects())
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
    try:
        yield traces
    finally:
        gc.freeze() if was_frozen else gc.unfreeze()
