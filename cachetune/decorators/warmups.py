"""An `Autotuner`'s `warmup()`: compiles a call's candidates in parallel, and launches none."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from cachetune._triton import autotuner, listeners
from cachetune._triton.failures import as_tritons, no_viable_config
from cachetune._triton.loaded import CompiledKernel
from cachetune.compiler.builds import Build
from cachetune.core import ConfigFailure, Failure, FailureKind
from cachetune.core.errors import CompileVetoed
from cachetune.runtime import dry_runs
from cachetune.runtime.call import Call
from cachetune.tuning.problem import Problem
from cachetune.tuning.tuner import Tuner


def _kernels(problem: Problem) -> list[CompiledKernel | None]:
    kernels = []
    for build in problem.batch().build(problem.candidates).values():
        with contextlib.suppress(ConfigFailure):
            kernels.append(problem.backend.load(build).compiled)
    return kernels


def _result(name: str, build: Build) -> CompiledKernel | None:
    """As in Triton, a shortage of resources is no compile error. The kernel is loaded on first use."""
    outcome = build.wait()
    if isinstance(outcome, Failure):
        raise as_tritons(build.variant.kernel.name, name, outcome)
    return build.as_kernel(outcome) if outcome.code else None


def _futures(problem: Problem) -> list[Any]:
    started = problem.batch().start(problem.candidates)
    futures, failures = [], {}
    for name in problem.candidates:
        build = started[name]
        if isinstance(build, Failure):
            failures[name] = build
        elif isinstance(build.outcome, Failure) and build.outcome.kind is FailureKind.FRONT_END:
            failures[name] = build.outcome
        else:
            futures.append(listeners.future(functools.partial(_result, name, build), build.report, build))
    if not futures:
        raise no_viable_config(problem.key.kernel, failures)
    return futures


def compile_all(tuner: Tuner, call: Call) -> list[CompiledKernel | None]:
    """The kernels of the candidates that can run or, inside `triton.AsyncCompileMode`, their futures."""
    run = dry_runs.current()
    if run is not None:
        return [tuner.foresee(call, run)]
    problem = tuner.problem(call)
    try:
        return _futures(problem) if listeners.wants_futures() else _kernels(problem)
    except CompileVetoed:
        return [None] * len(problem.candidates)


def warm_up(tuner: Tuner, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[CompiledKernel | None]:
    call = tuner.launcher.binder.bind(autotuner.mock_dtypes(args), {**kwargs, "warmup": True}, None)
    return compile_all(tuner, call)
