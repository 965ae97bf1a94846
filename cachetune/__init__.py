"""A disk-caching autotuner for Triton GPU kernels.

Importing this package loads neither Triton nor torch. Each name is imported when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachetune.cached import CachingAutotuner, cached_autotune
    from cachetune.compiling.compiler import wait_for_compiles
    from cachetune.configs import hash_configs, load_cached_autotuning, unique_configs
    from cachetune.counters import stats
    from cachetune.declarations import declare
    from cachetune.errors import CacheMissError, CachetuneError, NoViableConfigError
    from cachetune.fleet.recording import Manifest, record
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
    from cachetune.keyed import autotune
    from cachetune.observe.compile_log import (
        compilation_tuning,
        install_triton_compilation_logger,
        log_compilation_tuning,
        uninstall_triton_compilation_logger,
    )
    from cachetune.observe.dumps import dump_ir, shape_label
    from cachetune.observe.profiling import profile
    from cachetune.search.descent import CoordinateDescent
    from cachetune.search.guided import ModelGuided
    from cachetune.search.space import Space
    from cachetune.search.strategy import SearchState, Strategy
    from cachetune.settings import configure
    from cachetune.switch import install, uninstall

__version__ = "0.1.0"

_HOMES = {
    "cached": ["CachingAutotuner", "cached_autotune"],
    "compiling.compiler": ["wait_for_compiles"],
    "configs": ["hash_configs", "load_cached_autotuning", "unique_configs"],
    "counters": ["stats"],
    "declarations": ["declare"],
    "errors": ["CacheMissError", "CachetuneError", "NoViableConfigError"],
    "fleet.recording": ["Manifest", "record"],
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
    "keyed": ["autotune"],
    "observe.compile_log": [
        "compilation_tuning",
        "install_triton_compilation_logger",
        "log_compilation_tuning",
        "uninstall_triton_compilation_logger",
    ],
    "observe.dumps": ["dump_ir", "shape_label"],
    "observe.profiling": ["profile"],
    "search.descent": ["CoordinateDescent"],
    "search.guided": ["ModelGuided"],
    "search.space": ["Space"],
    "search.strategy": ["SearchState", "Strategy"],
    "settings": ["configure"],
    "switch": ["install", "uninstall"],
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
