"""Lays a dump's records out as folders, an index and a legend. Needs neither Triton nor a GPU."""

import collections
import contextlib
import csv
import dataclasses
import io
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from cachetune.core import CachetuneError
from cachetune.core.log import printable
from cachetune.store import files
from cachetune.tools.observe import naming
from cachetune.tools.observe.usage import FORMAT, RECORDS, Usage, kept_stages, read_usages

STAGES = ("ttgir", "ttir", "llir", "ptx", "sass", "cubin", "amdgcn", "hsaco")
"""The index names a variant's file of the first of these that was dumped."""
COLUMNS = "shape kernel file launches sweep_launches num_warps num_stages constexprs cache_hash".split()  # noqa: SIM905

_LOCK_SECONDS = 120
_WRITTEN = "written.txt"
_LEGEND = """\
# File names

Each variant that really ran is in `<shape>/<kernel>/<name>.<stage>`. Beside it, `<name>.json` has its
constexprs, specializations and signature. `index.tsv` also lists the variants that only ran in trials.

A name is made of:

1. The constexprs that vary in its folder, abbreviated as below. `True` and `False` are 1 and 0.
2. `w` and `num_warps`, then `s` and `num_stages`.
3. Only where names would still clash: the dtypes that differ; then the specializations that differ
   (`n-div16`: `n` is a multiple of 16, `n-is1`: it is 1, `n-any`: neither); then the start of the cache hash.

| Kernel | Abbreviation | Constexpr |
|---|---|---|
"""

Folders = Mapping[tuple[str, str], Sequence[Usage]]


def checked_stages(stages: Iterable[str]) -> tuple[str, ...]:
    listed = (stages,) if isinstance(stages, str) else tuple(stages)
    if not listed or not set(listed) <= set(STAGES):
        raise ValueError(f"stages must be one or more of {', '.join(STAGES)}, not {stages!r}")
    return listed


def prepare(directory: str | os.PathLike[str], *, fresh: bool) -> Path:
    """Make the directory ready for records. `fresh` removes an earlier dump from it, and nothing else."""
    if not os.fspath(directory):
        raise ValueError("directory must be a path, not an empty string")
    root = Path(directory).expanduser().absolute()
    for name in ("index.tsv", "naming.md"):
        if (root / name).exists() and not (root / RECORDS).is_dir():
            raise CachetuneError(f"cannot dump into {root}: it holds a {name} that is not from a dump")
    try:
        if fresh and (root / RECORDS).is_dir():
            _remove_others(root, keep=())
            shutil.rmtree(root / RECORDS)
        (root / RECORDS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CachetuneError(f"cannot dump into {root}: {files.reason(error)}") from error
    return root


def _remove_others(root: Path, keep: Iterable[str]) -> None:
    """Remove what the last layout wrote and this one did not, as names change when variants are added."""
    listing = root / RECORDS / _WRITTEN
    for name in set(listing.read_text().splitlines() if listing.exists() else ()) - set(keep):
        if root.resolve() in (path := root / name).resolve().parents:
            files.remove(str(path))
            with contextlib.suppress(OSError):
                for folder in list(Path(name).parents)[:-1]:
                    (root / folder).rmdir()


def _abbreviations(folders: Folders) -> dict[str, dict[str, str]]:
    """By kernel, so that one abbreviation means the same in all of its folders."""
    varying: dict[str, list[str]] = collections.defaultdict(list)
    for (_, kernel), usages in folders.items():
        varying[kernel] += naming.varying_constexprs([usage.variant for usage in usages])
    return {kernel: naming.abbreviations(names) for kernel, names in varying.items()}


def _legend(short: Mapping[str, Mapping[str, str]]) -> str:
    rows = [(kernel, letters, name) for kernel in sorted(short) for name, letters in short[kernel].items()]
    lines = [" | ".join(f"`{naming.path_part(cell)}`" for cell in row) for row in rows]
    return _LEGEND + "".join(f"| {line} |\n" for line in lines)


def _index(usages: Sequence[Usage], main_files: Mapping[tuple[str, str], str]) -> str:
    table = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    table.writerow(COLUMNS)
    for usage in usages:
        variant = usage.variant
        file = main_files.get((usage.shape, variant.cache_hash), "")
        constexprs = " ".join(f"{name}={value}" for name, value in variant.constexprs.items())
        counts = (usage.launches, usage.sweep_launches, variant.num_warps, variant.num_stages)
        row = (usage.shape, variant.kernel, file, *counts, constexprs, variant.cache_hash)
        table.writerow(printable(str(cell)) for cell in row)
    return text.getvalue()


def _contents(root: Path, usages: Sequence[Usage]) -> dict[str, Path | str]:
    """By relative path, each file's text or the record that it is a copy of."""
    folders = collections.defaultdict(list)
    for usage in usages:
        if usage.launches:
            folders[usage.shape, usage.variant.kernel].append(usage)
    short, kept = _abbreviations(folders), kept_stages(root)
    contents: dict[str, Path | str] = {}
    main_files = {}
    for (shape, kernel), used in folders.items():
        names = naming.file_names([usage.variant for usage in used], short[kernel])
        for variant in (usage.variant for usage in used):
            stem = f"{naming.path_part(shape)}/{naming.path_part(kernel)}/{names[variant.cache_hash]}"
            described = {"format": FORMAT, "shape": shape, **dataclasses.asdict(variant)}
            contents[f"{stem}.json"] = json.dumps(described, indent=2) + "\n"
            stages = {path.suffix[1:]: path for path in kept.get(variant.cache_hash, ())}
            contents |= {f"{stem}.{stage}": path for stage, path in stages.items()}
            main = next((stage for stage in STAGES if stage in stages), "json")
            main_files[shape, variant.cache_hash] = f"{stem}.{main}"
    return {**contents, "index.tsv": _index(usages, main_files), "naming.md": _legend(short)}


def _write(path: Path, content: Path | str) -> None:
    data = content.read_bytes() if isinstance(content, Path) else content.encode()
    if not path.is_file() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(str(path)) as file:
            file.write(data)


def lay_out(root: Path) -> list[Usage]:
    """Write the dump from the records of every process so far, and return its rows."""
    try:
        with FileLock(root / RECORDS / "layout.lock", timeout=_LOCK_SECONDS):
            usages = read_usages(root)
            usages.sort(key=lambda u: (u.shape, u.variant.kernel, -u.launches, u.variant.cache_hash))
            contents = _contents(root, usages)
            _remove_others(root, keep=contents)
            _write(root / RECORDS / _WRITTEN, "".join(f"{name}\n" for name in contents))
            for name, content in contents.items():
                _write(root / name, content)
    except Timeout:
        raise CachetuneError(f"cannot write the dump in {root}: another process keeps it locked") from None
    except OSError as error:
        raise CachetuneError(f"cannot write the dump in {root}: {files.reason(error)}") from error
    return usages
