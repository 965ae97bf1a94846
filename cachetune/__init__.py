"""A disk-caching autotuner for Triton GPU kernels.

Importing this package loads neither Triton nor torch. Each name is imported when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachetune.compiler.builds import wait_for_compiles
    from cachetune.core.counters import stats
    from cachetune.core.errors import CacheMissError, CachetuneError, NoViableConfigError
    from cachetune.core.settings import configure
    from cachetune.decorators.autotune import autotune
    from cachetune.decorators.best_config import load_cached_autotuning
    from cachetune.decorators.cached_autotune import CachingAutotuner, cached_autotune
    from cachetune.decorators.install import install, uninstall
    from cachetune.heuristics import (
        ReductionHint,
        TileHint,
        conv_heuristics,
        grid,
        matmul_heuristics,
        persistent_reduction,
        pointwise,
        reduction,
        template,
        triton_config,
        triton_config_reduction,
        triton_config_tiled_reduction,
    )
    from cachetune.runner.declarations import declare
    from cachetune.runtime.configs import hash_configs, unique_configs
    from cachetune.tools.manifest.recording import Manifest, record
    from cachetune.tools.observe.compile_log import (
        compilation_tuning,
        install_triton_compilation_logger,
        log_compilation_tuning,
        uninstall_triton_compilation_logger,
    )
    from cachetune.tools.observe.dumps import dump_ir, shape_label
    from cachetune.tools.observe.profiling import profile
    from cachetune.tuning.strategies.descent import CoordinateDescent
    from cachetune.tuning.strategies.guided import ModelGuided
    from cachetune.tuning.strategies.space import Space
    from cachetune.tuning.strategies.strategy import SearchState, Strategy

__version__ = "0.1.0"

_HOMES = {
    "decorators.cached_autotune": ["CachingAutotuner", "cached_autotune"],
    "compiler.builds": ["wait_for_compiles"],
    "runtime.configs": ["hash_configs", "unique_configs"],
    "decorators.best_config": ["load_cached_autotuning"],
    "core.counters": ["stats"],
    "runner.declarations": ["declare"],
    "core.errors": ["CacheMissError", "CachetuneError", "NoViableConfigError"],
    "tools.manifest.recording": ["Manifest", "record"],
    "heuristics": [
        "ReductionHint",
        "TileHint",
        "conv_heuristics",
        "grid",
        "matmul_heuristics",
        "persistent_reduction",
        "pointwise",
        "reduction",
        "template",
        "triton_config",
        "triton_config_reduction",
        "triton_config_tiled_reduction",
    ],
    "decorators.autotune": ["autotune"],
    "tools.observe.compile_log": [
        "compilation_tuning",
        "install_triton_compilation_logger",
        "log_compilation_tuning",
        "uninstall_triton_compilation_logger",
    ],
    "tools.observe.dumps": ["dump_ir", "shape_label"],
    "tools.observe.profiling": ["profile"],
    "tuning.strategies.descent": ["CoordinateDescent"],
    "tuning.strategies.guided": ["ModelGuided"],
    "tuning.strategies.space": ["Space"],
    "tuning.strategies.strategy": ["SearchState", "Strategy"],
    "core.settings": ["configure"],
    "decorators.install": ["install", "uninstall"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = [
    "CacheMissError",
    "CachetuneError",
    "CachingAutotuner",
    "CoordinateDescent",
    "Manifest",
    "ModelGuided",
    "NoViableConfigError",
    "ReductionHint",
    "SearchState",
    "Space",
    "Strategy",
    "TileHint",
    "autotune",
    "cached_autotune",
    "compilation_tuning",
    "configure",
    "conv_heuristics",
    "declare",
    "dump_ir",
    "grid",
    "hash_configs",
    "install",
    "install_triton_compilation_logger",
    "load_cached_autotuning",
    "log_compilation_tuning",
    "matmul_heuristics",
    "persistent_reduction",
    "pointwise",
    "profile",
    "record",
    "reduction",
    "shape_label",
    "stats",
    "template",
    "triton_config",
    "triton_config_reduction",
    "triton_config_tiled_reduction",
    "uninstall",
    "uninstall_triton_compilation_logger",
    "unique_configs",
    "wait_for_compiles",
]


def __getattr__(name: str) -> Any:
    if name == "heuristics":
        return importlib.import_module("cachetune.heuristics")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'cachetune' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"cachetune.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "heuristics"]
