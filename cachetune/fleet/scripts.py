"""Loads the definitions of a file that was recorded as `__main__`, without running its program."""

from __future__ import annotations
import __future__

import ast
import sys
import types
from pathlib import Path

from cachetune.keys import digest_of

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _is_needed(statement: ast.stmt, wanted: str) -> bool:
    """Whether it sets `wanted`, or defines what a kernel can read: a decorated function or a constexpr."""
    if _is_main_guard(statement):
        return False
    nodes = list(ast.walk(statement))
    if any(isinstance(n, _DEFINITIONS) and (n.decorator_list or n.name == wanted) for n in nodes):
        return True
    if isinstance(statement, _DEFINITIONS):
        return False
    stored = any(isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n.id == wanted for n in nodes)
    return stored or "constexpr" in ast.unparse(statement)


class Script:
    """Runs top-level statements up to the last one that is needed, so a main guard is optional."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._remaining = ast.parse(path.read_bytes(), str(path)).body
        self._flags = 0
        self._failure: BaseException | None = None
        self._module = types.ModuleType(f"cachetune_script_{digest_of(str(path))[:12]}")
        self._module.__file__ = str(path)
        sys.modules[self._module.__name__] = self._module

    def module_with(self, name: str) -> types.ModuleType:
        needed = [index for index, statement in enumerate(self._remaining) if _is_needed(statement, name)]
        if needed:
            now, self._remaining = self._remaining[: needed[-1] + 1], self._remaining[needed[-1] + 1 :]
            self._run(now)
        if self._failure is not None and not hasattr(self._module, name):
            raise self._failure
        return self._module

    def _run(self, statements: list[ast.stmt]) -> None:
        code = compile(ast.Module(statements, []), self._path, "exec", self._flags, dont_inherit=True)
        self._flags |= code.co_flags & __future__.annotations.compiler_flag
        arguments, sys.argv = sys.argv, [str(self._path)]
        try:
            exec(code, vars(self._module))
        except (Exception, SystemExit) as error:
            self._failure = error
        finally:
            sys.argv = arguments
