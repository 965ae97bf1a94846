"""`cachetune why`."""

import argparse
import time

from cachetune.core.records import Miss, TableChoice
from cachetune.store import Store, manage, open_store
from cachetune.tools.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_kernels(parser)
    output.add_json(parser)


def _facts(miss: Miss) -> dict[str, object]:
    key = miss.key
    return {"kernel": key.kernel, "reason": miss.reason, "created": miss.created, "parts": key.parts}


def _row(miss: Miss) -> list[object]:
    when = time.strftime("%F %T", time.localtime(miss.created))
    return [miss.key.kernel, output.key_text(miss.key.values), when, miss.reason]


def _latest(store: Store, kernels: list[str]) -> list[Miss]:
    """Each kernel's latest miss and its latest choice by a table, unless that has settled the miss."""
    choices = manage.table_choices(store, kernels)
    settled = {choice.key for choice in choices}
    misses = [miss for miss in manage.latest_misses(store, kernels) if miss.key not in settled]
    latest: dict[str, TableChoice] = {choice.key.kernel: choice for choice in reversed(choices)}
    for choice in latest.values():
        misses.append(Miss(choice.key, f"the table {choice.place} chose [{choice.config}]", choice.created))
    return sorted(misses, key=lambda miss: -miss.created)


def run(args: argparse.Namespace) -> int:
    store = open_store()
    misses = _latest(store, args.kernels)
    if args.kernels and not misses and not any(manage.list_entries(store, args.kernels)):
        raise manage.no_such_kernel(store, args.kernels)
    if args.json:
        output.print_json(list(map(_facts, misses)))
    elif misses:
        output.print_table(("KERNEL", "KEY", "WHEN", "WHY"), map(_row, misses))
    else:
        output.print_line(f"no miss is noted in {store.local.label}")
    return 0
