"""Before and after, as JSON values: what `table diff` finds between two sources or two versions."""

from collections.abc import Iterable, Sequence
from typing import Any

from cachetune.core import Tuning
from cachetune.core.keys import digest_of
from cachetune.store.tables.entry import Entry, as_text
from cachetune.tools.observe import contrast
from cachetune.tools.observe.groups import grouped
from cachetune.tools.observe.inspection.catalog import ID_LENGTH
from cachetune.tools.tables import differences, exports
from cachetune.tools.tables.differences import Difference


def _terms(entry: Entry) -> contrast.Terms:
    facts = contrast.facts(gpu=entry.gpu, device=entry.device, options=entry.options)
    return contrast.values(entry.key or ()) | facts | contrast.dtypes(entry.dtypes)


def _side(entry: Entry | None, other: Entry | None) -> dict[str, Any] | None:
    """Of two different configs, it has what differs."""
    if entry is None:
        return None
    shared = other.config if other and other.config != entry.config else ()
    return {"us": entry.us, "config": as_text(tuple(pair for pair in entry.config if pair not in shared))}


def _direction(change: float | None) -> str:
    if change is None or abs(change) <= differences.WITHIN:
        return "same"
    return "slower" if change > 0 else "faster"


def _row(difference: Difference, label: str) -> dict[str, Any]:
    before, after = difference.before, difference.after
    shapes = {side.shapes for side in (before, after) if side and side.shapes}
    return {
        "label": label,
        "kind": difference.kind(differences.WITHIN),
        "before": _side(before, after),
        "after": _side(after, before),
        "change": difference.change,
        "direction": _direction(difference.change),
        "resized": len(shapes) > 1,
    }


def between(before: Iterable[Entry], after: Iterable[Entry]) -> list[dict[str, Any]]:
    """One item for each kernel, with a row for each call. Those that only one side has come last."""
    items = []
    for kernel, found in grouped(differences.between(before, after), lambda each: each.entry.kernel).items():
        found.sort(key=lambda each: each.before is None or each.after is None)
        shared, labels = contrast.of([_terms(each.entry) for each in found])
        items.append({"name": kernel, "shared": shared, "rows": list(map(_row, found, labels))})
    return items


def _version(tuning: Tuning) -> tuple[tuple[str, str], ...]:
    return tuple(contrast.version_of(tuning.key).items())


def _entries(tunings: Iterable[Tuning]) -> list[Entry]:
    return [entry for tuning in tunings if not tuning.noisy for entry in exports.entries_of(tuning)]


def across_versions(tunings: Sequence[Tuning]) -> list[dict[str, Any]]:
    """On each GPU, a kernel's earlier versions against that of its latest search, the newest first."""
    comparisons = []
    newest_first = sorted(tunings, key=lambda tuning: -tuning.created)
    for gpu, on_gpu in grouped(newest_first, lambda tuning: tuning.key.parts.get("gpu", "")).items():
        (latest, after), *earlier = grouped(on_gpu, _version).items()
        for version, before in earlier:
            old, new = contrast.of([dict(version), dict(latest)]).own
            about = {"id": digest_of(version)[:ID_LENGTH], "gpu": gpu, "before": old, "after": new}
            comparisons += [item | about for item in between(_entries(before), _entries(after))]
    return comparisons
