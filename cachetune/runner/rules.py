"""What a runner is told about the trials of one kernel."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from cachetune.core import Settings
from cachetune.runner.verification import Reference


@dataclasses.dataclass(frozen=True)
class Rules:
    written: Collection[str] = ()
    """Arguments to protect, beside those that the IR shows as written."""
    zeroed: Collection[str] = ()
    pre_hook: Callable[..., object] | None = None
    post_hook: Callable[..., object] | None = None
    timer: Callable[..., Any] | None = None
    """A `do_bench`."""
    timer_judges_all: bool = False
    """Otherwise the race runs first, and the timer decides between close finalists."""
    verify: bool | Reference = False
    repeatable: bool = False
    """Writes that cannot be undone do no harm."""
    in_place: bool = False
    """Trials need the caller's own addresses, so they cannot run on copies."""
    timeout: float = Settings.trial_timeout
    """Seconds for a candidate's first launch."""
