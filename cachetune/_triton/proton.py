"""Drives Proton's instrumentation, for a tree and a trace of the same launches."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton.profiler as proton
from triton import knobs
from triton._C.libproton import proton as libproton
from triton.profiler import language
from triton.profiler.hooks import HookManager, instrumentation
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from cachetune._triton import hooks
from cachetune.core import CachetuneError
from cachetune.core.patching import wrapped

_flag_module = importlib.import_module("triton.profiler.flags")
_flags: Any = getattr(_flag_module, "flags", _flag_module)


def parse_mode(mode: Any) -> Any:
    """Proton's mode object. Its own parser skips unknown options, and its runtime misreads some strings."""
    if not (mode is None or isinstance(mode, (str, proton.mode.InstrumentationMode))):
        raise TypeError(f"mode must be one of Proton's instrumentation modes or its text, not {mode!r}")
    known = [field.name for field in dataclasses.fields(proton.mode.Default) if field.init]
    try:
        parsed = instrumentation._interpret_mode(mode)
        for option in mode.split(":")[1:] if isinstance(mode, str) else ():
            if (name := option.partition("=")[0]) not in known:
                raise ValueError(f"Unknown option: {name}")
        if parsed.granularity != proton.mode.granularities["warp"]:
            raise ValueError("Proton reads only granularity=warp")
        warps = [int(warp) for warp in parsed.sampling_options.split(",") if warp.strip()]
        if min([parsed.buffer_size, *warps]) < 0 or warps != sorted(set(warps)):
            raise ValueError("numbers cannot be negative, and sampling_options lists warps in rising order")
    except ValueError as error:
        raise ValueError(
            f"mode {mode!r} is not valid: {error}. A mode is 'default' or 'mma', then any "
            f"':option=value' of {', '.join(known)}"
        ) from None
    return parsed


def refuse_second_session() -> None:
    if hooks.profiling():
        raise CachetuneError(
            "a Proton session is already active: end it with triton.profiler.finalize() before profiling"
        )


def device_is_settled() -> bool:
    """Whether CUDA is already started or absent. Starting it early would fix the program's choice of GPU."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return hasattr(cuda, "device_count") and bool(cuda.is_initialized() or not cuda.device_count())


def before_triton_runs(prepare: Callable[[], bool]) -> contextlib.AbstractContextManager[object]:
    """Call `prepare` ahead of each `JITFunction.run`. It returns whether it turned Proton on."""

    def run(previous: Callable[..., Any], jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        # On Triton 3.5, Proton sets its mode by wrapping this very method, so the call starts over.
        return (JITFunction.run if prepare() else previous)(jit, *args, **kwargs)

    return wrapped(JITFunction, "run", run)


def has_scopes(compiled: Any) -> bool:
    return bool(getattr(compiled.metadata, "profile_scratch_size", 0))


def proton_name(name: str, digest: str) -> str:
    """What a binary is called in Proton's files, where all of a kernel's configs would share one name."""
    return f"{name}@{digest[:16]}"


def _chained_hooks() -> list[tuple[Any, Any]]:
    return [
        (knobs.runtime.kernel_load_end_hook, HookManager.init_handle),
        (knobs.runtime.launch_enter_hook, HookManager.enter),
        (knobs.runtime.launch_exit_hook, HookManager.exit),
    ]


class Session:
    """Writes `tree.hatchet` and `trace.chrome_trace` in `folder`, of the launches for which `wanted()`."""

    def __init__(self, folder: Path, mode: Any, wanted: Callable[[], bool]) -> None:
        refuse_second_session()
        try:
            driver.active.get_current_target()
        except Exception as error:
            raise CachetuneError(f"profiling needs a GPU, and Triton finds none ({error})") from None
        self.paused = False
        with contextlib.ExitStack() as stack:
            self._start(stack, folder, mode)
            self._filter(HookManager.active_hooks[-1], wanted)
            self._stack = stack.pop_all()

    def _start(self, stack: contextlib.ExitStack, folder: Path, mode: Any) -> None:
        if language._ALL_SEMANTICS["triton"] not in language._SEMANTICS:
            language.enable_semantic("triton")
            stack.callback(language._SEMANTICS.discard, language._ALL_SEMANTICS["triton"])
        stack.callback(setattr, _flags, "profiling_on", False)  # finalizing one session leaves it set

        def start_both(start: Callable[..., int], path: str, context: str, data: str, *rest: Any) -> int:
            """Proton allows one instrumentation hook, but its runtime feeds every session from that one."""
            stack.callback(libproton.finalize, start(str(folder / "tree"), context, "tree", *rest), "")
            return start(path, context, data, *rest)

        with wrapped(libproton, "start", start_both):
            self._id = proton.start(str(folder / "trace"), data="trace", backend="instrumentation", mode=mode)
        if self._id is None:
            raise CachetuneError("Proton does not start under its own command or with TRITON_PROTON_DISABLE")
        stack.callback(proton.finalize, self._id)

    def _filter(self, hook: Any, wanted: Callable[[], bool]) -> None:
        register, enter, leave = hook.init_handle, hook.enter, hook.exit
        hook.init_handle = lambda module, function, name, group, digest: register(
            module, function, proton_name(name, digest), group, digest
        )
        hook.enter = lambda metadata: enter(metadata) if wanted() else None
        hook.exit = lambda metadata: leave(metadata) if wanted() else None

    def pause(self) -> None:
        """Until `resume`, kernels compile and run as they do without a profiler."""
        if not self.paused:
            HookManager.deactivate(self._id)
            for chain, hook in _chained_hooks():
                chain.remove(hook)
            self.paused, _flags.profiling_on = True, False

    def resume(self) -> None:
        if self.paused:
            HookManager.activate(self._id)
            for chain, hook in _chained_hooks():
                chain.add(hook)
            self.paused, _flags.profiling_on = False, True

    def close(self) -> None:
        self._stack.close()
