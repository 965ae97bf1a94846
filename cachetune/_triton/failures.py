"""`NoViableConfigError`, in the forms that code written for Triton's autotuner already catches."""

import textwrap
from collections.abc import Mapping
from typing import Any

from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from cachetune.core import Failure, FailureKind, NoViableConfigError

__all__ = ["OutOfResources", "no_viable_config"]


class _AlsoTritons(NoViableConfigError):
    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = self.error_message = message

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,)


class NoConfigFitsError(_AlsoTritons, OutOfResources):
    """Every config needs more than the device has."""


class NoConfigCompilesError(_AlsoTritons, CompilationError):
    """Triton's front end refused every config."""


def no_viable_config(kernel: str, failures: Mapping[str, Failure]) -> NoViableConfigError:
    lines = [f"no config of {kernel} can run:"]
    for name, failure in failures.items():
        lines += [f"  {name}", textwrap.indent(f"{failure.kind}: {failure.reason}", "    ")]
    kinds = {failure.kind for failure in failures.values()}
    special = {FailureKind.RESOURCES: NoConfigFitsError, FailureKind.FRONT_END: NoConfigCompilesError}
    error = special.get(kinds.pop(), NoViableConfigError) if len(kinds) == 1 else NoViableConfigError
    return error("\n".join(lines))
