"""`cachetune doctor`. Each check gives a status (`ok`, `note` or `fail`) and what it found."""

import argparse
import contextlib
import importlib
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from cachetune import __version__
from cachetune.core import counters, devices, settings
from cachetune.core.errors import TritonMissingError
from cachetune.store import entries, manage, open_store
from cachetune.store.tables import text
from cachetune.tools.cli import attach, output

Finding = tuple[str, str]

_COLD_STEPS, _WARM_STEPS = (1.0, 2.0), (4.0, 8.0, 16.0)
"""What the probe adds at each launch. Only those after the cold ones have to find a route."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json(parser)


def _triton_trouble() -> str | None:
    """Why nothing can be compiled or launched, or `None`."""
    try:
        importlib.import_module("cachetune._triton")
    except TritonMissingError as error:
        return str(error)
    except Exception as error:
        return f"Triton cannot be imported: {type(error).__name__}: {error}"
    return None


def _versions() -> Finding:
    import torch

    text = f"cachetune {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    trouble = _triton_trouble()
    if trouble is not None:
        return "fail", f"{text}; {trouble}"

    from cachetune._triton import toolchain

    text += f", {toolchain.toolchain()} {toolchain.environment()}".rstrip()
    if toolchain.is_known():
        return "ok", text
    return "note", f"{text}: this Triton is newer than cachetune, so compiles and launches are slower"


def _settings() -> Finding:
    now = settings.current()
    if strays := attach.unknown_variables():
        return "note", f"no such setting: {', '.join(strays)}"
    return "ok", f"mode {now.mode}, backend {now.backend}"


def _gpus() -> Finding:
    import torch

    if not torch.cuda.is_available():
        if settings.current().backend == "gpu":
            return "fail", "the backend setting is 'gpu', but torch finds no GPU"
        return "note", "none: kernels run in Triton's interpreter, and `precompile` needs --target"
    facts = map(devices.current_facts, range(torch.cuda.device_count()))
    return "ok", ", ".join(f"{gpu.name} ({gpu.target.name})" for gpu in facts)


def _dispatcher() -> Finding:
    from cachetune.runtime.dispatch import native

    obstacle = native.obstacle()
    if obstacle is not None:
        return "note", f"warm launches go through Python and are slower, because {obstacle}"
    shortfalls = native.shortfalls()
    if shortfalls:
        return "note", f"the C extension is loaded, but is slower, because {'; '.join(shortfalls)}"
    return "ok", "the C extension is loaded; CACHETUNE_LOG=debug says when a program's launches leave it"


def _compiler() -> Finding:
    from cachetune._triton import hooks, probe
    from cachetune.compiler import builds, capacity

    if hooks.interprets():
        return "note", "TRITON_INTERPRET is set, so nothing compiles"
    target = devices.current_facts().target
    with tempfile.TemporaryDirectory() as folder:
        builds.submit(probe.variant(target), "probe", settings.Settings(dir=Path(folder))).binary()
    reason = hooks.own_compiler_reason()
    if reason is not None:
        text = f"built a kernel for {target.name} in this process, because {reason}"
        return "note", f"{text}; binaries are not stored, and Triton launches them"
    workers = output.counted(capacity.worker_count(settings.current()), "worker")
    return "ok", f"built a kernel for {target.name}; up to {workers}"


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Keeps the probe from the user's store, remote, manifest and mode. `configure` cannot unset them."""
    configured, backend = settings.state["configured"], settings.current().backend
    with tempfile.TemporaryDirectory() as folder:
        own = settings.Settings(dir=Path(folder), backend=backend, log="warning")
        settings.state["configured"] = vars(own)
        try:
            yield
        finally:
            settings.state["configured"] = configured


def _launches() -> Finding:
    import torch

    from cachetune._triton import autotuner, probe
    from cachetune.decorators.autotune import autotune, tuner_of
    from cachetune.runtime.backends import selection

    with _apart():
        kernel = autotune([autotuner.Config({})], key=[])(probe.jitted())
        tuner = tuner_of(kernel)
        assert tuner is not None
        backend = selection.select(tuner.kernel, settings.current().backend)
        total = torch.zeros(1, dtype=torch.float32, device=backend.device)
        for step in _COLD_STEPS:
            kernel[(1,)](total, step)
        before = counters.stats().direct_launches
        for step in _WARM_STEPS:
            kernel[(1,)](total, step)
        direct = counters.stats().direct_launches - before
        found, expected = total.item(), sum(_COLD_STEPS + _WARM_STEPS)
        reasons = tuner.launcher.loaded().detours
    text = f"{direct} of {len(_WARM_STEPS)} warm launches went from C straight to the driver"
    if reasons:
        text += f", because {'; '.join(reasons)}"
    if found != expected:
        return "fail", f"a test kernel gave {found:g} instead of {expected:g}; {text}"
    return "ok" if direct == len(_WARM_STEPS) else "note", f"a test kernel gave the right result; {text}"


def _store() -> Finding:
    now = settings.current()
    used = output.size_text(manage.size(open_store(now)))
    existing = next(folder for folder in (now.dir, *now.dir.parents) if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        serves = (now.strict or now.mode == "frozen") and os.access(now.dir, os.R_OK | os.X_OK)
        return "note" if serves else "fail", f"{now.dir} cannot be written: {error.strerror}"
    return "ok", f"{now.dir}: {used} of {output.size_text(now.max_size)}"


def _mounts() -> Finding:
    mounts = settings.current().mounts
    for problem in manage.verify(open_store(), mounts_only=True).problems:
        return "fail", ": ".join(filter(None, (problem.location, problem.name, problem.reason)))
    for path in mounts:
        if path.is_dir() and entries.LAYOUT not in os.listdir(path):
            return "fail", f"{path} is neither a store nor a bundle"
    return "ok", ", ".join(map(str, mounts)) or "none"


def _tables() -> Finding:
    details = []
    for path in settings.current().tables:
        contents = text.read(path)
        if contents.faults:
            return "fail", contents.faults[0]
        details.append(f"{path}: {output.counted(len(contents.entries), 'entry', 'entries')}")
    return "ok", ", ".join(details) or "none"


def _remote() -> Finding:
    remote = open_store().remote
    if remote is None:
        return "ok", "none"
    trouble = remote.probe()
    if trouble is not None:
        return "fail", f"{remote.label}: {trouble}"
    if remote.doubt is not None:
        return "note", f"{remote.label}: {remote.doubt}"
    return "ok", f"{remote.label} answers" + (" (read-only)" if remote.read_only else "")


_NEEDING_TRITON = (_dispatcher, _compiler, _launches)


def _finding(check: Callable[[], Finding]) -> Finding:
    if check in _NEEDING_TRITON and _triton_trouble() is not None:
        return "note", "not checked: see versions"
    try:
        return check()
    except Exception as error:  # a broken installation is what this command is for
        return "fail", f"{type(error).__name__}: {error}"


def run(args: argparse.Namespace) -> int:
    findings = []
    for check in (_versions, _settings, _gpus, *_NEEDING_TRITON, _store, _mounts, _tables, _remote):
        status, detail = _finding(check)
        findings.append({"check": check.__name__.lstrip("_"), "status": status, "detail": detail})
    if args.json:
        output.print_json(findings)
    else:
        output.print_table(("CHECK", "STATUS", "DETAIL"), [list(finding.values()) for finding in findings])
    return int(any(finding["status"] == "fail" for finding in findings))
