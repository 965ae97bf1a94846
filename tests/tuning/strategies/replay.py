"""Drives a strategy with times that were recorded on a GPU, as a search would."""

import json
from pathlib import Path

from cachetune import SearchState

RECORDING = json.loads((Path(__file__).parents[2] / "fixtures" / "matmul-timings.json").read_text())
POINTS = [dict(zip(RECORDING["parameters"], values, strict=True)) for values in RECORDING["configs"]]
SHAPES = RECORDING["microseconds"]


def replay(strategy, times, points=POINTS, hints=(), workers=16):
    """The batches that it proposes. Each must hold only new candidates, once each."""
    known, batches = {}, []
    while batch := list(strategy.propose(SearchState(points, dict(known), hints, workers))):
        assert all(type(index) is int for index in batch)
        assert len(set(batch) & set(range(len(points))) - set(known)) == len(batch)
        known |= {index: times[index] for index in batch}
        batches.append(batch)
    return batches


def tried(batches):
    return [index for batch in batches for index in batch]


def winner(times, indices=None):
    return min((index for index in indices or range(len(times)) if times[index]), key=times.__getitem__)


def regret(times, batches):
    return times[winner(times, tried(batches))] / times[winner(times)] - 1
