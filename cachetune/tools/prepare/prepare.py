"""Runs a function on fake tensors, and starts the compiles of the Triton calls in it."""

import contextlib
import dataclasses
import logging
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

import cachetune
from cachetune._torch import fakes
from cachetune._triton import toolchain
from cachetune.core import log, process, settings
from cachetune.core.errors import first_line
from cachetune.runtime import dry_runs, head_start
from cachetune.tools.prepare import interception, traces

_one_at_a_time = process.Part(threading.Lock)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What `prepare` found."""

    calls: int
    """Calls of Triton kernels, with repeats."""
    complete: bool
    """Whether the function ran to its end."""
    reason: str | None = None
    """If it did not, where it stopped and why."""


def _place(error: BaseException) -> str:
    """The last line of the program's own, or of a library's."""
    homes = (*torch.__path__, *cachetune.__path__, str(toolchain.ROOT), contextlib.__file__)
    ours = tuple(home + os.sep * os.path.isdir(home) for home in homes)
    frames = traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(ours)), frames[-1])
    return f"{frame.filename}, line {frame.lineno}, in {frame.name}"


def _cause(error: BaseException) -> str:
    if isinstance(error, fakes.NEEDS_DATA):
        return f"it needs a tensor's real data, for {first_line(error)}"
    if isinstance(error, (dry_runs.NeedsRealRun, fakes.NoAddress)):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"


def _run_dry(function: Callable[..., object], args: Any, kwargs: Any) -> Prepared:
    with contextlib.ExitStack() as stack:
        made_up = fakes.Fakes()
        run = dry_runs.DryRun(made_up.numbered, stack)
        try:
            args, kwargs = made_up.of((args, kwargs))
            interception.intercept(stack)
            stack.enter_context(run.in_this_thread())
            made_up.activate(stack)
            function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            return Prepared(run.calls, False, log.printable(f"{_place(error)}: {_cause(error)}"))
        return Prepared(run.calls, True)


def prepare(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Prepared:
    """Run `function(*args, **kwargs)` without any effect, and start the compiles of its Triton calls.

    It returns once they are queued. Within `record`, the calls go to the manifest too. If the function
    raises or needs real data, the result says where, and what was found until then is kept. Its Python does
    run: tensors, modules, optimizers and random states stay as they are, but a counter or an iterator moves.

    It needs real data where it reads a computed value, passes a tensor's address on, reads a kernel that a
    launch returned, or times a kernel. It also stops before a CUDA graph, `torch.save`, a hook on a real
    tensor, a storage's resize, a lazy module's first call and a module that FSDP has sharded.

    A global, attribute, closure or container that was given a fake tensor is put back with the rest of its
    owner, and such an `lru_cache` is cleared. `DistributedDataParallel` runs its inner module, and
    `torch.compile` runs eagerly.
    """
    if not callable(function):
        raise TypeError(
            f"prepare takes the function itself and then its arguments, not a {type(function).__name__}"
        )
    dry_runs.refuse("calls prepare")
    head_start.begin(settings.current())
    with _one_at_a_time(), traces.watched() as watched:
        try:
            prepared = _run_dry(function, args, kwargs)
        finally:
            left = watched.remove()
    if left:
        message = f"prepare: the program has kept {left} fake tensor(s) where they cannot be taken out"
        log.say(logging.WARNING, f"{message}, such as in a generator. Using one raises an error")
    if prepared.reason is not None:
        log.say(logging.WARNING, f"prepare stopped after {prepared.calls} call(s), at {prepared.reason}")
    return prepared
