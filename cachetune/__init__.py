"""A disk-caching autotuner for Triton GPU kernels.

Importing this package loads neither Triton nor torch. Each name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachetune.compiler.builds import wait_for_compiles as wait_for_compiles
    from cachetune.core.counters import stats as stats
    from cachetune.core.errors import (
        CacheMissError as CacheMissError,
        CachetuneError as CachetuneError,
        NoViableConfigError as NoViableConfigError,
    )
    from cachetune.core.settings import add_tables as add_tables, configure as configure
    from cachetune.decorators.autotune import autotune as autotune
    from cachetune.decorators.best_config import load_cached_autotuning as load_cached_autotuning
    from cachetune.decorators.cached_autotune import (
        CachingAutotuner as CachingAutotuner,
        cached_autotune as cached_autotune,
    )
    from cachetune.decorators.install import install as install, uninstall as uninstall
    from cachetune.decorators.jit import jit as jit
    from cachetune.decorators.loading import load_source as load_source
    from cachetune.heuristics import *  # noqa: F403
    from cachetune.runner.ranks import declare as declare
    from cachetune.runtime.configs import hash_configs as hash_configs, unique_configs as unique_configs
    from cachetune.runtime.preload import preload as preload
    from cachetune.tools.generated.precompile import precompile as precompile
    from cachetune.tools.manifest.recording import Manifest as Manifest, record as record
    from cachetune.tools.observe.compile_log import (
        compilation_tuning as compilation_tuning,
        install_triton_compilation_logger as install_triton_compilation_logger,
        log_compilation_tuning as log_compilation_tuning,
        uninstall_triton_compilation_logger as uninstall_triton_compilation_logger,
    )
    from cachetune.tools.observe.dumps import dump_ir as dump_ir
    from cachetune.tools.observe.labels import shape_label as shape_label
    from cachetune.tools.observe.profiling import profile as profile
    from cachetune.tools.prepare.prepare import prepare as prepare
    from cachetune.tools.sweep.sweep import sweep as sweep
    from cachetune.tools.tables.table import Table as Table
    from cachetune.tuning.strategies.descent import CoordinateDescent as CoordinateDescent
    from cachetune.tuning.strategies.guided import ModelGuided as ModelGuided
    from cachetune.tuning.strategies.space import Space as Space
    from cachetune.tuning.strategies.strategy import SearchState as SearchState, Strategy as Strategy

__version__ = "0.1.0"

_HOMES = {
    "compiler.builds": "wait_for_compiles",
    "core.counters": "stats",
    "core.errors": "CacheMissError CachetuneError NoViableConfigError",
    "core.settings": "add_tables configure",
    "decorators.autotune": "autotune",
    "decorators.best_config": "load_cached_autotuning",
    "decorators.cached_autotune": "CachingAutotuner cached_autotune",
    "decorators.install": "install uninstall",
    "decorators.jit": "jit",
    "decorators.loading": "load_source",
    "heuristics": "ReductionHint TileHint conv_heuristics grid matmul_heuristics persistent_reduction "
    "pointwise reduction template triton_config triton_config_reduction "
    "triton_config_tiled_reduction",
    "runner.ranks": "declare",
    "runtime.configs": "hash_configs unique_configs",
    "runtime.preload": "preload",
    "tools.generated.precompile": "precompile",
    "tools.manifest.recording": "Manifest record",
    "tools.observe.compile_log": "compilation_tuning install_triton_compilation_logger log_compilation_tuning"
    " uninstall_triton_compilation_logger",
    "tools.observe.dumps": "dump_ir",
    "tools.observe.labels": "shape_label",
    "tools.observe.profiling": "profile",
    "tools.prepare.prepare": "prepare",
    "tools.sweep.sweep": "sweep",
    "tools.tables.table": "Table",
    "tuning.strategies.descent": "CoordinateDescent",
    "tuning.strategies.guided": "ModelGuided",
    "tuning.strategies.space": "Space",
    "tuning.strategies.strategy": "SearchState Strategy",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "heuristics":
        return importlib.import_module("cachetune.heuristics")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'cachetune' has no attribute {name!r}")
    module = importlib.import_module(f"cachetune.{_MODULE_OF[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "heuristics"]
