"""Calls Triton's compile hooks and listener once for each variant, as Triton would.

They are called in a thread of the user's: before the compile, and when its binary is first taken. A plain
kernel's launcher reports by itself, once the binary is loaded and in `device_caches`.
"""

import dataclasses
import time
import weakref
from collections.abc import Callable, Hashable

from cachetune._triton import listeners
from cachetune._triton.kernel import Kernel, Variant
from cachetune._triton.listeners import Times
from cachetune._triton.loaded import CompiledKernel
from cachetune.core import Settings, events, process
from cachetune.core.errors import CompileVetoed


@dataclasses.dataclass
class Report:
    """What is still to be told of a variant."""

    variant: Variant
    times: Times = dataclasses.field(default_factory=Times)
    built: Variant | None = None
    """The variant that was built in its place, which may assume less."""
    tell: Callable[[], None] | None = None
    """Waits for the build and tells it."""


_seen: weakref.WeakKeyDictionary[Kernel, set[Hashable]] = weakref.WeakKeyDictionary()
_due = process.Part(dict[Hashable, Report])


class Reporter:
    def __init__(self, variant: Variant, settings: Settings) -> None:
        self._variant = variant
        # Of a plain kernel, hooks hear for each entry of `device_caches`.
        entry = (listeners.current_device(), listeners.cache_key(variant)) if variant.kernel.plain else None
        self._inputs = hash((settings.dir, entry, *variant.key_parts.values()))
        self._slot = (variant.kernel, self._inputs)
        self._asked = False
        self._clock = time.perf_counter()
        self._started: events.CompileStarted | None = None

    @property
    def report(self) -> Report | None:
        return _due().get(self._slot)

    def begin(self) -> None:
        """Before the look-up. Raises `CompileVetoed`."""
        if self._inputs not in _seen.get(self._variant.kernel, ()):
            self.ask()

    def ask(self) -> None:
        """Before a compile, even of a variant that this process has had before. Raises `CompileVetoed`."""
        if self._asked:
            return
        self._asked = True
        if listeners.vetoes(self._variant):
            raise CompileVetoed
        _seen.setdefault(self._variant.kernel, set()).add(self._inputs)
        if listeners.await_compiles():
            _due()[self._slot] = Report(self._variant)

    def announce(self) -> events.CompileStarted:
        """Tell cachetune's own listeners that the compile starts, unless they have heard."""
        if self._started is None:
            variant = self._variant
            constants, options = variant.named_constants, vars(variant.options)
            self._started = events.CompileStarted(variant.kernel.name, variant.signature, constants, options)
            events.emit(self._started)
        return self._started

    def time_front_end(self) -> None:
        """It has run, or the store has made it needless."""
        if self.report is not None:
            self.report.times.front_end += time.perf_counter() - self._clock

    def failed(self) -> None:
        _due().pop(self._slot, None)

    def finished(self, kernel: Callable[[], CompiledKernel] | None) -> None:
        """`kernel` is `None` if Triton compiled it, and has told the listener itself."""
        report = _due().pop(self._slot, None)
        if report is None:
            return
        if kernel is not None:
            listeners.tell_listener(kernel(), report.times, cache_hit=not report.times.stages)
        listeners.tell_post_compile_hook(report.variant)


def tell(built: Variant | None = None) -> None:
    """Tell of the build of this variant, or else of all builds. Call it when those have ended."""
    for report in list(_due().values()):
        if report.tell is not None and built in (None, report.built):
            report.tell()


def forget(kernel: Kernel) -> None:
    """The hooks are to hear of its variants again."""
    _seen.pop(kernel, None)
