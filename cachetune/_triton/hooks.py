"""The state of Triton's process-wide hooks and switches, and the lock on its language."""

import sys
import threading
from collections.abc import Mapping
from typing import Any

from triton import knobs

from cachetune._triton import toolchain
from cachetune.core import process
from cachetune.core.guards import Guard, watch, watch_length

_LAUNCH_HOOKS = ("launch_enter_hook", "launch_exit_hook")
_INJECTED = ("instrumentation_mode", "fpsan_homomorphic_casts")
_OWN_COMPILER_SWITCHES = {
    "override": "TRITON_KERNEL_OVERRIDE",
    "dump_ir": "TRITON_KERNEL_DUMP",
    "always_compile": "TRITON_ALWAYS_COMPILE",
    "use_ir_loc": "USE_IR_LOC",
}

language_lock = process.Part(threading.RLock)
"""The interpreter patches `triton.language` for the whole process, so it takes turns with the front end.
Fingerprints take turns too, because some CPython releases cannot parse in two threads at once."""


def is_set(hook: Any) -> bool:
    """Whether a hook slot, which holds a chain, a function or `None`, would call anything."""
    return bool(getattr(hook, "calls", hook))


def launch_hooks_active() -> bool:
    return is_set(knobs.runtime.launch_enter_hook) or is_set(knobs.runtime.launch_exit_hook)


def _watch_hooks(owner: Any, name: str) -> list[Guard]:
    """Only their number counts: where there are any, Python launches and reads them each time."""
    listed = getattr(owner, name)
    return [watch(owner, name), watch_length(listed)] if isinstance(listed, list) else [watch(owner, name)]


def launch_guards(jit: Any) -> list[Guard]:
    """These hold until someone adds or removes a hook, or flips a switch that `JITFunction.run` reads."""
    guards = [watch(knobs.runtime, "debug"), watch(jit, "debug"), *_watch_hooks(jit, "pre_run_hooks")]
    for name in _LAUNCH_HOOKS:
        guards.append(watch(knobs.runtime, name))
        hook = getattr(knobs.runtime, name)
        if hasattr(hook, "calls"):
            guards += _watch_hooks(hook, "calls")
    if hasattr(knobs.runtime, "add_stages_inspection_hook"):
        guards.append(watch(knobs.runtime, "add_stages_inspection_hook"))
    # Reading fpsan's switch asks the environment, which matters only under instrumentation.
    switches = knobs.compilation if instrumented() else vars(knobs.compilation)
    return guards + [watch(switches, name) for name in _INJECTED if hasattr(knobs.compilation, name)]


def injected_options(jit: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`options` with what `JITFunction.run` adds to every call."""
    added: dict[str, Any] = {"debug": bool(options.get("debug", jit.debug) or knobs.runtime.debug)}
    for name in _INJECTED:
        if value := getattr(knobs.compilation, name, None):
            added[name] = value
    if "instrumentation_mode" not in added and instrumented():  # Triton 3.5 has no knob for it
        active = sys.modules["triton.profiler.hooks"].HookManager.active_hooks
        modes = [str(getattr(hook, "mode", "")) for hook in active]
        added["instrumentation_mode"] = "".join(modes) or "default"
    return {**options, **added}


def as_triton_spells(options: Mapping[str, Any]) -> dict[str, Any]:
    """Injected options, with those too that Triton adds although they are off."""
    present = [name for name in _INJECTED if hasattr(knobs.compilation, name)]
    return {**options, **{name: getattr(knobs.compilation, name) for name in present}}


def _proton_flag(name: str) -> bool:
    module = sys.modules.get("triton.profiler.flags")
    return bool(getattr(getattr(module, "flags", module), name, False))


def instrumented() -> bool:
    """Whether compiles in this process now get extra passes, as under Proton's instrumentation."""
    return bool(getattr(knobs.compilation, "instrumentation_mode", "")) or _proton_flag("instrumentation_on")


def profiling() -> bool:
    """Whether Proton is active."""
    return instrumented() or _proton_flag("profiling_on")


def own_compiler_reason() -> str | None:
    """Why a compile must go through `triton.compile` in this process, or `None`."""
    if not toolchain.is_known():
        return "this Triton is newer than any that cachetune knows"
    if instrumented():
        return "instrumentation, such as Proton's, is on"
    if getattr(knobs.runtime, "add_stages_inspection_hook", None):
        return "Triton's add_stages_inspection_hook is set"
    for knob, variable in _OWN_COMPILER_SWITCHES.items():
        if getattr(knobs.compilation, knob):
            return f"{variable} is set"
    return None


def needs_own_compiler() -> bool:
    """Whether a compile must go through `triton.compile` in this process, and stay out of the store."""
    return own_compiler_reason() is not None


def interprets() -> bool:
    """Whether `TRITON_INTERPRET` is set."""
    return bool(knobs.runtime.interpret)
