"""What `cachetune run` does in each process, once that has imported Triton."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
from pathlib import Path

VARIABLE = "CACHETUNE_RUN"
"""Carries the command's options to its processes, as JSON."""


def _for_this_rank(path: Path) -> Path:
    rank = os.environ.get("RANK", "")
    return path.with_stem(f"{path.stem}-rank{rank}") if rank.isdecimal() else path


def attach() -> None:
    import cachetune

    options = json.loads(os.environ.get(VARIABLE) or "{}")
    stack, process = contextlib.ExitStack(), os.getpid()
    cachetune.install()
    if path := options.get("record"):
        stack.enter_context(cachetune.record(path, contents=options["contents"]))
    if path := options.get("dump"):
        stack.enter_context(cachetune.dump_ir(path))
    if path := options.get("profile"):
        mode = {"mode": options["profile_mode"]} if options["profile_mode"] else {}
        stack.enter_context(cachetune.profile(_for_this_rank(Path(path)), **mode))
    # Registered last, so that it runs before the exit handlers of what it closes.
    atexit.register(lambda: stack.close() if os.getpid() == process else None)
