"""`sweep`."""

from collections.abc import Iterable, Mapping
from typing import Any

from cachetune.compiler import capacity
from cachetune.core import log, settings
from cachetune.runtime import dry_runs
from cachetune.tools.sweep import elsewhere, launches, plan as plans
from cachetune.tools.sweep.here import Sweeper
from cachetune.tools.sweep.search import Share
from cachetune.tools.tables import exports
from cachetune.tools.tables.table import Table
from cachetune.tuning.strategies.strategy import Strategy


def sweep(
    setup: plans.Setup,
    configs: Iterable[Any],
    keys: Iterable[Mapping[str, Any]],
    *,
    name: str | None = None,
    search: str | Strategy | None = None,
    verify: plans.Verify | None = None,
) -> Table:
    """The table of the configs with which a function of plain kernels takes the least GPU time.

    For each dict in `keys`, `setup(**key)` makes inputs and gives `run(config)`. That is called many times,
    and is ended early where a kernel is not compiled yet. With `verify=True` the configs' results are checked
    against each other, and with a function against `verify(**key)`.

    Config values must be numbers, text or tuples of those. `name` defaults to that of `setup`. One key's
    inputs live at a time, and the binaries stay loaded until the process ends.

    Before each check, the tensors that kernels write get their first contents back, and `torch.empty` gives
    NaN or integers of 1. What torch's own operations change in place is not put back. Outputs that are all
    NaN are rejected.

    If `run` waits for the GPU with some configs only, their times include the host's, with a warning. A
    kernel that hangs during such a wait is not timed out. A config that has crashed the GPU is left out of
    every key. If a function cannot be sent to other processes, the sweep stays in this one, with a warning.
    """
    dry_runs.refuse("calls sweep")
    now = settings.current()
    plan = plans.make(setup, configs, name, search, verify, now)
    listed = plans.checked_keys(keys)
    tunings = elsewhere.sweep(plan, listed, now)
    left = [place for place in range(len(listed)) if place not in tunings]
    if left:
        with launches.watching() as watch:
            sweeper, share = Sweeper(plan, watch), Share(capacity.worker_count(now))
            for place in left:
                tunings[place] = sweeper.sweep(listed[place], share)
    for place, tuning in tunings.items():
        if tuning.provisional:
            cause = "its timings were noisy" if tuning.noisy else "a config was left out by accident"
            message = f"{plan.name}: the winner for {listed[place]} is provisional, as {cause}. Sweep again"
            log.once(message, log.printable(message))
    return Table._of(exports.entry_of(tuning, tuning.winner) for tuning in tunings.values())
