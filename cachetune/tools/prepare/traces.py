"""Removes the traces that a dry run leaves in the program.

Fake tensors keep every real tensor's data as it is. But the program's Python does run: it clears gradients,
creates an optimizer's state, and puts fake tensors into its caches.
"""

import argparse
import collections
import contextlib
import gc
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cachetune._torch import fakes
from cachetune.runtime.dry_runs import Unlaunched
from cachetune.tools.prepare import torch_state
from cachetune.tools.prepare.holders import Groups, Holders, namespaces

_MADE_UP = (fakes.FakeTensor, fakes.Address, Unlaunched)
_TRAINING_STATE = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.GradScaler,
)
_NOT_THE_PROGRAMS = {*sys.stdlib_module_names, "torch", "triton", "sympy", "networkx", "cachetune"}
"""Their objects are most of a process's, and the program keeps nothing in them."""
_FROZEN_BY_PYTHON = 5000
"""Python 3.12 freezes some hundred objects by itself. Far more are from the program's `gc.freeze`."""


def _is_the_programs(kind: type) -> bool:
    if issubclass(kind, (*_TRAINING_STATE, torch.Tensor, types.SimpleNamespace, argparse.Namespace)):
        return True
    package = str(getattr(kind, "__module__", "builtins")).partition(".")[0]
    return package not in _NOT_THE_PROGRAMS and not issubclass(kind, type)


def _by_type(objects: Sequence[object]) -> Groups:
    found = collections.defaultdict(list)
    for each in objects:
        found[id(type(each))].append(each)  # some classes cannot be hashed
    return [(type(group[0]), group) for group in found.values()]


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
        groups = _by_type(objects)
        self._holders = Holders(groups, [(kind, found) for kind, found in groups if _is_the_programs(kind)])
        self._training = [
            each for kind, found in groups if issubclass(kind, _TRAINING_STATE) for each in found
        ]
        self._undo = contextlib.ExitStack()
        torch_state.keep(groups, self._undo)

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
        self._holders.put_back(namespaces(self._training))
        self._undo.close()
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
    was_frozen, was_enabled = gc.get_freeze_count() > _FROZEN_BY_PYTHON, gc.isenabled()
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
