"""Reads a cubin with the NVIDIA tools that Triton ships. None of them needs a GPU."""

import re
import subprocess
import tempfile

from triton import knobs

from cachetune.core import CachetuneError

_TIMEOUT = 120


def _run(tool: str, option: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        try:
            command = [getattr(knobs.nvidia, tool).path, option, file.name]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
        except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
            raise CachetuneError(f"cannot run {tool}: {error}") from None
    if done.returncode:
        raise CachetuneError(f"{tool} cannot read the binary: {done.stderr.strip()}")
    return done.stdout


def sass(cubin: bytes) -> str:
    """Raises `CachetuneError` if the tool is missing or refuses the binary."""
    return _run("nvdisasm", "--print-code", cubin)


def usage(cubin: bytes, function: str) -> dict[str, int]:
    """The function's `REG`, and its bytes of `STACK`, `LOCAL` and static `SHARED` memory."""
    listing = _run("cuobjdump", "--dump-resource-usage", cubin)
    if not (found := re.search(rf"Function {re.escape(function)}:\s+(REG:.*)", listing)):
        raise CachetuneError(f"the binary has no function {function}")
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", found[1])}
