"""The fewest members that leave none of several sets out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

MAX_STEPS = 200_000
"""The problem is NP-hard, so the search for a smaller cover ends after this many."""


class Cover(NamedTuple):
    members: list[str]
    is_smallest: bool


def _greedy(masks: dict[str, int], open_sets: int) -> list[str]:
    chosen = []
    while open_sets:
        chosen.append(max(masks, key=lambda member: (masks[member] & open_sets).bit_count()))
        open_sets &= ~masks[chosen[-1]]
    return chosen


def smallest(sets: Sequence[Collection[str]], preferred: Sequence[str]) -> Cover:
    """No set may be empty. `preferred` has every member, and breaks ties."""
    ordered = sorted(dict.fromkeys(map(frozenset, sets)), key=len)
    masks = {each: sum(1 << bit for bit, held in enumerate(ordered) if each in held) for each in preferred}
    everything = (1 << len(ordered)) - 1
    best, steps = _greedy(masks, everything), 0
    stack: list[tuple[list[str], int]] = [([], everything)]
    while stack and steps < MAX_STEPS:
        chosen, open_sets = stack.pop()
        if not open_sets:
            best = min(best, chosen, key=len)
        elif len(chosen) + 1 < len(best):
            tightest = open_sets & -open_sets
            options = [member for member in preferred if masks[member] & tightest]
            stack += [([*chosen, member], open_sets & ~masks[member]) for member in reversed(options)]
            steps += len(options)
    return Cover(best, not stack)
