"""What `cachetune run` does in each process, once that has imported Triton."""

import atexit
import contextlib
import dataclasses
import json
import os
import sys

from cachetune.core import CachetuneError, log, settings

VARIABLE = "CACHETUNE_RUN"
"""Carries the command's options to its processes, as JSON."""


def unknown_variables() -> list[str]:
    """Those of the environment that look like settings, and are none."""
    known = {f"CACHETUNE_{field.name.upper()}" for field in dataclasses.fields(settings.Settings)}
    known.add(VARIABLE)
    return sorted(name for name in os.environ if name.startswith("CACHETUNE_") and name not in known)


def attach() -> None:
    import cachetune

    options = json.loads(os.environ.get(VARIABLE) or "{}")
    stack, process = contextlib.ExitStack(), os.getpid()
    cachetune.install()
    try:
        if path := options.get("record"):
            stack.enter_context(cachetune.record(path, contents=options["contents"]))
        if path := options.get("dump"):
            stack.enter_context(cachetune.dump_ir(path))
        if path := options.get("profile"):
            stack.enter_context(cachetune.profile(path, mode=options["profile_mode"]))
    except (CachetuneError, ValueError, OSError) as error:  # a traceback would point at the program's imports
        sys.exit(f"cachetune: error: {log.printable(' '.join(str(error).splitlines()))}")
    # Registered last, so that it runs before the exit handlers of what it closes.
    atexit.register(lambda: stack.close() if os.getpid() == process else None)
