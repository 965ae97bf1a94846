"""Asks the installed Triton whether it can compile for a target."""

import functools
import os
import subprocess
import sys
import tempfile

import triton

from cachetune._triton import toolchain
from cachetune.core import devices, log
from cachetune.core.records import Target

_PROBE_SECONDS = 120
_PROBE = """
import ast, pathlib, resource, sys

sys.path[:] = ast.literal_eval(sys.argv[3])
import triton
from triton.backends.compiler import GPUTarget

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
folder = pathlib.Path(sys.argv[1])
source = folder / "empty.ttir"
source.write_text("module { tt.func public @empty() { tt.return } }")
for mark, target in ast.literal_eval(sys.argv[2]).items():
    triton.compile(str(source), target=GPUTarget(*target))
    (folder / mark).touch()
"""

_COMMON = {device.target for device in devices.KNOWN_DEVICES}
"""Every supported release compiles for these."""


@functools.cache
def _objection(target: Target) -> str | None:
    """Why an empty kernel does not compile, in a child process: LLVM aborts on a target that it lacks.

    A common target goes first, so that a compiler which does not work at all is not held against this one.
    The child is isolated, or `cachetune run` would attach to it too.
    """
    common = ("cuda", 90, 32) if target.backend == "cuda" else ("hip", "gfx942", 64)
    order = {"common": common, "asked": (target.backend, target.arch, target.warp_size)}
    try:
        with tempfile.TemporaryDirectory() as folder:
            search = [str(toolchain.ROOT.parent), *map(str, sys.path)]
            done = subprocess.run(
                [sys.executable, "-I", "-c", _PROBE, folder, repr(order), repr(search)],
                env={**os.environ, "TRITON_CACHE_DIR": folder, "TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROBE_SECONDS,
            )
            compiled = order.keys() & os.listdir(folder)
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stderr.decode(errors="replace").splitlines()
    naming = [line.rpartition("error: ")[2] for line in lines if target.name in line]
    return log.printable(naming[0][:200]) if naming and compiled == {"common"} else None


def require(target: Target) -> None:
    """Raises `ValueError` for a target that is mistyped, or that needs another release of Triton."""
    objection = None if target in _COMMON or target in devices.targets_here else _objection(target)
    if objection is not None:
        raise ValueError(
            f"unknown compute capability or target {target.name}: Triton {triton.__version__} cannot compile "
            f"for it ({objection}). Check its spelling, or install a Triton that has it"
        )
