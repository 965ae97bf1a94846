"""Deep copies of what the decorators return."""

import copy
from typing import Any

from cachetune._triton.autotuner import innermost
from cachetune._triton.fingerprint import is_jitted


def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    """A `__deepcopy__`. The copy shares jitted functions, which hold a lock and cannot be copied."""
    in_configs = [value for config in self.configs for value in config.kwargs.values()]
    for jitted in filter(is_jitted, [innermost(self.fn), *in_configs]):
        memo.setdefault(id(jitted), jitted)
    duplicate = memo[id(self)] = object.__new__(type(self))
    state = copy.deepcopy(self.__getstate__(), memo)
    getattr(duplicate, "__setstate__", vars(duplicate).update)(state)
    return duplicate
