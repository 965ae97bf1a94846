"""The staged search: one config of each tile first, then the other stages and options of the best tiles.

A list no longer than the number of workers is not staged. The second stage starts on the leaders so far while
slow tiles still compile. Under `verify` or `isolate`, with a `do_bench` that times every config, and for
ranks in step, each stage waits for all its compiles.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cachetune.core.costs import config_cost
from cachetune.tuning.strategies.axes import axes_of
from cachetune.tuning.strategies.strategy import SearchState

OPTIONS = ("num_stages", "maxnreg", "waves_per_eu", "kpack", "matrix_instr_nonkdim")
"""Configs that differ in these alone have one tile. All other parameters, `num_warps` too, make the tile."""

_HINTS = 2
_LEADERS = 2
_LOST = 1.05
"""A tile that takes this many times as long as the best has lost."""
_FAR_TOO_LATE = 2.5
"""A step between tiles at most doubles the code. A compile that grows more than this is one that spills."""
_SHORTEST_STRAGGLE = 0.5
"""In seconds. Shorter times say more about the machine than about the config."""

Place = tuple[int, ...]


@dataclasses.dataclass
class _Tile:
    members: list[int]
    """The one that stands for the tile comes first, and then those to try if it fails."""
    ms: float
    """The best time so far, or infinity."""
    compile_seconds: float
    """The longest so far."""


def _stages(point: Mapping[str, Any]) -> int:
    stages = point.get("num_stages")
    return stages if isinstance(stages, int) else 0


def _preferred(members: list[int], state: SearchState) -> list[int]:
    """Hints, then what is built. Then by the options of the first hint, or else the middle `num_stages`."""
    depths = sorted({_stages(state.points[index]) for index in members})
    model = state.points[state.hints[0]] if state.hints else {"num_stages": depths[len(depths) // 2]}
    hints = state.hints[:_HINTS]

    def unlikeness(index: int) -> tuple[bool, bool, bool, int, int]:
        point = state.points[index]
        extra = _stages(point) - _stages(model)
        differing = sum(point.get(name) != model.get(name) for name in OPTIONS)
        return index not in hints, index not in state.built, extra > 0, abs(extra), differing

    return sorted(members, key=unlikeness)


def _tiles(state: SearchState) -> dict[Place, _Tile]:
    shapes = [{name: point[name] for name in point.keys() - OPTIONS} for point in state.points]
    axes = axes_of(shapes)
    grouped: dict[Place, list[int]] = {}
    for index in range(len(shapes)):
        grouped.setdefault(tuple(axis.places[index] for axis in axes), []).append(index)
    tiles = {}
    for place, members in grouped.items():
        ms = min(state.times.get(index) or math.inf for index in members)
        seconds = max(state.compile_seconds.get(index, 0.0) for index in members)
        tiles[place] = _Tile(_preferred(members, state), ms, seconds)
    return tiles


def _timed_neighbours(place: Place, tiles: Mapping[Place, _Tile]) -> Iterator[_Tile]:
    """The tiles that are one step away in one parameter."""
    for axis, here in enumerate(place):
        for there in (here - 1, here + 1):
            tile = tiles.get((*place[:axis], there, *place[axis + 1 :]))
            if tile is not None and tile.ms < math.inf:
                yield tile


def _is_given_up(place: Place, tiles: Mapping[Place, _Tile], best_ms: float) -> bool:
    """Whether its compile has outlasted those of neighbours that have lost, or any neighbour's by far."""
    tile = tiles[place]
    if tile.ms < math.inf or tile.compile_seconds < _SHORTEST_STRAGGLE:
        return False
    neighbours = list(_timed_neighbours(place, tiles))
    usual = max((each.compile_seconds for each in neighbours), default=0.0)
    if not usual:
        return False
    have_lost = all(each.ms > _LOST * best_ms for each in neighbours)
    return tile.compile_seconds > usual * (1 if have_lost else _FAR_TOO_LATE)


def _stands_for(tile: _Tile, state: SearchState) -> list[int]:
    """The config that is to give the tile a time. After a failure, more stages would not fit either."""
    if tile.ms < math.inf:
        return []
    deepest = _stages(state.points[tile.members[0]])
    untried = [index for index in tile.members if index not in state.times]
    return [index for index in untried if _stages(state.points[index]) <= deepest][:1]


def by_promise(state: SearchState) -> list[int]:
    """Every candidate, with those first that a second stage is most likely to want."""
    hinted = set(state.hints[:_HINTS])

    def promise(tile: _Tile) -> tuple[bool, float]:
        return hinted.isdisjoint(tile.members), config_cost(state.points[tile.members[0]])

    return [index for tile in sorted(_tiles(state).values(), key=promise) for index in tile.members]


@dataclasses.dataclass(frozen=True)
class Staged:
    """For the lists that libraries write, most of whose length comes from `num_stages`.

    It proposes all that it still waits for, and is asked again whenever times have come.
    """

    __stored_as__ = "Staged@1"

    def propose(self, state: SearchState) -> Sequence[int]:
        everything = _tiles(state)
        best_ms = min(tile.ms for tile in everything.values())
        tiles = [tile for place, tile in everything.items() if not _is_given_up(place, everything, best_ms)]
        wanted = [*state.hints[:_HINTS]]
        for tile in tiles:
            wanted += _stands_for(tile, state)
        if len(state.points) <= state.workers:
            leaders = tiles
        else:
            timed = [tile for tile in tiles if tile.ms < math.inf]
            leaders = sorted(timed, key=lambda tile: tile.ms)[:_LEADERS]
        for tile in leaders:
            wanted += tile.members
        if best_ms == math.inf:  # workers that would idle start on the second stage
            spare = state.workers - len(set(wanted))
            wanted += [index for index in by_promise(state) if index not in wanted][: max(0, spare)]
        return [index for index in dict.fromkeys(wanted) if index not in state.times]
