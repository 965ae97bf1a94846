"""Passes by the `run` of fla's tuner while that would only build a key and drop it.

It does so on every launch unless `FLA_CACHE_MODE` is set, and takes longer than the launch itself.
"""

import sys
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune.core.patching import Method, Patch

_NAMES_IN_RUN = {"AutotuneKey", "build", "arg_names", "keys", "dict", "zip", "super", "run"}
_NAMES_IN_RUN |= {"should_check_fla_cache", "maybe_load_cached_config"}
_NAMES_IN_CHECK = {"FLA_CACHE_MODE", "FlaCacheMode", "DISABLED", "ALWAYS", "autotune_key", "cache"}


def _names_in(method: object) -> set[str]:
    return set(getattr(getattr(method, "__code__", None), "co_names", ()))


def pass_by_idle_run() -> Patch | None:
    """`None` if fla is not imported, if its methods are not those that are known here, or if it is done."""
    module: Any = sys.modules.get("fla.ops.utils.cache")
    tuner: Any = getattr(module, "CachedAutotuner", None)
    check = getattr(tuner, "should_check_fla_cache", None)
    if _names_in(check) != _NAMES_IN_CHECK or _names_in(tuner.run) != _NAMES_IN_RUN:
        return None

    def make(patch: Patch) -> Method:
        @hide_from_dynamo
        def run(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            disabled = module.FLA_CACHE_MODE is module.FlaCacheMode.DISABLED
            if patch.active and disabled and getattr(owner.should_check_fla_cache, "__func__", None) is check:
                return super(tuner, owner).run(*args, **kwargs)
            return patch.previous(owner, *args, **kwargs)

        return run

    return Patch(tuner, "run", make)
