"""What a variant assumes of its run-time arguments, and the variants that assume less."""

import dataclasses
import enum
from collections.abc import Collection, Iterator
from typing import Any

from cachetune._triton.kernel import Variant, by_name

Path = tuple[int, ...]
"""A parameter's position, and then an item's in each tuple around it."""


class Fact(enum.Enum):
    """The values of the first two are Triton's letters for them."""

    DIVISIBLE = "D"
    SMALL = "S"  # AMD: the tensor's storage is within 2 GiB
    ONE = "1"


ATTRIBUTES = {"tt.divisibility": Fact.DIVISIBLE, "tt.pointer_range": Fact.SMALL}


@dataclasses.dataclass(frozen=True)
class Assumption:
    path: Path
    name: str
    """Such as `n`, or `strides[1]`."""
    fact: Fact
    of_pointer: bool

    @property
    def parameter(self) -> str:
        return self.name.partition("[")[0]


def _leaves(path: Path, kind: Any, detail: Any) -> Iterator[tuple[Path, str, Any]]:
    if not isinstance(kind, tuple):
        yield path, kind, detail
        return
    for position, item in enumerate(kind):
        yield from _leaves((*path, position), item, detail and detail[position])


def run_time_values(variant: Variant) -> Iterator[tuple[Path, str, Any]]:
    """What is not declared constexpr, in order and with tuples flattened, as Triton's binder saw it."""
    for position, parameter in enumerate(variant.kernel.parameters.values()):
        if not parameter.constexpr:
            yield from _leaves((position,), *variant.request.specialization[position])


def assumed_by(variant: Variant) -> list[Assumption]:
    """In the order of the parameters. A value that is declared or passed as a constexpr is no assumption."""
    found = []
    for path, kind, detail in run_time_values(variant):
        marks = [mark for mark, _ in variant.attributes.get(path, ())]
        facts = [ATTRIBUTES[mark] for mark in marks if mark in ATTRIBUTES]
        if kind == "constexpr" and type(detail) is int and detail == 1:
            facts = [Fact.ONE]
        [name] = by_name(list(variant.signature), {path: None})
        found += [Assumption(path, name, fact, kind.startswith("*")) for fact in facts]
    return found


def _replaced(tree: Any, path: Path, change: Any) -> Any:
    """`tree` with `change(leaf)` at the path. A named tuple keeps its class."""
    if not path:
        return change(tree)
    items = list(tree)
    items[path[0]] = _replaced(items[path[0]], path[1:], change)
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


def _without_one(variant: Variant, dropped: Assumption) -> Variant:
    position, inner = dropped.path[0], dropped.path[1:]
    kind, detail = variant.request.specialization[position]
    constants, marks = dict(variant.constants), []
    if dropped.fact is Fact.ONE:
        kind = _replaced(kind, inner, lambda _: "i32")
        detail = _replaced(detail, inner, lambda _: "")
        del constants[dropped.path]
    else:
        detail = _replaced(detail, inner, lambda letters: letters.replace(dropped.fact.value, ""))
        marks = [m for m in variant.attributes[dropped.path] if ATTRIBUTES.get(m[0]) is not dropped.fact]
    specialization = list(variant.request.specialization)
    specialization[position] = (kind, detail)
    requested = {**variant.request.attributes, dropped.path: marks}
    attributes = {**variant.attributes, dropped.path: marks}
    return dataclasses.replace(
        variant,
        signature={**variant.signature, dropped.parameter: kind},
        constants=constants,
        attributes={path: kept for path, kept in attributes.items() if kept},
        request=dataclasses.replace(variant.request, specialization=specialization, attributes=requested),
    )


def without(variant: Variant, dropped: Collection[Assumption]) -> Variant:
    """The variant that a call would get if it did not offer these of `assumed_by(variant)`."""
    for assumption in dropped:
        variant = _without_one(variant, assumption)
    return variant


def relaxed(variant: Variant, names: Collection[str]) -> Variant:
    """The variant for any value of these integers and any alignment of these pointers.

    Names are such as `n` or `strides[0]`. Widths stay, and a 1 becomes an `i32`.
    """
    named = [each for each in assumed_by(variant) if each.name in names]
    return without(variant, [each for each in named if each.fact is not Fact.SMALL])
