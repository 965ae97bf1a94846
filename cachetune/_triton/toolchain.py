"""Identifies the compiler, cheaply and in the same way on every machine that has it."""

import csv
import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars

from cachetune._triton import VERSION as VERSION
from cachetune.core import digest_of

ROOT = Path(triton.__file__).parent
NEWEST_KNOWN = (3, 9)
_TOOL_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_PTXAS-BLACKWELL_PATH")
_PLUGIN_VARIABLES = ("LLVM_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS")

# The knobs that change code. A release has only some of them.
LISTED_KNOBS = (
    ("compilation", "disable_line_info"),
    ("compilation", "dump_ir_extract_di_local_variables"),
    ("compilation", "enable_asan"),
    ("language", "force_disable_fp_fusion"),
    ("nvidia", "disable_ptxas_opt"),
    ("amd", "dump_mir"),
    ("amd", "global_prefetch"),
    ("amd", "local_prefetch"),
    ("amd", "use_async_copy"),
    ("amd", "use_block_pingpong"),
    ("amd", "use_buffer_atomics"),
    ("amd", "use_buffer_ops"),
    ("amd", "use_coexec_scheduler"),
    ("amd", "use_expert_scheduling"),
    ("amd", "use_in_thread_transpose"),
    ("runtime", "override_arch"),
)
"""Triton lists their variables among those that invalidate its cache."""

UNLISTED_KNOBS = (
    ("compilation", "enable_experimental_consan"),
    ("amd", "buffer_ops_analyze_small_tensor_range"),
    ("amd", "scalarize_packed_fops"),
    ("amd", "swap_mir_enable_misched"),
)
"""Triton's list leaves these out. All are off by default."""


def is_known() -> bool:
    """Whether this release's private interfaces are among those that cachetune is tested against."""
    return VERSION <= NEWEST_KNOWN


@functools.lru_cache(maxsize=256)
def _content_digest(path: str, size: int, modified: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def file_digest(path: str | os.PathLike[str]) -> str:
    """A digest of the file's content, remembered by size and modification time."""
    try:
        status = os.stat(path)
        return _content_digest(os.fspath(path), status.st_size, status.st_mtime_ns)
    except OSError:
        return "unreadable"


def library_identity(path: str) -> str:
    """An extern library by content, or by name if it is part of Triton."""
    return os.path.relpath(path, ROOT) if Path(path).is_relative_to(ROOT) else file_digest(path)


def _is_released(metadata: Path) -> bool:
    """A nightly has a suffix to its version, and a wheel that was built locally is not a `manylinux` one."""
    if not re.fullmatch(r"\w+-[\d.]+(\.post\d+)?\.dist-info", metadata.name):
        return False
    try:
        return not re.search(r"^Tag: .*-linux_", (metadata / "WHEEL").read_text(), re.MULTILINE)
    except OSError:
        return True


def _wheel_files() -> list[tuple[str, str]]:
    """Hashes from the wheel's RECORD.

    A release's version stands for its libraries, which differ between Python versions and so stay out.
    """
    for folder in sorted(os.listdir(ROOT.parent)):
        if "triton" in folder and folder.endswith(".dist-info") and f"-{triton.__version__}" in folder:
            try:
                rows = csv.reader((ROOT.parent / folder / "RECORD").read_text().splitlines())
            except OSError:
                continue
            files = [(row[0], row[1]) for row in rows if len(row) > 1 and row[0].startswith("triton/")]
            if files:
                left_out = (".so", ".pyc") if _is_released(ROOT.parent / folder) else (".pyc",)
                return sorted(file for file in files if not file[0].endswith(left_out))
    return []


def _source_files() -> list[tuple[str, str]]:
    """A build from source has no RECORD: its libraries go by size and modification time."""
    sources = [(str(path.relative_to(ROOT)), file_digest(path)) for path in sorted(ROOT.rglob("*.py"))]
    patterns = ("_C/libtriton*", "backends/amd/lib/libtriton*")
    libraries = [path.stat() for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    return sources + [(str(status.st_size), str(status.st_mtime_ns)) for status in libraries]


@functools.cache
def toolchain() -> str:
    return f"triton {triton.__version__} {digest_of(_wheel_files() or _source_files())[:16]}"


def _knob(group: str, name: str) -> Any:
    return getattr(getattr(knobs, group), name, None)


def _switches() -> dict[str, str]:
    """Those that Triton's list of variables does not show."""
    found = {name: str(value) for group, name in UNLISTED_KNOBS if (value := _knob(group, name))}
    # A knob can be set without its variable.
    for group, name in LISTED_KNOBS:
        owner = getattr(knobs, group)
        if name in vars(owner) and getattr(owner, name) != getattr(type(owner)(), name, None):
            found[name] = str(getattr(owner, name))
    for name in ("fp32_default", "default_fp_fusion"):
        if name in vars(knobs.language):
            found[name] = str(getattr(knobs.language, name))
    return found


def _loaded_identity(path: str) -> str:
    """A library that the system's loader has to search for goes by its name."""
    return library_identity(path) if os.path.exists(path) else path


def _files() -> dict[str, str]:
    """The programs, libraries and machine IR that take the place of Triton's own, by content."""
    found = {name: library_identity(path) for name in _TOOL_VARIABLES if (path := os.environ.get(name))}
    for name in ("ptxas", "ptxas_blackwell"):
        path = vars(knobs.nvidia).get(name)
        if isinstance(path, str) and path not in map(os.environ.get, _TOOL_VARIABLES):
            found[name] = library_identity(path)
    for name in _PLUGIN_VARIABLES:
        if paths := os.environ.get(name):
            found[name] = os.pathsep.join(map(_loaded_identity, paths.split(os.pathsep)))
    if library := _knob("amd", "codegen_path"):
        found["codegen_path"] = _loaded_identity(library)
    if folder := _knob("amd", "swap_mir"):
        swapped = [(path.name, file_digest(path)) for path in sorted(Path(folder).glob("*.txt"))]
        found["swap_mir"] = digest_of(swapped)
    return found


def environment() -> str:
    """Everything outside a kernel and its options that changes its code."""
    variables = {**get_cache_invalidating_env_vars(), **_switches(), **_files()}
    return " ".join(f"{name}={value}" for name, value in sorted(variables.items()))
