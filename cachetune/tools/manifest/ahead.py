"""The child process of the `prepare` setting. It sends the program what to compile for a manifest's calls."""

import contextlib
import dataclasses
from multiprocessing.connection import Connection
from typing import Any

import torch

from cachetune._triton import hooks
from cachetune._triton.kernel import Variant
from cachetune.compiler import capacity
from cachetune.compiler.compiles import ForSearch, portable
from cachetune.compiler.feed import Wanted
from cachetune.compiler.schedule import Priority
from cachetune.core import ConfigFailure, Key, Settings, devices, events, settings
from cachetune.runtime.configs import by_identity
from cachetune.store import open_store
from cachetune.tools.manifest import manifest
from cachetune.tools.manifest.manifest import TUNED, Line, Unusable
from cachetune.tools.manifest.replay import Replay, search_folders
from cachetune.tuning import strategies, tables
from cachetune.tuning.problem import Model, Policy, reference_of
from cachetune.tuning.strategies.strategy import SearchState

Plan = dict[str, tuple[Priority, int]]
"""By a config's name, the priority and the rank of its compile."""


def _first_gpu() -> Model | None:
    return devices.current_facts(0) if torch.cuda.is_available() else None


def _ranked(names: list[str], priority: Priority) -> Plan:
    return {name: (priority, rank) for rank, name in enumerate(names)}


class _Sender:
    def __init__(self, connection: Connection, now: Settings, gpu: Model) -> None:
        self._connection, self._settings, self._gpu = connection, now, gpu
        self._store = open_store(now)
        self._replay = Replay(search_folders([str(now.prepare)], []), sparing=True)
        self._searched: set[str] = set()

    def _plan_search(self, line: Line, policy: Policy, key: Key, names: list[str]) -> Plan:
        opening, later = names, []
        strategy = policy.strategy_under(self._settings)
        if strategy is not None:
            points = [{**config["values"], **config["options"]} for config in line.fields["configs"]]
            related = [*self._store.nearby_tunings(key), *self._store.related_tunings(key)]
            hints = list(dict.fromkeys(names.index(each.winner) for each in related if each.winner in names))
            state = SearchState(points, {}, hints, capacity.worker_count(self._settings))
            opening = [names[index] for index in strategies.new_proposals(strategy, state)]
            later = [names[index] for index in strategies.likely_later(strategy, state)]
        if key.digest in self._searched:  # it needs the winner's binary alone
            return _ranked(opening + later, Priority.SPECULATIVE)
        self._searched.add(key.digest)
        self._connection.send(events.SearchExpected(key.digest))
        return _ranked(opening, Priority.AHEAD) | _ranked(later, Priority.SPECULATIVE)

    def _in_tables(self, policy: Policy, key: Key, given: dict[str, Any], names: list[str]) -> str | None:
        """The kernels' packages may have added tables here that the program has yet to add."""
        question = policy.question(settings.current().tables, key, given)
        candidates = {name: each for name, each in by_identity(policy.owner.configs).items() if name in names}
        verify = policy.verify_under(self._settings)
        reference = reference_of(verify)
        serving = [each for each in question.serving() if not verify or question.vouches(each, reference)]
        return next((name for _, name in tables.matched(serving, candidates)), None)

    def _plan(self, line: Line) -> tuple[str, Plan]:
        """With the digest of the key, if the compiles are for a search."""
        recorded = self._replay.kernel(line)
        names = [config["name"] for config in line.fields["configs"]]
        if line.kind != TUNED or len(names) == 1 or recorded.tuner is None:
            return "", _ranked(names, Priority.AHEAD)
        policy = recorded.tuner.policy
        with recorded.restored():
            given = self._replay.decoder.named(line.fields["arguments"])
            key = policy.winner_key(self._gpu, given)
            tuning = self._store.get_tuning(key)
        listed = self._in_tables(policy, key, given, names)
        if listed is not None:
            return "", _ranked([listed], Priority.AHEAD)
        if tuning is not None and tuning.winner in names:
            return "", _ranked([tuning.winner], Priority.AHEAD)
        if self._settings.mode == "frozen":
            return "", {}
        return key.digest, self._plan_search(line, policy, key, names)

    def _send(self, variant: Variant, claim: ForSearch, plan: Plan) -> None:
        with contextlib.suppress(ConfigFailure):  # the program's own search will report it
            _, missing = portable(variant, claim.config, self._store)
            if missing is not None:
                self._connection.send(Wanted(missing, claim, *plan[claim.config]))

    def _send_line(self, line: Line) -> None:
        digest, plan = self._plan(line)
        for priority in (Priority.AHEAD, Priority.SPECULATIVE):
            names = {name for name in plan if plan[name][0] is priority}
            configs = [config for config in line.fields["configs"] if config["name"] in names]
            part = dataclasses.replace(line, fields={**line.fields, "configs": configs})
            with contextlib.closing(self._replay.variants(part, self._gpu.target)) as variants:
                for name, variant in variants:
                    if isinstance(variant, Variant):
                        self._send(variant, ForSearch(digest, name), plan)

    def send_all(self) -> None:
        assert self._settings.prepare is not None
        count, left_out = 0, []
        for line in manifest.read(self._settings.prepare):
            count += 1
            try:
                self._send_line(line)
            except (Unusable, TypeError, ValueError, LookupError) as error:
                left_out.append(f"{line.label.removeprefix(line.path + ', ')}: {error}")
        if left_out:
            self._connection.send(f"{len(left_out)} of its {count} calls are left out, such as {left_out[0]}")


def main(socket: int) -> None:
    connection = Connection(socket)
    now: Settings = connection.recv()
    settings.configure(**{**vars(now), "mode": "sealed"})
    gpu = None if now.backend == "interpreter" or hooks.needs_own_compiler() else _first_gpu()
    try:
        if gpu is not None:
            _Sender(connection, now, gpu).send_all()
    except (OSError, ValueError) as error:
        connection.send(str(error))
    connection.send(None)
