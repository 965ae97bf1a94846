"""Cuts a kernel's list down to the configs that its stored searches need."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from cachetune.core import Trial, Tuning, names
from cachetune.core.names import CONFIG_OPTIONS
from cachetune.store.tables import entry as entries
from cachetune.tools.tables import covers

WITHIN = 0.03
"""By default, how much slower than the best a key may get, as a share."""


@dataclasses.dataclass(frozen=True)
class Trimmed:
    kernel: str
    keys: int
    tried: int
    """How many configs the searches had."""
    configs: list[Trial]
    is_smallest: bool
    worst: float
    """The largest loss on any key, as a share."""
    compile_seconds: float
    saved_seconds: float


def _slowdowns(tuning: Tuning) -> dict[str, float]:
    times = {trial.config: trial.ms for trial in tuning.trials if trial.ms and trial.failure is None}
    best = times.get(tuning.winner) or min(times.values())
    return {name: max(0.0, ms / best - 1) for name, ms in times.items()}


def _compile_seconds(tunings: Iterable[Tuning], configs: Iterable[str]) -> float:
    """Keys share binaries, and each counts once."""
    wanted = set(configs)
    trials = [trial for tuning in tunings for trial in tuning.trials if trial.config in wanted]
    return sum({trial.binary or trial.config: trial.compile_ms or 0.0 for trial in trials}.values()) / 1000


def trim(kernel: str, tunings: Sequence[Tuning], within: float) -> Trimmed:
    """A config that a search did not time counts as too slow for that key."""
    trials = {trial.config: trial for tuning in tunings for trial in tuning.trials}
    losses = [_slowdowns(tuning) for tuning in tunings]
    close = [{name for name, loss in each.items() if loss <= within + 1e-9} for each in losses]

    def rank(name: str) -> tuple[float, str]:
        return sum(min(each.get(name, 1.0), 1.0) for each in losses), name

    cover = covers.smallest(close, sorted(set().union(*close), key=rank))
    kept = sorted(cover.members, key=rank)
    worst = max(min(each[name] for name in kept if name in each) for each in losses)
    total = _compile_seconds(tunings, trials)
    saved = total - _compile_seconds(tunings, kept)
    configs = [trials[name] for name in kept]
    return Trimmed(kernel, len(tunings), len(trials), configs, cover.is_smallest, worst, total, saved)


def by_kernel(tunings: Iterable[Tuning], within: float) -> list[Trimmed]:
    grouped: dict[tuple[str, str], list[Tuning]] = {}
    for tuning in tunings:  # without a module, only its source tells a kernel from its namesakes
        slot = (tuning.name, "") if tuning.name else (tuning.key.kernel, tuning.key.parts.get("source", ""))
        grouped.setdefault(slot, []).append(tuning)
    return [trim(name, grouped[name, source], within) for name, source in sorted(grouped)]


def _code(trial: Trial, name: str, value: object) -> str:
    """A dtype is written as its name. Any other object stays quoted text, for the reader to replace."""
    if not isinstance(value, str) or f"{name}={value!r}" in trial.config:
        return repr(value)
    if value in ("inf", "-inf", "nan"):
        return f"float({value!r})"
    if not re.fullmatch(r"(tl|torch)\.\w+", value, re.ASCII):
        return repr(value)
    return re.sub(r"^tl\.bf(?=\d)", "tl.bfloat", re.sub(r"^tl\.fp(?=\d)", "tl.float", value))


def as_code(trial: Trial) -> str:
    """The `triton.Config(...)` to paste."""
    values = dict(entries.config_of_trial(trial.params))
    options = [f"{name}={values.pop(name)!r}" for name in CONFIG_OPTIONS if name in values]
    hook = names.hook_in(trial.config).partition(" #")[0]
    if hook:
        options.append(f"pre_hook={hook if hook.isidentifier() else '...'}")
    kwargs = ", ".join(f"{name!r}: {_code(trial, name, value)}" for name, value in values.items())
    return f"triton.Config({{{kwargs}}}, {', '.join(options)})"
