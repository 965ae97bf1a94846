"""From a kernel's arguments to a call, and from a call with a config to a grid and a variant."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from cachetune._triton.autotuner import run_heuristics
from cachetune._triton.kernel import Kernel, Specialization, Variant, memory_key
from cachetune.core import Target
from cachetune.runtime import arguments
from cachetune.runtime.call import Call, Grid, Resolved, bind, launch_grid, split
from cachetune.runtime.configs import Config


class Binder:
    """It follows Triton's rules. Generated kernels have a subclass, because their `meta` changes some."""

    promised: Collection[str] | None = None
    """With a `meta`: the run-time parameters whose exact values select the binary."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.defaults: Mapping[str, Any] = kernel.defaults

    def positional(self, count: int | None = None) -> Sequence[str]:
        """The parameters that this many positional arguments go to."""
        return tuple(self.kernel.parameters)

    def specialize(self, target: Target, values: Mapping[str, Any]) -> Specialization:
        return self.kernel.specialize(target, values)

    def grid_values(self, resolved: Resolved) -> dict[str, Any]:
        """What a callable grid is given."""
        return dict(resolved.values)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: object) -> Call:
        by_name = any(name in self.kernel.parameters for name in kwargs)
        order = self.positional(None if by_name else len(args))
        return bind(self.kernel, order, args, kwargs, grid)

    def resolve(self, call: Call, config: Config) -> Resolved:
        """Runs the heuristics below the tuner, but not the config's hook."""
        merged = call.hook_values(config)
        for layer in self.kernel.heuristics:
            run_heuristics(layer, merged, merged)
        return split(self.kernel, merged, self.defaults)

    def preview(self, call: Call, config: Config) -> Resolved:
        """The call as this config would launch it, with the caller's arguments left alone.

        A config's hook may set a descriptor's block shape, which is part of the signature. So where
        there are descriptors, the hook runs on copies of them.
        """
        if config.pre_hook is None or not call.has_descriptors:
            return self.resolve(call, config)
        try:
            hooked = _hooked(call, config, with_data=False)
        except (RuntimeError, NotImplementedError):  # the hook reads a tensor
            hooked = _hooked(call, config, with_data=True)
        return self.resolve(hooked, config)

    def grid(self, call: Call, resolved: Resolved) -> Grid:
        """Raises `ConfigFailure`."""
        return launch_grid(call.grid, self.grid_values(resolved))

    def variant(
        self, target: Target, resolved: Resolved, specialization: Specialization | None = None
    ) -> Variant:
        """Raises `ConfigFailure`."""
        if specialization is None:
            specialization = self.specialize(target, resolved.values)
        return self.kernel.variant(target, specialization, resolved.values, resolved.options, resolved.warmup)


def variant_slot(specialization: Specialization, resolved: Resolved) -> Hashable:
    """Within this process, equal for the calls of one kernel that have the same variant."""
    return memory_key([*specialization, *resolved.options.items()])


def _hooked(call: Call, config: Config, *, with_data: bool) -> Call:
    """The call with copies of its descriptors, as the config's hook leaves them."""
    originals: dict[torch.Tensor, torch.Tensor] = {}  # tensors hash by identity

    def substitute(tensor: torch.Tensor) -> torch.Tensor:
        if with_data:
            duplicate = tensor.detach().clone()
        else:
            duplicate = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[duplicate] = tensor
        return duplicate

    substitutes = arguments.map_named(call.given, substitute)
    call.with_values(substitutes).run_hook(config)
    return call.with_values(arguments.map_named(substitutes, lambda tensor: originals.get(tensor, tensor)))
