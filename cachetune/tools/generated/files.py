"""Finds generated files, and the kernels in them."""

import __future__

import ast
import contextlib
import itertools
import linecache
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cachetune.core import digest_of, names
from cachetune.decorators.cached_autotune import CachingAutotuner


class Fault(NamedTuple):
    """Something that was asked for and cannot be done."""

    place: str
    reason: str


def listed(path: str) -> list[Path]:
    """The file, or the Python files at any depth of the folder that are not hidden."""
    root = Path(path)
    if not root.is_dir():
        return [root]
    found = sorted(root.rglob("*.py"))
    return [each for each in found if not any(part.startswith(".") for part in each.relative_to(root).parts)]


def kernels_of(namespace: Mapping[str, Any]) -> list[CachingAutotuner]:
    return list(dict.fromkeys(each for each in namespace.values() if isinstance(each, CachingAutotuner)))


def _fault(path: Path, error: BaseException) -> Fault:
    if isinstance(error, SyntaxError) and error.lineno and error.filename == str(path):
        return Fault(f"{path}, line {error.lineno}", f"SyntaxError: {error.msg}")
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    return Fault(f"{path}, line {lines[-1]}" if lines else str(path), f"{type(error).__name__}: {error}")


def _run(path: Path, module: types.ModuleType) -> Iterator[Fault]:
    """Statement by statement, so that one kernel's mistake does not cost the file's others."""
    text, flags = path.read_bytes(), 0
    statements = ast.parse(text, str(path)).body
    for statement in statements if b"triton" in text or b"cachetune" in text else ():
        try:
            code = compile(ast.Module([statement], []), str(path), "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            exec(code, vars(module))
        except (Exception, SystemExit) as error:  # a module's own code can raise anything
            yield _fault(path, error)


def load(path: Path) -> list[CachingAutotuner | Fault]:
    """The file's kernels and faults. Nothing of it stays in this process. What it prints goes to stderr."""
    module = types.ModuleType(names.SCRIPT_COPY + digest_of(str(path))[:12])
    packages = list(
        itertools.takewhile(lambda each: (each / "__init__.py").exists(), path.absolute().parents)
    )
    module.__file__, module.__package__ = str(path), ".".join(each.name for each in reversed(packages))
    folder = str([path.absolute(), *packages][-1].parent)
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            faults = list(_run(path, module))
    except (OSError, SyntaxError, ValueError) as error:
        faults = [_fault(path, error)]
    finally:
        sys.path.remove(folder)
        del sys.modules[module.__name__]
        linecache.cache.pop(str(path), None)
    return [*faults, *kernels_of(vars(module))]
