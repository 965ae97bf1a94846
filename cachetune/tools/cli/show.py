"""`cachetune show`."""

import argparse
import math
from collections.abc import Hashable
from typing import Any

from cachetune.core import Binary, Failure, Tuning
from cachetune.core.keys import Key, distinctions, with_distinction
from cachetune.core.records import AS_CALLED
from cachetune.store import manage, open_store, versions
from cachetune.store.versions import History
from cachetune.tools.cli import ls, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_kernels(parser, required=True)
    output.add_json(parser)


def _note(failure: Failure | None) -> str:
    return "" if failure is None else f"{failure.kind}: {failure.summary}"


def _search(tuning: Tuning) -> dict[str, Any]:
    return {
        "kernel": tuning.key.kernel,
        "name": tuning.name or None,
        **ls.summary(tuning),
        "parts": dict(tuning.key.parts),
        "created": tuning.created,
        "compile_seconds": tuning.compile_seconds,
        "timing_seconds": tuning.timing_seconds,
        "trials": sorted(tuning.trials, key=lambda trial: math.inf if trial.ms is None else trial.ms),
    }


def _binary(binary: Binary) -> dict[str, Any]:
    return {
        "kernel": binary.key.kernel,
        "target": binary.key.parts.get("target"),
        "config": binary.config,
        "constants": binary.key.parts.get("constants"),
        "digest": binary.key.digest,
        "shared": binary.metadata.get("shared"),
        "failure": binary.failure,
    }


def _print_search(search: dict[str, Any]) -> None:
    values = output.key_text(search["key"])
    title = f"{search['kernel']} ({values})" if values else search["kernel"]
    output.print_line(f"{title} on {search['gpu']}" + ", provisional" * search["provisional"])
    output.print_line(f"  version: {versions.label(search)}")
    parts = search["parts"]
    for name in filter(parts.get, ("dtypes", "options", "toolchain", "environment")):
        output.print_line(f"  {name}: {parts[name]}")
    print(f"  search: {search['compile_seconds']:.1f} s compiling, {search['timing_seconds']:.1f} s timing")
    rows = []
    for trial in search["trials"]:
        marks = ["winner" * (trial.config == search["config"]), "verified" * trial.verified]
        note = _note(trial.failure) or ", ".join(filter(None, marks))
        time = output.microseconds(trial.ms)
        rows.append([trial.config, time, trial.registers, trial.spills, trial.shared, note])
    output.print_table(("CONFIG", "TIME (us)", "REGISTERS", "SPILLS", "SHARED", ""), rows, "  ")
    print()


def run(args: argparse.Namespace) -> int:
    store = open_store()
    searches: list[dict[str, Any]] = []
    binaries: list[dict[str, Any]] = []
    history = History(manage.tunings(store, args.kernels))
    incidents: list[dict[str, Any]] = []
    shown: dict[Key, Hashable] = {}
    for entry in manage.list_entries(store, args.kernels):
        record = entry.record
        if isinstance(record, Tuning):
            searches.append(_search(record) | history.facts(record.key))
        elif isinstance(record, Binary):
            binaries.append(_binary(record) | history.facts(record.key))
            shown[record.key] = record.key.kernel, record.key.parts.get("target"), record.config
        else:
            about = {"kernel": record.key.kernel, "key": record.key.values}
            incidents += [{**about, "config": name, "failure": why} for name, why in record.failures.items()]
    if not (searches or binaries or incidents):
        raise manage.no_such_kernel(store, args.kernels)
    searches.sort(key=lambda search: (search["kernel"], ls.winner_order(search)))
    binaries.sort(key=lambda binary: (binary["kernel"], str(binary["target"]), binary["config"]))
    if args.json:
        output.print_json({"searches": searches, "binaries": binaries, "incidents": incidents})
        return 0
    for search in searches:
        _print_search(search)
    for each in incidents:
        output.print_line(f"{each['kernel']}: barred [{each['config']}]: {_note(each['failure'])}")
    raced = {trial.binary for search in searches for trial in search["trials"]}
    variants, rows = {key.digest: text for key, text in distinctions(shown).items()}, []
    for each in binaries:
        if each["digest"] not in raced:
            config = with_distinction(each["config"], variants[each["digest"]])
            note = _note(each["failure"]) or "superseded" * each["superseded"]
            rows.append([each["kernel"], each["target"], config, each["shared"], note])
    if rows:
        plain = all(each["config"] == AS_CALLED for each in binaries)
        print("Binaries:" if plain else "Binaries that no search has used:")
        output.print_table(("KERNEL", "TARGET", "CONFIG", "SHARED", ""), rows, "  ")
    return 0
