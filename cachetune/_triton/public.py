"""Compiles through `triton.compile`, in this process.

This serves where a worker would miss something: Proton's passes, stage hooks, Triton's dump and
override switches, and releases that cachetune does not know.
"""

import time

import triton

from cachetune._triton import access, frontend, hooks, stages, toolchain
from cachetune._triton.kernel import Variant, compiler_backend
from cachetune.core import Key, faults, log
from cachetune.core.records import Access, Binary, ConfigFailure, FailureKind


def _access(variant: Variant) -> Access:
    """Hooks and overrides can change what is written."""
    try:
        return access.everything(variant.signature, frontend.lower(variant).access.indirect)
    except Exception:  # an unknown release may have changed anything about its IR
        return access.from_source(variant.signature, variant.kernel.fingerprint.sources)


def compile_variant(variant: Variant, config: str) -> tuple[Binary, triton.compiler.CompiledKernel]:
    """The binary, and Triton's `CompiledKernel` for it. Raises `ConfigFailure`."""
    if not toolchain.is_known():
        log.once(
            "unknown triton",
            f"Triton {triton.__version__} is newer than any that this cachetune knows, so kernels "
            "compile one at a time and launch through Triton. Winners are still stored. Upgrade cachetune "
            "for full speed.",
        )
    started = time.perf_counter()
    target = compiler_backend(variant.target).target
    try:
        with hooks.language_lock(), frontend.aimed_at(target):
            compiled = triton.compile(variant.source(), target=target, options=dict(vars(variant.options)))
    except Exception as error:
        raise ConfigFailure(faults.kind_of(error, FailureKind.COMPILE), frontend.reason_for(error)) from error
    milliseconds = (time.perf_counter() - started) * 1000
    metadata = stages.plain_metadata(compiled.metadata._asdict())
    key = Key({**variant.key_parts, "triton": compiled.hash})
    return Binary(key, config, metadata, compiled.kernel, _access(variant), milliseconds), compiled
