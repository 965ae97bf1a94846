"""What `cachetune run` does in each process, once that has imported Triton."""

from __future__ import annotations

import atexit
import contextlib
import json
import os

VARIABLE = "CACHETUNE_RUN"
"""Carries the command's options to its processes, as JSON."""


def attach() -> None:
    import cachetune

    options = json.loads(os.environ.get(VARIABLE) or "{}")
    stack, process = contextlib.ExitStack(), os.getpid()
    atexit.register(lambda: stack.close() if os.getpid() == process else None)
    cachetune.install()
    if path := options.get("record"):
        stack.enter_context(cachetune.record(path, contents=options["contents"]))
    if path := options.get("dump"):
        stack.enter_context(cachetune.dump_ir(path))
    if path := options.get("profile"):
        mode = {"mode": options["profile_mode"]} if options["profile_mode"] else {}
        stack.enter_context(cachetune.profile(path, **mode))
