"""Runs a backend's stages on the front end's text. This is all that a compile worker does."""

import dataclasses
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import make_backend
from triton.compiler.compiler import parse

from cachetune._triton import toolchain
from cachetune._triton.failures import shortage
from cachetune._triton.origins import Origin, origin
from cachetune.core import faults
from cachetune.core.records import Failure, FailureKind, Target, pack_stages

_KNOB_GROUPS = ("compilation", "language", "nvidia", "amd")


@dataclasses.dataclass(frozen=True)
class Job:
    text: str
    gluon: bool
    target: Target
    options: Mapping[str, Any]
    digest: str
    shared_limit: int | None
    environment: Mapping[str, str]
    knobs: Mapping[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Output:
    metadata: dict[str, Any]
    code: bytes
    stages: bytes
    seconds: dict[str, float]
    """By stage."""
    failure: Failure | None = None


Outcome = Output | Failure


def changed_knobs() -> dict[str, dict[str, Any]]:
    """The knobs that this process has set, for a worker to copy."""
    changed = {}
    for group in _KNOB_GROUPS:
        state = vars(getattr(knobs, group))
        changed[group] = {name: value for name, value in state.items() if isinstance(value, (int, str))}
    return changed


def adopt_environment(job: Job) -> None:
    """Make this process's variables and knobs those of the process that made `job`."""
    if os.environ != job.environment:
        os.environ.clear()
        os.environ.update(job.environment)
    for group, values in job.knobs.items():
        state = vars(getattr(knobs, group))
        state.clear()
        state.update(values)


def is_patched(target: Target) -> bool:
    """Whether this process has replaced a stage of the target's backend, which no key would show."""
    backend = type(make_backend(GPUTarget(target.backend, target.arch, target.warp_size)))
    steps = [name for name in dir(backend) if name.startswith("make_") or name == "add_stages"]
    return any(origin(getattr(backend, name)) is not Origin.TRITON for name in steps)


def plain_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dict(metadata), default=vars)))


def too_much_shared(needed: int, limit: int) -> Failure:
    return shortage("shared memory", needed, limit, " bytes")


def _twin_digest(job: Job, ttgir: str) -> str:
    rest = sorted((name, repr(value)) for name, value in job.options.items() if name != "num_stages")
    files = [job.options.get("ir_override"), *dict(job.options.get("extern_libs") or ()).values()]
    contents = [toolchain.library_identity(path) for path in files if path]
    inputs = (ttgir, rest, contents, job.target, job.environment, job.knobs)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def new_context(backend: Any) -> Any:
    context = ir.context()
    if hasattr(context, "disable_multithreading"):  # Triton 3.5, whose threads would not survive a fork
        context.disable_multithreading()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def read(text: str, context: Any) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        return parse(file.name, "ttir", context)


def _compile(job: Job, has_twin: Callable[[str], bool]) -> Output | None:
    target = GPUTarget(job.target.backend, job.target.arch, job.target.warp_size)
    backend = make_backend(target)
    options = backend.parse_options(dict(job.options))
    if "ptx_options" in job.options:  # for `None`, Triton takes PTXAS_OPTIONS as this process found it
        vars(options)["ptx_options"] = job.options["ptx_options"]
    context = new_context(backend)
    metadata = {"hash": job.digest, "target": target, **vars(options), **get_cache_invalidating_env_vars()}
    metadata["triton_version"] = triton.__version__
    steps: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(steps, options, Language.GLUON if job.gluon else Language.TRITON)
    module, texts = read(job.text, context), {"source": job.text}
    seconds = {}
    for stage, step in steps.items():
        started = time.perf_counter()
        module = step(module, metadata)
        seconds[stage] = time.perf_counter() - started
        override = metadata.get("ir_override")
        if override and override.endswith(f".{stage}"):
            module = parse(override, stage, context)
        if not isinstance(module, bytes):
            texts[stage] = str(module)
        if stage == "ttgir" and job.target.backend == "cuda" and has_twin(_twin_digest(job, texts[stage])):
            return None
        if stage == "llir" and job.shared_limit is not None and metadata["shared"] > job.shared_limit:
            failure = too_much_shared(metadata["shared"], job.shared_limit)
            return Output(plain_metadata(metadata), b"", pack_stages(texts), seconds, failure)
    return Output(plain_metadata(metadata), module, pack_stages(texts), seconds)


def _reason(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    # ptxas's message also has statistics and a command line.
    noise = ("ptxas info", "Repro command", "Ptx assembly aborted")
    lines = [line for line in lines if not any(text in line for text in noise)]
    return f"{type(error).__name__}: " + "\n".join(lines[:12])[:2000]


def run(job: Job, has_twin: Callable[[str], bool] = lambda _: False) -> tuple[Outcome | None, float]:
    """Compile `job`, and say how many milliseconds that took.

    It stops with `None` if `has_twin` knows another job with the same TTGIR. On NVIDIA nothing
    after that stage reads `num_stages`, so such twins have the same binary.
    """
    started = time.perf_counter()
    outcome: Outcome | None
    try:
        outcome = _compile(job, has_twin)
    except Exception as error:
        outcome = Failure(faults.kind_of(error, FailureKind.COMPILE), _reason(error))
    return outcome, (time.perf_counter() - started) * 1000


def warm_up(target: Target) -> None:
    """Do once, before workers are forked, what each would otherwise do on its first job."""
    make_backend(GPUTarget(target.backend, target.arch, target.warp_size)).parse_options({})
    if target.backend == "cuda":
        from triton.backends.nvidia import compiler

        # Finding ptxas and its version runs it.
        finder = compiler.get_ptxas
        finder(target.arch) if finder.__code__.co_argcount else finder()
