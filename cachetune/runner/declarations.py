"""What users declare about kernels that cachetune cannot find out for itself."""

import dataclasses
import inspect
import weakref
from typing import Any, TypeVar

from cachetune._triton.kernel import Kernel
from cachetune.runner.ranks import ALONE, Gather, Ranks, RanksInStep

KernelT = TypeVar("KernelT")


@dataclasses.dataclass(frozen=True)
class Declaration:
    repeatable: bool = False
    ranks: Ranks = ALONE


_declared: weakref.WeakKeyDictionary[Any, Declaration] = weakref.WeakKeyDictionary()
state = {"epoch": object()}
"""Replaced by each declaration, so that tuners think again about their stand-ins."""


def _python_function(kernel: Any) -> Any:
    function = kernel
    while not inspect.isfunction(function) and hasattr(function, "fn"):
        function = function.fn
    if function is kernel or not inspect.isfunction(function):
        raise TypeError(f"kernel must be a @triton.jit function or a tuner of one, not {kernel!r}")
    return function


def declare(kernel: KernelT, *, repeatable: bool = False, gather: Gather | None = None) -> KernelT:
    """Say how a kernel may be timed, and return it.

    `repeatable`: it writes through pointers that it loads from memory, and running it many times
    does no harm. `gather`: it talks to other ranks, which must all time it together. The function
    takes this rank's list of numbers and returns every rank's.
    """
    if gather is not None and not callable(gather):
        raise TypeError(f"gather must be a function, not {gather!r}")
    ranks = ALONE if gather is None else RanksInStep(gather)
    _declared[_python_function(kernel)] = Declaration(bool(repeatable), ranks)
    state["epoch"] = object()
    return kernel


def declared(kernel: Kernel) -> Declaration:
    return _declared.get(kernel.function, Declaration())
