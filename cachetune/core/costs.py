"""Guesses at compile times. They put compiles in order, and estimate how long the rest will take."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any


def config_cost(values: Mapping[str, Any]) -> float:
    """Ranks one kernel's configs. Compile time grows with the elements that each thread handles."""
    sizes = [value for name, value in values.items() if type(value) is int and not name.islower()]
    return math.prod(size for size in sizes if size > 8) / (values.get("num_warps") or 4)


def code_size(ttir: str) -> int:
    """The elements of all tensor operations, weighted by the number of matrix products."""
    shapes = collections.Counter(re.findall(r"tensor<(\d+(?:x\d+)*)x.*", ttir))
    elements = sum(count * math.prod(map(int, shape.split("x"))) for shape, count in shapes.items())
    return elements * (1 + ttir.count("tt.dot"))


def compile_seconds(size: int, num_warps: int) -> float:
    """Ranks the compiles of different kernels. It is fitted to fla's, and mostly within 2x of those."""
    return 0.05 + 0.0014 * math.sqrt(size / max(1, num_warps))
