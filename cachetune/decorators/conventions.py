"""What a config generator knows of a generated kernel beyond its `meta`, and what `meta` says of options."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the generators import this module, and load Triton only when they decorate
    from cachetune._triton.kernel import Kernel
    from cachetune.core import Target

OPTION_KEYS = (
    "enable_fp_fusion",
    "launch_pdl",
    "launch_cooperative_grid",
    "matrix_instr_nonkdim",
    "waves_per_eu",
    "kpack",
)
"""The keys of `meta` that are compile options. `disable_ftz` stands for one too."""
OWN_CONFIGS = "inductor_configs"
"""In `inductor_meta`, where the `torch.compile` backend puts the configs that Inductor would have timed."""
DETERMINISM = ("deterministic", "are_deterministic_algorithms_enabled", "force_filter_reduction_configs")
"""With one of these in `inductor_meta`, no timing may decide the order of a sum."""

_ASSERTION = re.compile(r"device_assert|^\s*assert\b", re.MULTILINE)


def options_in(meta: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: meta[name] for name in OPTION_KEYS if name in meta}
    if meta.get("disable_ftz"):
        from cachetune._triton import VERSION

        if VERSION < (3, 6):
            raise ValueError("disable_ftz needs Triton 3.6 or newer: earlier ones always flush denormals")
        options["enable_reflect_ftz"] = False
    return options


@dataclasses.dataclass(frozen=True)
class Conventions:
    row_limits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The most that some arguments may be, as one block has to hold that many elements."""
    keeps_assertions: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    grid: Callable[[Mapping[str, Any]], tuple[int, ...]] | None = None
    """For calls that bring none."""
    for_grids: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What a callable grid is given beside the call's values."""

    def compile_options(self, kernel: Kernel, target: Target, of_meta: Mapping[str, Any]) -> dict[str, Any]:
        options = {**of_meta, **self.options}
        checks = self.keeps_assertions and target.backend == "cuda"
        # A kernel without assertions keeps the key under which its binaries may have been stored.
        if checks and any(map(_ASSERTION.search, kernel.fingerprint.sources)):
            options |= {"debug": True, "sanitize_overflow": False}
        return options
