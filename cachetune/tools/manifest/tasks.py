"""What a cluster's nodes do. Each task works in a store of its own, and sends back what that gained."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cachetune._triton import hooks
from cachetune.compiler import builds
from cachetune.core import Settings, settings
from cachetune.core.records import Binary, Failure, FailureKind, Incidents, Target, Tuning, pack_stages
from cachetune.store import Store, manage, open_store
from cachetune.tools.manifest.manifest import Line, Unusable
from cachetune.tools.manifest.replay import Replay
from cachetune.tools.manifest.work import Outcome, Work

_SHARED_SETTINGS = (
    *("backend", "log", "verify", "isolate", "full_sweep", "compile_timeout", "trial_timeout"),
    *("search", "max_autotune", "autotune_pointwise"),
)


def shared_settings(now: Settings) -> dict[str, Any]:
    """The settings that follow a task. Paths, and the remote with its password, stay with the caller."""
    return {name: getattr(now, name) for name in _SHARED_SETTINGS}


@dataclasses.dataclass(frozen=True)
class Gains:
    binaries: list[tuple[Binary, bytes]]
    """Each with its packed stages."""
    tunings: list[Tuning]
    incidents: list[Incidents]

    @classmethod
    def of(cls, store: Store) -> "Gains":
        records = [e.record for e in manage.list_entries(store) if e.location == store.local.label]
        binaries = [record for record in records if isinstance(record, Binary)]
        return cls(
            [(binary, pack_stages(store.get_stages(binary.key.digest) or {})) for binary in binaries],
            [record for record in records if isinstance(record, Tuning)],
            [record for record in records if isinstance(record, Incidents)],
        )

    def add_to(self, store: Store) -> None:
        for binary, stages in self.binaries:
            store.put_binary(binary, stages)
        for tuning in self.tunings:
            store.put_tuning(tuning)
            store.drop_incidents(tuning.key)
        for incidents in self.incidents:
            store.put_incidents(incidents)


@contextlib.contextmanager
def _scratch(shared: Mapping[str, Any], bundle: bytes = b"") -> Iterator[Settings]:
    with tempfile.TemporaryDirectory(prefix="cachetune-") as folder:
        mounts = [Path(folder, "known.zip")] if bundle else []
        for mount in mounts:
            mount.write_bytes(bundle)
        with settings.configure(**shared, dir=Path(folder, "store"), mounts=mounts, mode="tune", remote=""):
            yield settings.current()


def build(
    line: Line, target: Target, folders: Sequence[str], shared: Mapping[str, Any]
) -> tuple[Gains, dict[str, Failure]]:
    """Compile the line's configs. Gives the failures by config."""
    with _scratch({**shared, "jobs": 1}) as now:
        outcomes: dict[str, builds.Build | Failure] = {}
        try:
            if hooks.needs_own_compiler():
                raise Unusable("a switch or a hook of Triton's keeps binaries from being stored")
            for name, each in Replay(folders).variants(line, target):
                outcomes[name] = each if isinstance(each, Failure) else builds.submit(each, name, now)
        except Unusable as error:
            lost = Failure(FailureKind.LOST, f"on a node: {error}")
            outcomes = {config["name"]: lost for config in line.fields["configs"]}
        builds.wait_for_compiles()
        ended = {name: each if isinstance(each, Failure) else each.outcome for name, each in outcomes.items()}
        return Gains.of(open_store(now)), {n: end for n, end in ended.items() if isinstance(end, Failure)}


def search(
    job: object, work: Work, shared: Mapping[str, Any], bundle: bytes, incidents: Sequence[Incidents]
) -> tuple[Gains, list[Outcome]]:
    """`bundle` and `incidents` hold what the caller's store knows of the job's kernels."""
    with _scratch(shared, bundle) as now:
        store = open_store(now)
        for each in incidents:
            store.put_incidents(each)
        outcomes = work.start()(job)
        gains = Gains.of(store)
        # Those of other keys may be out of date by now, unless their search has just been repeated.
        tuned = {tuning.key for tuning in gains.tunings}
        news = [each for each in gains.incidents if each not in incidents or each.key in tuned]
        return dataclasses.replace(gains, incidents=news), outcomes
