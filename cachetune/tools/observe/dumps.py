"""Dumps the IR of the variants that really ran, filed by shape."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from cachetune._triton import variants, watching
from cachetune._triton.loaded import CompiledKernel
from cachetune.compiler import builds
from cachetune.core import CachetuneError, ConfigFailure, events, log, settings
from cachetune.runtime.backends.base import Launched
from cachetune.runtime.backends.interpreter import InterpretedProgram
from cachetune.tools.observe import compile_log, dump_layout
from cachetune.tools.observe.labels import label_for
from cachetune.tools.observe.usage import DumpJournal, VariantFacts, keep_stages

_recording: set[Path] = set()


class _Recorder:
    def __init__(self, root: Path, stages: tuple[str, ...]) -> None:
        self._root, self._stages = root, stages
        self._facts: weakref.WeakKeyDictionary[object, VariantFacts] = weakref.WeakKeyDictionary()
        self._kept: set[str] = set()
        self._begin_process()

    def _begin_process(self) -> None:
        self._process, self._journal, self._lock = os.getpid(), DumpJournal(self._root), threading.RLock()
        self._compiling: list[tuple[VariantFacts, builds.Build]] = []
        self._closed = False

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, watching.TritonLaunched):
            self._count(event.compiled, event.values, event.trial)
        elif isinstance(event, Launched):
            trial = event.trial or watching.in_trial()
            self._count(event.program.compiled or event.program, event.values.values(), trial)

    def __repr__(self) -> str:
        return f"that dumps into {self._root}"

    def _describe(self, launched: CompiledKernel | InterpretedProgram) -> VariantFacts:
        if launched not in self._facts:
            if isinstance(launched, InterpretedProgram):
                found = variants.describe_variant(launched.variant, launched.binary.key.digest)
            else:
                found = variants.describe_compiled(launched)
            self._facts[launched] = VariantFacts(**found)
        return self._facts[launched]

    def _count(
        self, launched: CompiledKernel | InterpretedProgram, values: Iterable[object], trial: bool
    ) -> None:
        if self._process != os.getpid():
            self._begin_process()
        trial = trial or compile_log.in_own_search()
        facts = self._describe(launched)
        with self._lock:
            if self._closed:
                return
            self._journal.count(label_for(values), facts, trial=trial)
            if trial or facts.cache_hash in self._kept:
                return
            self._kept.add(facts.cache_hash)
        if not isinstance(launched, InterpretedProgram):
            self._keep(facts, launched)
        elif launched.variant.kernel.compilable:
            # The interpreter has no IR. The compile starts now, while the kernel's globals are as it ran.
            now = dataclasses.replace(settings.current(), mode="tune")
            self._compiling.append((facts, builds.submit(launched.variant, launched.binary.config, now)))
        else:
            log.once("dump interpreted", "with TRITON_INTERPRET set, a dump lists variants but has no IR")

    def _keep(self, facts: VariantFacts, compiled: CompiledKernel) -> None:
        stages = variants.stages_of(compiled, self._stages)
        keep_stages(self._root, facts, stages)
        missing = ", ".join(stage for stage in self._stages if stage not in stages)
        if missing:
            log.once(("dump", facts.kernel, missing), f"{facts.kernel} has no {missing} to dump")

    def close(self) -> None:
        if self._process != os.getpid():
            return
        with self._lock:
            self._closed = True
            self._journal.close()
        for facts, build in self._compiling:
            try:
                self._keep(facts, build.compiled_kernel())
            except ConfigFailure as error:
                reason = f"it does not compile for {build.variant.target.name}: {error}"
                log.once(("dump", facts.cache_hash), f"{facts.kernel} has no IR to dump, as {reason}")


@contextlib.contextmanager
def recording(root: Path, stages: tuple[str, ...]) -> Iterator[None]:
    """Record this process's launches in a prepared directory, without laying the dump out."""
    if root in _recording:  # an outer block is counting the same launches
        yield
        return
    with contextlib.ExitStack() as stack:
        _recording.add(root)
        stack.callback(_recording.discard, root)
        recorder = stack.enter_context(contextlib.closing(_Recorder(root, stages)))
        stack.enter_context(watching.launches)
        stack.callback(events.subscribe(recorder, launches=True))
        yield


@contextlib.contextmanager
def dump_ir(
    directory: str | os.PathLike[str], *, stages: Iterable[str] = ("ttgir",), fresh: bool = False
) -> Iterator[Path]:
    """Write the IR of every variant that the block really launches, as `<shape>/<kernel>/<name>.<stage>`.

    The launches add to those that the directory holds, from this or other processes, unless `fresh`.

    A variant that ran only in trials has a row in `index.tsv` and no file. Without a GPU, what ran in the
    interpreter is compiled for sm_90 to get its IR. Under `TRITON_INTERPRET=1` it is listed without IR.
    """
    wanted = dump_layout.checked_stages(stages)
    root = dump_layout.prepare(directory, fresh=fresh)
    try:
        with recording(root, wanted):
            yield root
    except BaseException:
        try:
            dump_layout.lay_out(root)
        except CachetuneError as error:  # the block's own error matters more
            log.once(("dump", root), str(error))
        raise
    dump_layout.lay_out(root)
