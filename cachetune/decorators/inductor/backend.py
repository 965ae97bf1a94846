"""The backend that `torch.compile` finds by its entry point, and the `inductor` setting."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import torch

from cachetune._torch import inductor
from cachetune._torch.inductor import Offered
from cachetune.core import log, settings
from cachetune.core.patching import Method, Patch
from cachetune.decorators.inductor import generated, users
from cachetune.runtime import head_start


def _take(kernel: Offered) -> object | None:
    taken: object | None = None
    if kernel.decorator in generated.GENERATORS:
        taken = generated.take(kernel)
    elif kernel.decorator == "user_autotune":
        taken = users.take(kernel)
    fate = "stays with Inductor" if taken is None else "is taken from Inductor"
    log.say(logging.DEBUG, f"torch.compile: {kernel.name} ({kernel.decorator}) {fate}")
    return taken


def _warn_of_unknown_torch() -> None:
    known = f"{inductor.KNOWN[0]} to {inductor.KNOWN[-1]}"
    message = f"torch.compile is left to Inductor: this is torch {torch.__version__}, and not {known}"
    log.once("unknown torch", message)


def _tuning(backend: Any, graph: Any) -> contextlib.AbstractContextManager[object]:
    """Within the block, cachetune takes the graph's kernels from Inductor's backend."""
    head_start.begin(settings.current())
    inductor.hook(_take)
    return inductor.marked(backend, graph)


def compile_graph(
    graph: Any, inputs: Any, *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    if not inductor.is_known():
        _warn_of_unknown_torch()
        return inductor.compile_plainly(graph, inputs, mode, options)
    backend = inductor.default_backend(mode, options)
    with _tuning(backend, graph):
        return backend(graph, inputs)


vars(compile_graph)["reset"] = inductor.reset_cuda_graphs  # `torch.compiler.reset` calls it


def _by_setting(patch: Patch) -> Method:
    def call(backend: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_on = patch.active and settings.current().inductor
        with _tuning(backend, graph) if is_on else contextlib.nullcontext():
            return patch.previous(backend, graph, *args, **kwargs)

    return call


def follow_setting(undo: contextlib.ExitStack) -> None:
    """Until `undo` is closed, the `inductor` setting applies to the default backend."""
    if inductor.is_known():
        undo.callback(inductor.around_default_backend(_by_setting).close)
    elif settings.current().inductor:
        _warn_of_unknown_torch()
