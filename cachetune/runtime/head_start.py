"""What starts with the program, so that its first call need not wait for it."""

import os

import torch

from cachetune.compiler import feed
from cachetune.compiler.pool import pool
from cachetune.core import Settings
from cachetune.store import entries


def _has_no_binaries(settings: Settings) -> bool:
    local = os.path.isdir(settings.dir / entries.LAYOUT / entries.BINARIES)
    return not (local or settings.mounts or settings.remote)


def _may_have_gpu(settings: Settings) -> bool:
    """Asking for the devices would start CUDA, and the program may yet fork or hide some."""
    return settings.backend != "interpreter" and bool(torch.backends.cuda.is_built())


def begin(settings: Settings) -> None:
    """Start the manifest of the `prepare` setting, and the pool if the first call is sure to compile."""
    feed.start(settings)
    if not settings.strict and _may_have_gpu(settings) and _has_no_binaries(settings):
        pool().start()
