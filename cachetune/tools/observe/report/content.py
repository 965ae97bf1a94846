"""What the report says, as JSON values. The page's script only draws it."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from cachetune.core import Binary, Trial, Tuning, names
from cachetune.store import versions
from cachetune.store.versions import History
from cachetune.tools.observe import contrast
from cachetune.tools.observe.groups import grouped
from cachetune.tools.observe.inspection.catalog import ID_LENGTH
from cachetune.tools.observe.report import changes
from cachetune.tools.tables import trims


def _kernel_id(tuning: Tuning) -> str:
    """What addresses call it. Without a module, only its source tells a kernel from its namesakes."""
    return tuning.name or f"{tuning.key.kernel}@{versions.source_of(tuning.key)[: versions.SHOWN_LENGTH]}"


def _source(tuning: Tuning) -> Hashable:
    return tuning.key.kernel, tuning.key.parts.get("source")


def _natural(text: str) -> tuple[int, str]:
    """Puts whole numbers in order, ahead of other text."""
    return (len(text) if text.isdecimal() else 2**31, text)


def never_winning(tunings: Sequence[Tuning]) -> list[dict[str, Any]]:
    """Configs that won none of these searches, those furthest from a win first."""
    winners = {name for tuning in tunings for name in (tuning.winner, *tuning.decisions.values())}
    losers: dict[str, list[tuple[Trial, float | None]]] = collections.defaultdict(list)
    for tuning in tunings:
        best = tuning.winner_ms
        for trial in tuning.trials:
            if trial.config not in winners:
                losers[trial.config].append((trial, trial.ms / best if trial.ms and best else None))
    rows: list[dict[str, Any]] = [
        {
            "config": name,
            "searches": len(results),
            "failures": sum(trial.failure is not None for trial, _ in results),
            "closest": min((ratio for _, ratio in results if ratio), default=None),
            "compile_ms": sum({trial.binary: trial.compile_ms or 0.0 for trial, _ in results}.values()),
        }
        for name, results in losers.items()
    ]
    return sorted(rows, key=lambda row: -(row["closest"] or float("inf")))


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def _trial(trial: Trial, config: int) -> dict[str, Any]:
    fields = {
        "config": config,
        "ms": _rounded(trial.ms),
        "low": _rounded(trial.low_ms),
        "high": _rounded(trial.high_ms),
        "samples": trial.samples,
        "registers": trial.registers,
        "spills": trial.spills,
        "shared": trial.shared,
        "compile_ms": _rounded(trial.compile_ms),
        "id": trial.binary and trial.binary[:ID_LENGTH],
        "failure": trial.failure and [trial.failure.kind, trial.failure.reason],
    }
    return {name: value for name, value in fields.items() if value is not None}


def _key(tuning: Tuning, label: str, numbers: dict[str, int]) -> dict[str, Any]:
    trials = sorted(tuning.trials, key=lambda t: (t.config != tuning.winner, t.ms is None, t.ms))
    return {
        "label": label,
        "values": list(tuning.key.values.items()),
        "winner": numbers[tuning.winner],
        "ms": _rounded(tuning.winner_ms),
        "provisional": tuning.provisional,
        "compile_seconds": tuning.compile_seconds,
        "timing_seconds": tuning.timing_seconds,
        "trials": [_trial(trial, numbers[trial.config]) for trial in trials],
    }


def _parameters(configs: Sequence[dict[str, str]]) -> list[dict[str, Any]]:
    """Those that vary, each with its values in order and every config's place among them."""
    parameters = []
    for name in {name: None for config in configs for name in config}:
        column = [config.get(name, "default") for config in configs]
        if len(values := sorted(set(column), key=_natural)) > 1:
            places = {value: place for place, value in enumerate(values)}
            parameters.append({"name": name, "values": values, "places": [places[v] for v in column]})
    return parameters


def _entry(tunings: list[Tuning], kin: list[Tuning]) -> dict[str, Any]:
    """For keys that differ only in their values. `kin` are all searches of their source."""
    configs: dict[str, dict[str, str]] = {}
    for tuning in tunings:
        configs |= {t.config: {name: str(value) for name, value in t.params.items()} for t in tuning.trials}
        configs.setdefault(tuning.winner, {})
    numbers = {name: number for number, name in enumerate(configs)}
    key = tunings[0].key
    tunings = sorted(tunings, key=lambda tuning: list(map(_natural, tuning.key.values.values())))
    shared, labels = contrast.of([contrast.values(tuning.key.values.items()) for tuning in tunings])
    return {
        "id": key.family[:ID_LENGTH],
        "gpu": key.parts.get("gpu", ""),
        "configs": list(configs),
        "parameters": _parameters(list(configs.values())),
        "shared": shared,
        "keys": [_key(tuning, label, numbers) for tuning, label in zip(tunings, labels, strict=True)],
        "searches": len(kin),
        "never": [row for row in never_winning(kin) if row["config"] in numbers],
    }


def _trimmed(name: str, tunings: list[Tuning]) -> dict[str, Any] | None:
    timed = [tuning for tuning in tunings if any(trial.ms for trial in tuning.trials)]
    if not timed:
        return None
    trimmed = trims.trim(name, timed, trims.WITHIN)
    return vars(trimmed) | {"configs": list(map(trims.as_code, trimmed.configs)), "within": trims.WITHIN}


def _kernel(tunings: list[Tuning], kin: dict[Hashable, list[Tuning]]) -> dict[str, Any]:
    history, first = History(tunings), tunings[0]
    families = list(grouped(tunings, lambda tuning: tuning.key.family).values())
    shared, labels = contrast.of([contrast.setting_of(family[0].key) for family in families])
    entries: list[dict[str, Any]] = []
    for family, label in zip(families, labels, strict=True):
        about = {"label": label, "superseded": history.supersedes(family[0])}
        entries.append(_entry(family, kin[_source(family[0])]) | about)
    entries.sort(key=lambda entry: (entry["superseded"], -len(entry["keys"]), entry["label"]))
    source = contrast.version_of(first.key).get("source", "")
    return {
        "name": first.key.kernel,
        "qualified": first.name or first.key.kernel,
        "origin": first.name.removesuffix(names.bare(first.name)).rstrip(".") if first.name else source,
        "shared": shared,
        "entries": entries,
        "versions": changes.across_versions(tunings),
    }


def kernels(tunings: Sequence[Tuning], standing: Iterable[Tuning]) -> list[dict[str, Any]]:
    """One item for each kernel. `standing` are the searches that `table trim` goes by.

    A config that wins for the same source on another GPU or with other dtypes cannot be deleted.
    """
    kin = grouped(tunings, _source)
    to_trim = grouped(standing, _kernel_id)
    items = []
    for name, own in grouped(tunings, _kernel_id).items():
        items.append(_kernel(own, kin) | {"id": name, "trimmed": _trimmed(name, to_trim.get(name, []))})
    bearers = collections.Counter(item["name"] for item in items)
    for item in items:
        item["has_namesake"] = bearers[item["name"]] > 1
    return sorted(items, key=lambda item: (item["name"], item["id"]))


def plain_kernels(binaries: Iterable[Binary]) -> list[dict[str, Any]]:
    """One item for each kernel and target, those that took longest to compile first."""
    times = collections.defaultdict(list)
    for binary in binaries:
        times[binary.key.kernel, binary.key.parts.get("target")].append(binary.compile_ms)
    return [
        {"name": name, "target": target, "binaries": len(each), "compile_ms": _rounded(sum(each))}
        for (name, target), each in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]
