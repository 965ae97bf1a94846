"""Tells Triton's hooks and listeners what Triton would have told them, and prints its lines."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from triton import knobs
from triton.runtime import _async_compile
from triton.runtime.jit import compute_cache_key

from cachetune._triton import hooks
from cachetune._triton.autotuner import Config
from cachetune._triton.kernel import Kernel, Variant, compiler_backend
from cachetune._triton.loaded import CompiledKernel

relaying = threading.local()
"""Its `compile` is true while the compilation listener hears of a compile that is not Triton's own."""


def cache_key(variant: Variant) -> str:
    """Triton's name for the variant, in `device_caches` and towards hooks."""
    request = variant.request
    options = hooks.as_triton_spells(request.options)
    return request.key or str(compute_cache_key({}, request.specialization, options))


def current_device() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _call_jit_hook(hook: Callable[..., Any], variant: Variant) -> Any:
    jit, request = variant.kernel.jit, variant.request
    known = {
        "hook": hook,
        "key": cache_key(variant),
        "signature": dict(variant.signature),
        "target": compiler_backend(variant.target).target,
        "device": current_device(),
        "constants": dict(variant.constants),
        "options": variant.options,
        "configs": [dict(request.attributes)],
        "is_warmup": request.warmup,
    }
    return jit._call_hook(*(known[name] for name in inspect.signature(jit._call_hook).parameters))


def await_compiles() -> bool:
    """Whether anyone wants to hear of finished compiles."""
    return bool(knobs.runtime.jit_post_compile_hook or knobs.compilation.listener)


def vetoes(variant: Variant) -> bool:
    """Ask `jit_cache_hook`."""
    hook = knobs.runtime.jit_cache_hook
    return bool(hook and _call_jit_hook(hook, variant))


@dataclasses.dataclass
class Times:
    """Seconds."""

    front_end: float = 0.0
    stages: Mapping[str, float] = dataclasses.field(default_factory=dict)
    storing: float = 0.0


def tell_listener(kernel: CompiledKernel, times: Times, *, cache_hit: bool) -> None:
    listener = knobs.compilation.listener
    if not listener:
        return
    stages = [(stage, round(seconds * 1e6)) for stage, seconds in times.stages.items()]
    spent = knobs.CompileTimes(round(times.front_end * 1e6), stages, round(times.storing * 1e6))
    metadata, files = kernel.metadata._asdict(), kernel.metadata_group
    relaying.compile = True
    try:
        listener(src=kernel.src, metadata=metadata, metadata_group=files, times=spent, cache_hit=cache_hit)
    finally:
        relaying.compile = False


def tell_post_compile_hook(variant: Variant) -> None:
    hook = knobs.runtime.jit_post_compile_hook
    if hook:
        _call_jit_hook(hook, variant)


def wants_futures() -> bool:
    """Whether the caller is inside a `triton.AsyncCompileMode`."""
    return _async_compile.active_mode.get() is not None


def future(wait: Callable[[], CompiledKernel | None], finish: Callable[[], object], key: Hashable) -> Any:
    """The mode's `FutureKernel` for `key`. Its executor calls `wait`, and the result's taker `finish`."""
    mode = _async_compile.active_mode.get()
    known = [key, wait, lambda kernel: finish(), lambda future: None]  # the last is for Triton 3.9
    made = mode.submit(*known[: len(inspect.signature(mode.submit).parameters)])
    if "result" not in vars(made):
        made.result = functools.partial(_result, made, made.future)
    return made


def _result(made: Any, pending: Any, /, *args: Any, **kwargs: Any) -> CompiledKernel | None:
    """Triton 3.9 drops the executor's future after the first call, yet needs it again if that gave `None`."""
    made.future = pending
    return type(made).result(made, *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Decision:
    """A key's first winner in this process."""

    kernel: Kernel
    key: tuple[Any, ...]
    config: Config
    timings: dict[Config, list[float]]
    seconds: float | None
    """`None` if it was not searched for."""


def tell_autotune_listener(decision: Decision) -> None:
    listener = getattr(knobs.autotuning, "listener", None)  # since Triton 3.8
    if listener is not None:
        listener(
            fn=decision.kernel.jit,
            key=decision.key,
            best_config=decision.config,
            configs_timings=decision.timings,
            duration=decision.seconds,
            cache_hit=decision.seconds is None,
        )


def prints() -> bool:
    """Whether `TRITON_PRINT_AUTOTUNING` is set. Log parsers know the lines below by Triton's wording."""
    return bool(knobs.autotuning.print)


def print_trial(kernel: Kernel, config: Config, error: Exception | None) -> None:
    print(f"Autotuning kernel {kernel.name} with config {config}")
    if error is not None:
        print(f"Autotuning failed with {error}")


def print_decision(decision: Decision) -> None:
    print(f"Triton autotuning for function {decision.kernel.name},")
    print(f"with key as {decision.key},")
    print(f"finished after {decision.seconds:.2f}s,")
    print(f"best config selected: {decision.config};")
