"""The files in which vLLM and SGLang keep their fused MoE configs: one for each layer shape and GPU.

A file maps batch sizes to configs. Its name has the rest, as in
`E=8,N=1792,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json`.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cachetune.store.tables import entry as entries, text
from cachetune.store.tables.entry import Entry, Value

KERNEL = "fused_moe"
BATCH = "M"
SERVERS = ("vllm", "sglang")
TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
"""The servers' kernel needs these."""

_NAME = re.compile(
    r"E=(?P<E>\d+),N=(?P<N>\d+),device_name=(?P<gpu>[^,]+?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=(?P<block_shape>\[[\d, ]+\]))?(?:,per_channel_quant=(?P<per_channel_quant>True))?"
    r"(?P<down>_down)?\.json"
)
_IN_NAMES = ("E", "N", "dtype", "block_shape", "per_channel_quant", "down")
_UNNAMED_DTYPES = ("", "None", "auto", "float16", "bfloat16", "fp16", "bf16")


def has_name(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def fields_in(path: Path, data: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By batch size, an entry's fields. SGLang has Triton's release in the folder's name."""
    named = _NAME.fullmatch(path.name)
    assert named is not None
    key = {name: entries.value_of(named[name]) for name in _IN_NAMES if named[name]}
    key |= {"down": True} if "down" in key else {}
    folder = re.fullmatch(r"triton_([\d_]+)", path.absolute().parent.name)
    triton = data.get("triton_version") or (folder and folder[1].replace("_", "."))
    common = {"kernel": KERNEL, "gpu": named["gpu"].replace("_", " "), "triton": triton}
    return {
        size: {**common, "key": {**key, BATCH: int(size) if size.isdecimal() else None}, "config": config}
        for size, config in data.items()
        if size != "triton_version"
    }


def _word(text: str) -> str:
    if not re.fullmatch(r"[\w().+-]+", text):
        raise ValueError(f"{text!r} cannot be part of a file's name")
    return text


def _file_name(key: Mapping[str, Value], gpu: str, server: str) -> str:
    for name in ("E", "N"):
        if type(key.get(name)) is not int:
            raise ValueError(f"its key has no whole number {name}; give one with --key {name}=...")
    if not gpu:
        raise ValueError("it names no GPU; give one with --gpu")
    device = "NVIDIA_H200" if server == "vllm" and "H200" in gpu.split() else gpu.replace(" ", "_")
    parts = [f"E={key['E']}", f"N={key['N']}", f"device_name={_word(device)}"]
    dtype, blocks = str(key.get("dtype")).removeprefix("torch."), key.get("block_shape")
    if dtype not in _UNNAMED_DTYPES:
        if dtype != "float32" and str(key["dtype"]).startswith("torch."):
            raise ValueError(f"the servers name a quantisation, such as fp8_w8a8, and not {key['dtype']}")
        parts.append(f"dtype={_word(dtype)}")
    if isinstance(blocks, tuple) and all(blocks):
        comma = "," if server == "vllm" else ", "
        parts.append(f"block_shape=[{comma.join(_word(str(size)) for size in blocks)}]")
    if server == "vllm" and key.get("down"):
        raise ValueError("vLLM has no files for the down projection alone")
    if server == "sglang" and key.get("per_channel_quant"):
        parts.append("per_channel_quant=True")
    return ",".join(parts) + "_down" * bool(key.get("down")) + ".json"


def _batch_size(key: Mapping[str, Value], batch: str | None) -> int:
    others = [name for name in key if name not in _IN_NAMES]
    size = key.get(batch or (others[0] if len(others) == 1 else BATCH))
    if type(size) is not int:
        raise ValueError(f"its key has no batch size {batch or BATCH}; name one with --batch")
    return size


class Files(NamedTuple):
    configs: dict[str, dict[int, Entry]]
    """By a file's name, and then by batch size."""
    unmapped: list[str]


def files_for(
    listed: Iterable[Entry], server: str, *, gpu: str, given: Mapping[str, Value], batch: str | None
) -> Files:
    """`gpu` and `given` supply what an entry lacks."""
    configs: dict[str, dict[int, Entry]] = {}
    unmapped = []
    for entry in listed:
        key = {**given, **dict(entry.key or ())}
        try:
            name, size = _file_name(key, entry.gpu or gpu, server), _batch_size(key, batch)
            first = configs.setdefault(name, {}).setdefault(size, entry)
            if first.config != entry.config:
                raise ValueError(f"{name} has another config for batch size {size}, from {first.place}")
        except ValueError as error:
            unmapped.append(f"{entry.place}: {entry.kernel}: {error}")
    return Files(configs, unmapped)


def updated(path: Path, by_size: Mapping[int, Entry]) -> str:
    """The file's text with these configs. Its other batch sizes stay."""
    try:
        old = json.loads(text.read_text(path)) if path.exists() else {}
        sizes = {int(size): config for size, config in old.items() if size != "triton_version"}
    except (OSError, ValueError, AttributeError, RecursionError):
        raise ValueError(f"{path} is left as it is, since it is no map from batch sizes to configs") from None
    sizes |= {size: entries.as_json(entry.config) for size, entry in by_size.items()}
    return json.dumps(dict(sorted(sizes.items())), indent=4) + "\n"
