"""How a call of a generated kernel binds: by its `meta`, and without the parameters that configs supply."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cachetune._triton.kernel import Kernel, Specialization
from cachetune.core.records import Target
from cachetune.decorators.meta import parse
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, Resolved
from cachetune.runtime.configs import Config


def _is_specialized_anyway(value: object) -> bool:
    return value is None or (type(value) is int and value == 1)


class GeneratedBinder(Binder):
    """`row_limits` has the most that some arguments may be, as one block has to hold that many elements."""

    def __init__(
        self,
        kernel: Kernel,
        configs: Iterable[Config],
        meta: Mapping[str, Any] | None,
        row_limits: Mapping[str, int],
    ) -> None:
        super().__init__(kernel)
        tuned = {name for config in configs for name in config.all_kwargs()} | kernel.derived
        self.meta = None if meta is None else parse(kernel, meta, tuned)
        constants = {} if self.meta is None else self.meta.constants
        self.defaults = {**self.defaults, **constants}
        if self.meta is not None:
            self.promised = [name for name, value in constants.items() if not _is_specialized_anyway(value)]
        self._order = [name for name in kernel.parameters if name not in tuned]
        self._order_without_constants = [name for name in self._order if name not in constants]
        self._row_limits = row_limits

    def positional(self, count: int | None = None) -> Sequence[str]:
        """Callers may pass all of `meta`'s constants, or none."""
        if count != len(self._order_without_constants):
            return self._order
        rest_have_defaults = all(name in self.defaults for name in self._order[count:])
        return self._order if rest_have_defaults else self._order_without_constants

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: object) -> Call:
        call = super().bind(args, kwargs, grid)
        for name, limit in self._row_limits.items():
            length = call.given.get(name)
            if isinstance(length, numbers.Integral) and int(length) > limit:
                raise ValueError(
                    f"{self.kernel.name} got {name}={length}, but its size_hints give a block of {limit}, "
                    "which must hold a whole row"
                )
        return call

    def specialize(self, target: Target, values: Mapping[str, Any]) -> Specialization:
        actual = super().specialize(target, values)
        return actual if self.meta is None else self.meta.fit(self.kernel, values, actual)

    def grid_values(self, resolved: Resolved) -> dict[str, Any]:
        return {**resolved.options, **resolved.values}
