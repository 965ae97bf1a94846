"""From the store's searches to a table's entries."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable

from cachetune.core import Tuning, names
from cachetune.store import Store, manage, versions
from cachetune.store.tables import entry as entries
from cachetune.store.tables.entry import Entry
from cachetune.store.versions import History, Versions


def entry_of(tuning: Tuning, winner: str) -> Entry:
    """`winner` may be any of the tuning's trials."""
    key = tuning.key
    trial = next(trial for trial in tuning.trials if trial.config == winner)
    parameters = dict(trial.params)
    if any(other.params == trial.params and other is not trial for other in tuning.trials):
        parameters["pre_hook"] = names.hook_in(winner)
    return Entry(
        kernel=tuning.name or key.kernel,
        config=entries.config_of_trial(parameters),
        key=entries.key_of(key),
        dtypes=entries.dtypes_of(key),
        gpu=key.parts.get("gpu", ""),
        device=key.parts.get("device", ""),
        options=key.parts.get("options", ""),
        us=None if trial.ms is None else max(0.01, round(trial.ms * 1000, 2)),
        shapes=tuning.shapes,
        source=versions.source_of(key)[: entries.SOURCE_LENGTH],
        triton=versions.triton_of(key),
        verified=trial.verified and (trial.reference or True),
    )


def entries_of(tuning: Tuning) -> list[Entry]:
    """Calls with one key may be pruned to different lists, each with a winner of its own."""
    timed = {trial.config for trial in tuning.trials if trial.ms is not None and trial.failure is None}
    winners = dict.fromkeys([tuning.winner, *tuning.decisions.values()])
    return [entry_of(tuning, winner) for winner in winners if winner in timed]


@dataclasses.dataclass
class Searches:
    """Those that a table is made of, and those that are left out."""

    current: list[Tuning] = dataclasses.field(default_factory=list)
    superseded: list[Tuning] = dataclasses.field(default_factory=list)
    noisy: list[Tuning] = dataclasses.field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [entry for tuning in self.current for entry in entries_of(tuning)]


def searches(store: Store, kernels: Collection[str] = (), wanted: Versions = versions.ALL) -> Searches:
    return among(manage.tunings(store, kernels), kernels, wanted)


def among(stored: Iterable[Tuning], kernels: Collection[str], wanted: Versions = versions.ALL) -> Searches:
    """For each call the latest. Superseded sources stay out, unless they are `wanted` by name."""
    tunings = [tuning for tuning in stored if wanted.takes(tuning.key)]
    if kernels and all("." in each for each in kernels):
        tunings = [
            t for t in tunings if any(names.may_be_one(t.name or t.key.kernel, each) for each in kernels)
        ]
    history, found = History(tunings), Searches()
    latest: dict[Hashable, Tuning] = {}
    for tuning in sorted(tunings, key=lambda tuning: tuning.created):
        made = entries_of(tuning)
        if not made:  # a kernel's only config
            continue
        if not wanted.sources and history.supersedes(tuning):
            found.superseded.append(tuning)
        elif tuning.noisy:
            found.noisy.append(tuning)
        else:  # without a module, only its source tells a kernel from its namesakes
            latest[made[0].slot, "" if tuning.name else made[0].source] = tuning
    found.current = list(latest.values())
    return found
