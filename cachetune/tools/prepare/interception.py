"""Keeps every launch of a dry run from the GPU, whether or not cachetune is installed."""

import contextlib
from typing import Any

import torch

from cachetune._torch import fakes
from cachetune._triton.autotuner import Autotuner, JITFunction
from cachetune._triton.launchers import launching_methods
from cachetune.core import events, log
from cachetune.core.patching import Method, wrapped
from cachetune.decorators.autotune import tuner_of
from cachetune.decorators.install import is_installed
from cachetune.decorators.jit import plain_of
from cachetune.runtime import dry_runs

_REFUSED = (
    (Autotuner, "_bench", "times a config with a tuner that cachetune does not serve"),
    (torch.cuda.CUDAGraph, "capture_begin", "captures a CUDA graph"),
    (torch.cuda.CUDAGraph, "replay", "replays a CUDA graph"),
    (torch.UntypedStorage, "resize_", "resizes a storage"),
    (torch.utils, "swap_tensors", "swaps two tensors"),
    (torch, "save", "saves tensors"),
)


def _advise_install() -> None:
    if not is_installed():
        message = (
            "prepare: the kernels of triton.jit and triton.autotune use what it compiles only after install()"
        )
        log.once("prepared without install", message)


def _run_tuned(previous: Method, owner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    tuner = None if dry_runs.current() is None else tuner_of(owner)
    if tuner is None:
        return previous(owner, *args, **kwargs)
    _advise_install()
    return tuner.launcher.dispatcher(*args, **kwargs)


def _run_plain(previous: Method, function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    if dry_runs.current() is None:
        return previous(function, *args, **kwargs)
    _advise_install()
    return plain_of(function).launcher.dispatcher(*args, **kwargs)


def _skip(previous: Method, /, *args: Any, **kwargs: Any) -> Any:
    run = dry_runs.current()
    return previous(*args, **kwargs) if run is None else run.take()


def _refusing(action: str) -> Method:
    def refuse(previous: Method, /, *args: Any, **kwargs: Any) -> Any:
        dry_runs.refuse(action)
        return previous(*args, **kwargs)

    return refuse


def _add_hook(previous: Method, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not fakes.is_fake(tensor):
        dry_runs.refuse("adds a hook to a real tensor")
    return previous(tensor, *args, **kwargs)


def _call_module(previous: Method, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Some modules keep state in C++, in storages or in their class, where it could not be put back."""
    if dry_runs.current() is not None:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return module.module(*args, **kwargs)
        if any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__):
            dry_runs.refuse("calls a module that FSDP has sharded")
        if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
            dry_runs.refuse("calls a lazy module for the first time")
    return previous(module, *args, **kwargs)


def intercept(stack: contextlib.ExitStack) -> None:
    """Until `stack` closes. Other threads' calls go on as before, but through Python."""
    stack.callback(events.subscribe(lambda event: None, launches=True))  # no route launches from C
    stack.enter_context(wrapped(Autotuner, "run", _run_tuned))
    stack.enter_context(wrapped(JITFunction, "run", _run_plain))
    stack.enter_context(wrapped(torch.nn.Module, "__call__", _call_module))
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        stack.enter_context(wrapped(torch.Tensor, name, _add_hook))
    for owner, name in launching_methods():
        stack.enter_context(wrapped(owner, name, _skip))
    for owner, name, action in _REFUSED:
        stack.enter_context(wrapped(owner, name, _refusing(action)))
