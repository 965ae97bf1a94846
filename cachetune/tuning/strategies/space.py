"""A list of configs, declared as values per parameter and constraints between them.

Any option of Triton's backend can be a parameter, except those that Triton sets itself: `backend_name`,
`warp_size`, `instrumentation_mode` and `max_num_imprecise_acc_default`.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachetune.runtime.configs import Config, from_flat

MAX_CONFIGS = 20_000
MAX_STEPS = 400_000
"""How many values may be tried against the constraints while a space is listed."""

Constraint = Callable[..., Any]
_Point = dict[str, Any]


def _axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        return [values]
    distinct: dict[tuple[type, str], Any] = {}
    for count, value in enumerate(values):
        if count == MAX_CONFIGS:
            raise ValueError(f"the space is too large to list: {name} has over {MAX_CONFIGS:,} values")
        distinct.setdefault((type(value), repr(value)), value)
    if not distinct:
        raise ValueError(f"the space is empty: {name} has no values")
    listed = list(distinct.values())
    return sorted(listed, key=repr) if isinstance(values, (set, frozenset)) else listed


def _reads(constraint: Constraint, names: Sequence[str]) -> list[str]:
    if not callable(constraint):
        raise TypeError(f"where must be a function or a list of functions, not {constraint!r}")
    parameters = inspect.signature(constraint).parameters.values()
    for parameter in parameters:
        required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if required and parameter.name not in names:
            raise ValueError(
                f"a constraint takes {parameter.name!r}, which is no parameter of the space "
                f"({', '.join(names)})"
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return list(names)
    return [parameter.name for parameter in parameters if parameter.name in names]


def _points(axes: Mapping[str, list[Any]], constraints: Sequence[Constraint]) -> list[_Point]:
    """Each constraint is applied as soon as its parameters have values, which cuts whole branches."""
    names = list(axes)
    due: list[list[tuple[Constraint, list[str]]]] = [[] for _ in names]
    for constraint in constraints:
        reads = _reads(constraint, names)
        due[max(map(names.index, reads), default=0)].append((constraint, reads))
    combinations, steps = math.prod(map(len, axes.values())), 0
    point: _Point = {}

    def too_large(reason: str) -> ValueError:
        return ValueError(
            f"the space is too large to list: it has {combinations:,} combinations, and {reason}. "
            "Give fewer values, or constraints on the parameters that are named first."
        )

    def walk(depth: int) -> Iterator[_Point]:
        nonlocal steps
        for value in axes[names[depth]]:
            point[names[depth]] = value
            steps += 1
            if steps > MAX_STEPS:
                raise too_large(f"its constraints leave over {MAX_STEPS:,} to check")
            if all(constraint(**{name: point[name] for name in reads}) for constraint, reads in due[depth]):
                yield from walk(depth + 1) if depth + 1 < len(names) else [dict(point)]

    points = []
    for found in walk(0):
        points.append(found)
        if len(points) > MAX_CONFIGS:
            raise too_large(f"over {MAX_CONFIGS:,} of them are allowed")
    if not points:
        raise ValueError(f"the space is empty: its constraints reject all {combinations:,} combinations")
    return points


class Space(Sequence[Config]):
    """Every combination of the given values that the constraints allow, as `triton.Config` objects.

    Each keyword is a constexpr of the kernel or a compile option, with its values. `where` is a
    function, or a list of them, whose parameters are named after those that it constrains.
    `pre_hook` becomes every config's hook.
    """

    def __init__(
        self,
        /,
        *,
        where: Constraint | Sequence[Constraint] = (),
        pre_hook: Callable[..., Any] | None = None,
        **values: Any,
    ) -> None:
        if not values:
            raise ValueError("the space is empty: name at least one parameter, as in Space(BLOCK=[64, 128])")
        self._axes = {name: _axis(name, given) for name, given in values.items()}
        constraints: list[Any] = list(where) if isinstance(where, (list, tuple)) else [where]
        self._configs = [from_flat(point, pre_hook) for point in _points(self._axes, constraints)]

    def __len__(self) -> int:
        return len(self._configs)

    def __getitem__(self, index: Any) -> Any:
        return self._configs[index]

    def __repr__(self) -> str:
        return f"<Space of {len(self)} configs over {', '.join(self._axes)}>"
