"""The launch grid of a generated kernel."""

from collections.abc import Callable, Mapping
from typing import Any

from cachetune.heuristics.hints import whole_number


def grid(
    xnumel: int, ynumel: int | None = None, znumel: int | None = None
) -> Callable[[Mapping[str, Any]], tuple[int, int, int]]:
    """A callable grid with enough programs to cover each size with `XBLOCK`, `YBLOCK` and `ZBLOCK`."""
    x = whole_number(xnumel, "xnumel", 0)
    y = None if ynumel is None else whole_number(ynumel, "ynumel", 0)
    z = None if znumel is None else whole_number(znumel, "znumel", 0)

    def programs(values: Mapping[str, Any]) -> tuple[int, int, int]:
        return _count(x, "XBLOCK", values), _count(y, "YBLOCK", values), _count(z, "ZBLOCK", values)

    return programs


def _count(numel: int | None, name: str, values: Mapping[str, Any]) -> int:
    if numel is None:
        return 1
    block: int | None = values.get(name)
    if block is None:
        raise ValueError(f"the grid has {name[0].lower()}numel={numel}, but the config has no {name}")
    if numel == 1 and block != 1:
        raise ValueError(
            f"axis {name[0].lower()} has {name[0].lower()}numel=1, which needs {name}=1, not {block}: "
            "generated indexing assumes it"
        )
    return -(-numel // block)
