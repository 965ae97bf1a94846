"""Failures as the exceptions that code written for Triton's autotuner already catches."""

import functools
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure, UnsupportedLanguageConstruct
from triton.runtime.errors import OutOfResources, PTXASError

from cachetune.core import CachetuneError, Failure, FailureKind, NoViableConfigError

__all__ = ["OutOfResources", "as_tritons", "no_viable_config"]

_NAMED = (CompileTimeAssertionFailure, UnsupportedLanguageConstruct, PTXASError)
_BUILT_IN = {kind.__name__: kind for kind in (RuntimeError, AssertionError, ValueError, IndexError)}
# A stored failure has only its reason.
_SHORTAGE = re.compile(r"out of resource: (?P<name>.+) \(needs (?P<required>\d+)\D+(?P<limit>\d+)\)")


class _AlsoTritons(NoViableConfigError):
    tritons: type[Exception]

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = self.error_message = message
        self.src = self.node = None

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return _error, (self.tritons, self.message), vars(self)


@functools.cache
def _also(tritons: type) -> type[_AlsoTritons]:
    return type(tritons.__name__, (_AlsoTritons, tritons), {"tritons": tritons, "__module__": __name__})


def _error(tritons: type, message: str) -> NoViableConfigError:
    return _also(tritons)(message)


def _tritons_type(failure: Failure) -> type[Exception] | None:
    if failure.kind is FailureKind.RESOURCES:
        return OutOfResources
    for kind in _NAMED:
        if failure.reason.startswith(f"{kind.__name__}: "):
            return kind
    return CompilationError if failure.kind is FailureKind.FRONT_END else None


def _shortage(failure: Failure) -> dict[str, Any]:
    """The fields of Triton's `OutOfResources`."""
    found = _SHORTAGE.search(failure.reason) if failure.kind is FailureKind.RESOURCES else None
    if found is None:
        return {}
    return {"required": int(found["required"]), "limit": int(found["limit"]), "name": found["name"]}


def shortage(name: str, required: int, limit: int, unit: str = "") -> Failure:
    return Failure(FailureKind.RESOURCES, f"out of resource: {name} (needs {required}{unit} of {limit})")


def no_viable_config(kernel: str, failures: Mapping[str, Failure]) -> NoViableConfigError:
    """If all failed in the same way, it is also the error that Triton raises for that."""
    lines = [f"no config of {kernel} can run:"]
    for name, failure in failures.items():
        lines += [f"  {name}", textwrap.indent(f"{failure.kind}: {failure.reason}", "    ")]
    kinds = {_tritons_type(failure) for failure in failures.values()}
    if len(kinds) > 1 and {failure.kind for failure in failures.values()} == {FailureKind.FRONT_END}:
        kinds = {CompilationError}
    tritons = kinds.pop() if len(kinds) == 1 else None
    if tritons is None:
        return NoViableConfigError("\n".join(lines))
    error = _error(tritons, "\n".join(lines))
    vars(error).update(_shortage(next(iter(failures.values()))))
    return error


def as_tritons(kernel: str, config: str, failure: Failure) -> NoViableConfigError:
    """One config's failure, of Triton's type and in Triton's words where Triton has them."""
    tritons, fields = _tritons_type(failure), _shortage(failure)
    if tritons is None:
        return no_viable_config(kernel, {config: failure})
    text = str(OutOfResources(**fields)) if fields else failure.reason.removeprefix(f"{tritons.__name__}: ")
    error = _error(tritons, text)
    vars(error).update(fields)
    return error


def tritons_error(kernel: str, failure: Failure) -> Exception:
    """What Triton raises where a kernel with no tuner fails after the front end."""
    fields = _shortage(failure)
    kind, _, text = failure.reason.partition(": ")
    error: Exception = CachetuneError(f"{kernel} cannot run: {failure.reason}")
    if fields:
        error = OutOfResources(**fields)
    elif failure.kind is FailureKind.GRID:
        error = ValueError(f"{kernel}: {failure.reason}")
    elif kind == PTXASError.__name__:
        error = PTXASError(text.removeprefix(str(PTXASError())))
    elif failure.kind is FailureKind.COMPILE and kind in _BUILT_IN:
        error = _BUILT_IN[kind](text)
    return error
