"""Cycles inside kernels, per scope and warp, measured by Proton."""

import collections
import contextlib
import itertools
import json
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cachetune._triton import proton, variants, watching
from cachetune._triton.failures import OutOfResources
from cachetune._triton.loaded import CompiledKernel
from cachetune.core import CachetuneError, events, log
from cachetune.runner import storages
from cachetune.runtime.backends.base import Launched
from cachetune.runtime.configs import Config, checked, identity
from cachetune.runtime.launcher import Called
from cachetune.store import files
from cachetune.tools.observe import cycles

_SUFFIXES = (".txt", ".hatchet", ".chrome_trace")
_one_at_a_time = threading.Lock()


class _Recorder:
    """Keeps Proton on for real launches and off for searches, and picks the launches that it records."""

    def __init__(self, folder: Path, mode: Any, limit: int) -> None:
        self._folder, self._mode, self._limit = folder, mode, limit
        self._lock, self._thread = threading.RLock(), threading.local()
        self._session: proton.Session | None = None
        self._searches: set[events.SearchStarted] = set()
        self.error: CachetuneError | None = None
        self.saw_launch = False
        self.described: dict[str, dict[str, Any]] = {}
        self.launches: collections.Counter[str] = collections.Counter()

    def turn_on(self) -> bool:
        """Whether Proton was off and now is on."""
        with self._lock:
            if self._searches or (self._session is not None and not self._session.paused):
                return False
            if self._session is None:
                self._session = proton.Session(self._folder, self._mode, self._wanted)
            self._session.resume()
            return True

    def _wanted(self) -> bool:
        return getattr(self._thread, "wanted", False)

    def _launching(self, compiled: CompiledKernel | None) -> None:
        # For a kernel without scopes, Proton would read the previous launch's buffer.
        self._thread.wanted, self.saw_launch = False, True
        if compiled is not None and proton.has_scopes(compiled):
            name = proton.proton_name(compiled.name, compiled.hash)
            if self.launches[name] < self._limit:
                self.launches[name] += 1
                self.described[name] = variants.describe_compiled(compiled)
                self._thread.wanted = True

    def __call__(self, event: events.Event) -> None:
        with self._lock:
            if isinstance(event, events.SearchStarted):
                self._searches.add(event)
                if self._session is not None:
                    self._session.pause()
            elif isinstance(event, events.SearchFinished):
                self._searches.discard(event.started)
            elif isinstance(event, Called) and self.error is None:
                try:
                    self.turn_on()
                except CachetuneError as error:  # a listener cannot fail the call, so the block's end does
                    self.error = error
            elif isinstance(event, Launched):
                self._launching(event.program.compiled)
            elif isinstance(event, watching.TritonLaunched):
                self._launching(event.compiled)

    def close(self) -> None:
        with self._lock:
            if self._session is not None:
                self._session.close()


def _titles(described: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """A distinct, readable name for each variant, by its name in Proton."""
    titles = {}
    for name, facts in described.items():
        settings = {**facts["constexprs"], "num_warps": facts["num_warps"], "num_stages": facts["num_stages"]}
        titles[name] = f"{facts['kernel']}[{', '.join(f'{key}={value}' for key, value in settings.items())}]"
    uses = collections.Counter(titles.values())
    return {name: text if uses[text] == 1 else f"{text} {name[-16:-8]}" for name, text in titles.items()}


def _retitled(path: Path, titles: Mapping[str, str]) -> str:
    escaped = {name: json.dumps(title)[1:-1] for name, title in titles.items()}
    return re.sub("|".join(map(re.escape, titles)), lambda found: escaped[found[0]], path.read_text())


def _claim(stem: Path) -> str:
    """A name that no other process or run has taken."""
    rank = os.environ.get("RANK", "")
    base = f"{stem}-rank{rank}" if rank.isdigit() and f"rank{rank}" not in stem.name else str(stem)
    for number in itertools.count(1):
        name = base if number == 1 else f"{base}-{number}"
        if not any(os.path.lexists(name + suffix) for suffix in _SUFFIXES):
            with contextlib.suppress(FileExistsError):
                os.close(files.create(name + _SUFFIXES[0], os.O_WRONLY, None))
                break
    return name


class Profile:
    """What `profile` gives. Its results are there once the block has ended."""

    def __init__(self) -> None:
        self.rows: list[cycles.ScopeCycles] = []
        self.files: list[Path] = []
        """The tree as text, Proton's tree and the Chrome trace. Empty if nothing was recorded."""
        self._open = True

    def tree(self) -> str:
        """`rows` as text."""
        return cycles.tree_text(self.rows)

    def compare(
        self, kernel: Any, grid: Any, /, *args: Any, configs: Iterable[Config] | None = None, **kwargs: Any
    ) -> None:
        """Launch a tuned kernel once with each of `configs` (default: its own), on copies of the tensors.

        Memory that is reached through pointers stored in a tensor is not copied.
        """
        if not self._open:
            raise CachetuneError("compare works only inside its profile block")
        if not hasattr(kernel, "configs"):
            raise TypeError(f"kernel must be an autotuned kernel, not {kernel!r}")
        for config in checked(kernel.configs if configs is None else configs):
            given = storages.copied({"*": args, **kwargs})
            positional = given.pop("*")
            if config.pre_hook is not None:
                by_name = dict(zip(kernel.fn.arg_names, positional, strict=False), **given)
                config.pre_hook(by_name | config.all_kwargs())
            try:
                kernel.fn[grid](*positional, **given, **config.all_kwargs())
            except OutOfResources as error:
                log.say(logging.WARNING, f"[{identity(config)}] cannot be profiled: {error}")

    def _collect(self, recorder: _Recorder, folder: Path, stem: Path) -> None:
        titles = _titles(recorder.described)
        trace = _retitled(folder / "trace.chrome_trace", titles)
        launches = {titles[name]: count for name, count in recorder.launches.items()}
        self.rows = cycles.add_up(json.loads(trace)["traceEvents"] if trace.strip() else (), launches)
        texts = (self.tree() + "\n", _retitled(folder / "tree.hatchet", titles), trace)
        name = _claim(stem)
        for suffix, text in zip(_SUFFIXES, texts, strict=True):
            path = Path(name + suffix)
            self.files.append(path)
            path.write_text(text)
        log.say(logging.INFO, f"wrote the profile to {name}{{{','.join(_SUFFIXES)}}}")


def _stem(path: str | os.PathLike[str]) -> Path:
    stem = Path(path).expanduser().absolute()
    if not os.fspath(path) or stem.is_dir():
        raise ValueError(
            f"path must be the start of a file name, such as out/matmul, not {os.fspath(path)!r}"
        )
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=stem.parent).close()
    except OSError as error:
        raise CachetuneError(f"cannot write a profile in {stem.parent}: {files.reason(error)}") from error
    return stem.with_suffix("") if stem.suffix in _SUFFIXES else stem


@contextlib.contextmanager
def _recording(recorder: _Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(watching.launches)
        stack.enter_context(proton.before_triton_runs(recorder.turn_on))
        stack.callback(recorder.close)
        stack.callback(events.subscribe(recorder, launches=True))
        if proton.device_is_settled():
            recorder.turn_on()
        yield


@contextlib.contextmanager
def profile(path: str | os.PathLike[str], *, mode: Any = None, launches: int = 1) -> Iterator[Profile]:
    """Measure the Proton scopes in the kernels that the block launches.

    Writes `path` with the endings `.txt`, `.hatchet` and `.chrome_trace`. `mode` is one of Proton's
    instrumentation modes, or its text. The first `launches` launches of each variant are recorded.

    As text, a mode is `default` or `mma` and then any `:option=value`, such as `optimizations=clock32` or
    `sampling_strategy=selective:sampling_options=0,1`. A full buffer drops a warp's earliest records, so
    raise `buffer_size` or sample fewer warps. Recording takes cycles and shared memory, and an asynchronous
    dot can finish after its scope has ended.

    The files get `path-2` where `path` is taken, and `path-rank0` where `RANK` is set. A process that
    launches no kernel with scopes writes nothing. The trace draws one cycle as one nanosecond.
    """
    parsed = proton.parse_mode(mode)
    if type(launches) is not int or launches < 1:
        raise ValueError(f"launches must be a whole number, 1 or more, not {launches!r}")
    if not _one_at_a_time.acquire(blocking=False):
        raise CachetuneError("a profile is already active, and Proton can instrument for only one at a time")
    with contextlib.ExitStack() as stack:
        stack.callback(_one_at_a_time.release)
        proton.refuse_second_session()
        stem = _stem(path)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachetune-")))
        recorder, result = _Recorder(folder, parsed, launches), Profile()
        try:
            with _recording(recorder):
                yield result
        finally:
            result._open = False
            if recorder.launches:
                result._collect(recorder, folder, stem)
        if recorder.error is not None:
            raise recorder.error
        if recorder.saw_launch and not recorder.launches:
            log.say(logging.WARNING, "nothing was profiled: no launched kernel has a Proton scope")
