"""Compiles a call's configs ahead of its launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from cachetune._triton.failures import no_viable_config
from cachetune._triton.kernel import Variant
from cachetune.compiler import builds as compiler
from cachetune.core.records import ConfigFailure, Failure, Target
from cachetune.runtime.call import Call
from cachetune.runtime.configs import Config
from cachetune.tuning.problem import Policy
from cachetune.tuning.search import preview


def build_all(
    policy: Policy,
    call: Call,
    candidates: Mapping[str, Config],
    target: Target,
    request: Callable[[Variant, str], compiler.Build],
) -> dict[str, tuple[Variant, compiler.Build]]:
    """Finished builds of the candidates that compile, in order. Raises `NoViableConfigError` if none."""
    builds: dict[str, tuple[Variant, compiler.Build]] = {}
    failures: dict[str, Failure] = {}
    try:
        for name in sorted(
            candidates, key=lambda name: -compiler.expected_cost(candidates[name].all_kwargs())
        ):
            try:
                variant = policy.variant(target, preview(policy, call, candidates[name]))
                builds[name] = variant, request(variant, name)
            except ConfigFailure as error:
                failures[name] = error.failure
        for name, (_, build) in builds.items():
            try:
                build.binary()
            except ConfigFailure as error:
                failures[name] = error.failure
    except KeyboardInterrupt:
        compiler.abandon(build for _, build in builds.values())
        raise
    if len(failures) == len(candidates):
        raise no_viable_config(policy.kernel.name, {name: failures[name] for name in candidates})
    return {name: builds[name] for name in candidates if name not in failures}
