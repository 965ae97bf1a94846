"""Entries of the first release that have been copied to today's keys.

The originals stay, for processes of that release, until they are evicted. An empty file
`moved/<former digest>-<digest>` notes each copy, so that listings and bundles hold it once.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping

from cachetune.core import Key
from cachetune.core.records import Incidents, Trial, Tuning
from cachetune.store import entries, files
from cachetune.store.folder import Folder

MOVED = "moved"


def _trial(trial: Trial, renames: Mapping[str, str]) -> Trial:
    return dataclasses.replace(
        trial,
        config=renames.get(trial.config, trial.config),
        params={n: renames.get(v, v) if isinstance(v, str) else v for n, v in trial.params.items()},
        reference=trial.reference and renames.get(trial.reference, trial.reference),
        binary=trial.binary and renames.get(trial.binary, trial.binary),
    )


def renamed_tuning(tuning: Tuning, key: Key, renames: Mapping[str, str]) -> Tuning:
    decisions = {renames.get(each, each): renames.get(name, name) for each, name in tuning.decisions.items()}
    trials = tuple(_trial(trial, renames) for trial in tuning.trials)
    winner = renames.get(tuning.winner, tuning.winner)
    return dataclasses.replace(tuning, key=key, winner=winner, trials=trials, decisions=decisions)


def renamed_incidents(incidents: Incidents, key: Key, renames: Mapping[str, str]) -> Incidents:
    failures = {renames.get(name, name): failure for name, failure in incidents.failures.items()}
    return Incidents(key, failures, incidents.running and renames.get(incidents.running, incidents.running))


def note(folder: Folder, former: Key, key: Key) -> None:
    with contextlib.suppress(OSError):
        folder.mark(f"{MOVED}/{former.digest}-{key.digest}")


def _noted(folder: Folder) -> dict[str, list[str]]:
    return {name: os.path.basename(name).split("-", 1) for name in files.walk(folder.root, MOVED)}


def _digests(folder: Folder) -> set[str]:
    names = (name for kind in (entries.TUNINGS, entries.BINARIES) for name in folder.names(kind))
    return set(map(os.path.basename, names))


def copies(layers: Iterable[object]) -> dict[str, str]:
    """By an original's digest, that of its copy, for the copies that these layers still hold."""
    found: dict[str, str] = {}
    for layer in layers:
        if isinstance(layer, Folder):
            noted = _noted(layer)
            present = _digests(layer) if noted else set()
            found |= {pair[0]: pair[-1] for pair in noted.values() if pair[-1] in present}
    return found


def sweep(folder: Folder) -> None:
    """Remove the notes of copies that are gone."""
    noted = _noted(folder)
    present = _digests(folder) if noted else set()
    for name, pair in noted.items():
        if pair[-1] not in present:
            files.remove(folder.path(name))
