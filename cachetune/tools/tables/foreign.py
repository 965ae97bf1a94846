"""Reads the winners that other tools have kept: a Triton cache's, fla's, vLLM's and SGLang's."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from cachetune.core.names import CONFIG_OPTIONS
from cachetune.store import files
from cachetune.store.tables import entry as entries, text
from cachetune.store.tables.entry import Entry
from cachetune.store.tables.text import Contents
from cachetune.tools.tables import moe_files

_TRITONS = ".autotune.json"

Makers = Mapping[str, Callable[[], Mapping[str, Any]]]
"""By what it is called in its file, what gives an entry's fields."""


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """From the attributes of a `triton.Config`."""
    return {**config["kwargs"], **{name: config[name] for name in CONFIG_OPTIONS if name in config}}


def _unnamed(key: Any) -> dict[str, Any]:
    if not isinstance(key, list):
        raise ValueError("its key is not a list")
    values, dtypes = entries.split_tritons_key(key)
    return {"key": entries.as_json(values), "dtypes": entries.as_json(dtypes)}


def _of_triton(path: Path, data: Mapping[str, Any]) -> dict[str, Any]:
    """Its times are from another clock, so they stay out."""
    timed = [(each if isinstance(each, list) else [each], config) for config, each in data["configs_timings"]]
    times, config = min(timed, key=lambda pair: pair[0], default=([math.inf], {}))
    if not math.isfinite(times[0]):
        raise ValueError("none of its configs ran")
    return {"kernel": path.name.removesuffix(_TRITONS), "config": _flat(config), **_unnamed(data["key"])}


def _of_fla(path: Path, data: Mapping[str, Any]) -> Makers:
    """Its files lie in a folder that is named for their GPU."""
    folder = path.absolute().parent
    is_gpu = folder.parent.name == "configs" or re.match(r"(NVIDIA|AMD|Tesla|Intel)_", folder.name)
    common = {"kernel": data.get("kernel_name") or path.stem, "triton": data.get("triton_version")}
    common["gpu"] = folder.name.replace("_", " ") if is_gpu else None

    def maker(found: Any) -> Callable[[], Mapping[str, Any]]:
        return lambda: {**common, "config": _flat(found["config"]), **_unnamed(found["autotune_key"])}

    makers = {f"entry {name}": maker(found) for name, found in (data.get("autotune_entries") or {}).items()}
    default = data if "kwargs" in data else data.get("default_config")
    if default is not None:
        makers["its default config"] = lambda: {**common, "config": _flat(default)}
    return makers


def _with_batch_size(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    if fields["key"][moe_files.BATCH] is None:
        raise ValueError("it is no whole number")
    return fields


def _of_moe(path: Path, data: Mapping[str, Any]) -> Makers:
    by_size = moe_files.fields_in(path, data)
    return {f"batch size {size}": functools.partial(_with_batch_size, each) for size, each in by_size.items()}


def _makers(path: Path, data: Mapping[str, Any]) -> Makers:
    if path.name.endswith(_TRITONS):
        return {"its winner": lambda: _of_triton(path, data)}
    if moe_files.has_name(path):
        return _of_moe(path, data)
    if data.keys() & {"autotune_entries", "default_config", "kwargs"}:
        return _of_fla(path, data)
    if "child_paths" in data or {"hash", "target"} <= data.keys():  # what else a Triton cache holds
        return {}
    if any(name.isdecimal() for name in data):
        raise ValueError("a MoE file needs its name, such as E=8,N=1792,device_name=NVIDIA_H200.json")
    raise ValueError("it is not a table, nor a file of Triton's, fla's, vLLM's or SGLang's")


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return files.reason(error) if isinstance(error, (OSError, ValueError)) else "it has an unknown layout"


_BAD_CONTENT = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def _read_file(path: Path) -> Contents:
    contents = Contents()
    try:
        whole = text.read_text(path)
        if text.is_table(whole):
            return text.read(path)
        makers = _makers(path, json.loads(whole))
    except (OSError, *_BAD_CONTENT) as error:
        return Contents(faults=[f"{path}: {_cause(error)}"])
    for name, make in makers.items():
        try:
            contents.entries.append(entries.from_fields(dict(make()), str(path)))
        except _BAD_CONTENT as error:
            contents.faults.append(f"{path}: {name}: {_cause(error)}")
    return contents


def _newest(found: Iterable[Entry]) -> list[Entry]:
    """Of each call, those from the newest Triton and then from the newest file. A person's entries stay."""
    ages: dict[str, int] = {}
    by_call: dict[Hashable, dict[Any, list[Entry]]] = {}
    written_by_hand = []
    for entry in found:
        if entry.line and not entry.triton:
            written_by_hand.append(entry)
            continue
        if entry.path not in ages:
            ages[entry.path] = Path(entry.path).stat().st_mtime_ns
        release = tuple(map(int, re.findall(r"\d{1,9}", entry.triton)))
        by_call.setdefault(entry.slot, {}).setdefault((release, ages[entry.path], entry.path), []).append(
            entry
        )
    return written_by_hand + [entry for ranked in by_call.values() for entry in ranked[max(ranked)]]


def read(paths: Iterable[Path], *, gpu: str = "") -> tuple[Contents, int]:
    """Files and folders, with the number of entries that newer ones replace. `gpu` is for those with none."""
    contents = Contents()
    for path in paths:
        found = text.json_files(path) if path.is_dir() else [path]
        parts = [_read_file(file) for file in found]
        if not any(part.entries or part.faults for part in parts):
            advice = "Triton writes its winners only with cache_results=True or TRITON_CACHE_AUTOTUNING=1"
            parts = [Contents(faults=[f"{path}: it holds no winner. {advice}"])]
        for part in parts:
            contents.entries += [dataclasses.replace(each, gpu=each.gpu or gpu) for each in part.entries]
            contents.faults += part.faults
    newest = _newest(contents.entries)
    return Contents(newest, contents.faults), len(contents.entries) - len(newest)
