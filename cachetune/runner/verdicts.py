"""What a race of candidates decides, and how several races add up."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetune.runner.candidate import Candidate
from cachetune.runner.race import Measure, Timing, race

FINALISTS = 3


class Verdict(NamedTuple):
    finalists: Sequence[Candidate] = ()
    """The winner, then a few that the race could not tell from it."""
    noisy: bool = False

    @property
    def winner(self) -> Candidate | None:
        return self.finalists[0] if self.finalists else None


def of_race(candidates: Sequence[Candidate], measure: Measure, *, steady: bool) -> Verdict:
    """Sets their timings. On a `steady` device a noisy race is run once more."""
    for _ in range(2):
        standings = race(len(candidates), measure)
        noisy = steady and standings.timings[standings.finalists[0]].noisy
        if not noisy:
            break
    for candidate, timing in zip(candidates, standings.timings, strict=True):
        candidate.timing = timing
    return Verdict([candidates[index] for index in standings.finalists[:FINALISTS]], noisy)


def screen(candidates: Sequence[Candidate], measure: Measure) -> Candidate:
    """Sets their timings from a race's first round alone, and gives the leader."""
    standings = race(len(candidates), measure, rounds=1)
    for candidate, timing in zip(candidates, standings.timings, strict=True):
        candidate.timing = timing
    return candidates[standings.finalists[0]]


def rescale(earlier: Mapping[Candidate, Timing], leader: Candidate | None) -> None:
    """Put the timings from before a race on its scale, by the `leader` that raced again."""
    if leader is None or leader.timing is None:
        return
    factor = leader.timing.ms / earlier[leader].ms
    for candidate, before in earlier.items():
        now = candidate.timing
        if now is before:
            candidate.timing = before.scaled(factor)
        elif now is not None:
            candidate.timing = dataclasses.replace(now, samples=now.samples + before.samples)
