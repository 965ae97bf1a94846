"""Describes a launched variant in plain values, whether cachetune or Triton compiled it."""

import json
import math
from collections.abc import Mapping
from typing import Any

from triton.compiler import CompiledKernel

from cachetune._triton import frontend
from cachetune._triton.kernel import Variant, by_name
from cachetune.core.keys import short_mark


def _plain(value: Any) -> Any:
    if type(value).__name__ == "constexpr":
        return _plain(value.value)
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or str(value)


def _described(source: Any, digest: str, options: Any) -> dict[str, Any]:
    constexprs, specializations = {}, {}
    if hasattr(source, "fn"):  # otherwise it was compiled from a file of IR
        declared = {parameter.name for parameter in source.fn.params if parameter.is_constexpr}
        for name, marks in by_name(source.fn.arg_names, source.attrs).items():
            if marks:
                specializations[name] = " ".join(short_mark(mark, size) for mark, size in marks)
        for name, value in by_name(source.fn.arg_names, source.constants).items():
            if name.partition("[")[0] in declared or not (value is None or _plain(value) == 1):
                constexprs[name] = _plain(value)
            else:
                specializations[name] = f"is{_plain(value)}"
    return {
        "kernel": source.name,
        "cache_hash": digest,
        "num_warps": options.num_warps,
        "num_stages": options.num_stages,
        "constexprs": constexprs,
        "specializations": specializations,
        "signature": json.loads(json.dumps(source.signature, default=str)),
    }


def describe_compiled(compiled: CompiledKernel) -> dict[str, Any]:
    return _described(compiled.src, compiled.hash, compiled.metadata)


def describe_variant(variant: Variant, interpreted_hash: str) -> dict[str, Any]:
    """For a variant that ran in the interpreter. It has its binary's hash, if it can have a binary."""
    digest = frontend.binary_key(variant)[0].digest if variant.kernel.compilable else interpreted_hash
    return _described(variant.source(), digest, variant.options)


def stages_of(compiled: CompiledKernel, wanted: tuple[str, ...]) -> Mapping[str, str | bytes]:
    """Those of the wanted stages that the kernel has. SASS is disassembled on request."""
    asm = compiled.asm
    return {stage: asm[stage] for stage in wanted if stage in asm or (stage == "sass" and "cubin" in asm)}
