"""The facts and the stages of one stored config, and the differences between two."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from cachetune.core import Binary, CachetuneError, log
from cachetune.store import Store
from cachetune.tools.observe.inspection import resources
from cachetune.tools.observe.inspection.catalog import ID_LENGTH, StoredConfig

_KEY_PARTS = ("signature", "constants", "attributes", "source", "toolchain", "environment")
_POSITIONS = re.compile(
    r"""
    \ loc\((?:[^()"]|"[^"]*"|\((?:[^()"]|"[^"]*"|\([^()]*\))*\))*\)  # MLIR
    | ^\#loc.*
    | ,?\ !dbg\ !\d+ | ^!\d+\ =\ (?:distinct\ )?!DI.*                 # LLVM
    | ^\s*\.(?:loc|file)\s.* | ^\$L__tmp\d+: | \s*//\ \S+:\d+:\d+$    # PTX
    | /\*[0-9a-f]{4,}\*/\ {0,8}                                       # SASS addresses
    """,
    re.VERBOSE,
)


def _is_cubin(binary: Binary) -> bool:
    return bool(binary.code) and binary.key.parts.get("target", "").startswith("sm_")


def _resources(binary: Binary, stages: dict[str, str]) -> dict[str, Any]:
    found = {"shared_bytes": binary.metadata.get("shared")}
    if not _is_cubin(binary):
        return found | resources.of_amdgcn(stages.get("amdgcn", ""))
    try:
        return found | resources.of_cubin(binary.code, binary.metadata)
    except CachetuneError as error:
        log.once(str(error), log.printable(f"registers and occupancy are unknown: {error}"))
        return found


def _options(binary: Binary) -> dict[str, Any]:
    """The key says which of the metadata's fields are options, whichever Triton built the binary."""
    names = re.findall(r"(?:^|, )(\w+)=", binary.key.parts.get("options", ""))
    return {name: binary.metadata[name] for name in names if name in binary.metadata}


def _searches(entry: StoredConfig) -> list[dict[str, Any]]:
    return [
        {
            "gpu": tuning.key.parts.get("gpu"),
            "key": tuning.key.values,
            "ms": trial.ms,
            "won": trial.config == tuning.winner,
            "failure": trial.failure and trial.failure.kind,
        }
        for tuning, trial in entry.searches
    ]


def summary(entry: StoredConfig) -> dict[str, Any]:
    """What is known without opening the binary, as JSON values."""
    return {
        "id": entry.id,
        "kernel": entry.kernel,
        "config": entry.config,
        "variant": entry.variant,
        **entry.version,
        "target": entry.target,
        "wins": entry.wins,
        "failure": entry.failure and {"kind": entry.failure.kind, "reason": entry.failure.reason},
    }


def facts(store: Store, entry: StoredConfig) -> dict[str, Any]:
    """Everything but the stages' text, as JSON values."""
    found = summary(entry) | {"searches": _searches(entry)}
    if (binary := entry.binary) is None:
        return found | {"stages": [], "resources": {}, "options": {}, "specialization": {}}
    stages = store.get_stages(entry.id) or {}
    return found | {
        "compile_ms": binary.compile_ms,
        "stages": [*stages, *(["sass"] if _is_cubin(binary) else [])],
        "resources": _resources(binary, stages),
        "options": _options(binary),
        "specialization": {name: binary.key.parts.get(name, "") for name in _KEY_PARTS},
    }


def stage(store: Store, entry: StoredConfig, name: str) -> str:
    """Raises `CachetuneError`, saying why, if the store does not have it."""
    if name == "sass" and entry.binary and _is_cubin(entry.binary):
        from cachetune._triton import disassembly

        return disassembly.sass(entry.binary.code)
    stages = store.get_stages(entry.id) or {}
    if name in stages:
        return stages[name]
    reasons = [f"it has {', '.join(stages)}" if stages else "the store has none of its stages"]
    if entry.binary is None and not entry.failure:
        reasons.append("no binary, as after a search in the interpreter; choose a config that has a target")
    if entry.failure:
        reasons.append(f"it failed with {entry.failure.kind}: {entry.failure.reason}")
    raise CachetuneError(f"{entry.id[:ID_LENGTH]} ({entry.config}) has no {name}: {', and '.join(reasons)}")


def _code_lines(text: str) -> list[str]:
    code = re.split(r"^\s*\.section\s+\.debug", text, maxsplit=1, flags=re.MULTILINE)[0]
    return [kept for line in code.splitlines() if (kept := _POSITIONS.sub("", line).rstrip())]


def stage_diff(store: Store, first: StoredConfig, second: StoredConfig, name: str) -> Iterator[str]:
    """A unified diff, with source positions and addresses left out."""
    before, after = (_code_lines(stage(store, entry, name)) for entry in (first, second))
    labels = [f"{entry.id[:ID_LENGTH]}.{name} ({entry.config})" for entry in (first, second)]
    return difflib.unified_diff(before, after, labels[0], labels[1], lineterm="")
