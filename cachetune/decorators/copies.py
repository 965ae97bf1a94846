"""Deep copies of what the decorators return."""

import copy
from typing import Any

from cachetune._triton.autotuner import innermost


def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    """A `__deepcopy__`. The copy shares the jitted function, which holds a lock and cannot be copied."""
    jitted = innermost(self.fn)
    memo.setdefault(id(jitted), jitted)
    duplicate = memo[id(self)] = object.__new__(type(self))
    state = copy.deepcopy(self.__getstate__(), memo)
    getattr(duplicate, "__setstate__", vars(duplicate).update)(state)
    return duplicate
