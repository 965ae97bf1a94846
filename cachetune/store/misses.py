"""Puts into words how a key differs from the nearest stored one."""

from collections.abc import Iterable

from cachetune.core import Key, log

_SHOWN = 60


def _shown(text: str | None, start: int) -> str:
    if text is None:
        return "absent"
    return ("..." if start else "") + text[start : start + _SHOWN] + ("..." if text[start + _SHOWN :] else "")


def _difference(part: str, ours: str | None, theirs: str | None) -> str:
    """Long values are cut down to the place where they part."""
    if part == "source":
        return "source (the kernel, a function that it calls or a global that it reads)"
    pairs = zip(ours or "", theirs or "", strict=False)
    shared = next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(ours or ""), len(theirs or "")))
    start = shared - _SHOWN // 2 if shared > _SHOWN - 10 else 0
    return f"{part} (now {_shown(ours, start)}, stored {_shown(theirs, start)})"


def explain(key: Key, stored: Iterable[Key], noun: str) -> str:
    """`noun` is what the keys stand for: `winner` or `binary`."""
    stored, former = list(stored), key.former
    if former is not None:
        stored = [
            former.restated(o, key) if o.parts.get("source") == former.key.parts["source"] else o
            for o in stored
        ]
    ranks = {other: (len(key.differences(other)), key.distance(other), other.digest) for other in stored}
    nearest = min(ranks, key=ranks.__getitem__, default=None)
    if nearest is None:
        return log.printable(f"no {noun} is stored for {key.kernel}")
    if nearest == key:
        return f"a {noun} is stored for this very key"
    differing = key.differences(nearest)
    parts = [_difference(part, key.parts.get(part), nearest.parts.get(part)) for part in differing]
    return log.printable(f"the nearest stored {noun} differs in {', '.join(parts)}")
