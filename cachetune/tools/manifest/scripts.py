"""Loads the definitions of a file that was recorded as `__main__`, without running its program."""

import __future__

import ast
import symtable
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from cachetune.core import digest_of


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _read_later(scope: symtable.SymbolTable) -> Iterator[str]:
    for inner in scope.get_children():
        yield from (symbol.get_name() for symbol in inner.get_symbols() if symbol.is_global())
        yield from _read_later(inner)


def _names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The globals that a top-level statement sets, and those that it or its functions read."""
    if _is_main_guard(statement):
        return set(), set()
    scope = symtable.symtable(ast.unparse(statement), "statement", "exec")
    symbols = scope.get_symbols()
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return bound, {symbol.get_name() for symbol in symbols if symbol.is_referenced()} | {*_read_later(scope)}


class Script:
    """Runs top-level statements up to the last one that is needed, so a main guard is optional."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._statements = ast.parse(path.read_bytes(), str(path)).body
        self._names = list(map(_names, self._statements))
        self._done = 0
        self._flags = 0
        self._failure: BaseException | None = None
        self._module = types.ModuleType(f"cachetune_script_{digest_of(str(path))[:12]}")
        self._module.__file__ = str(path)
        sys.modules[self._module.__name__] = self._module

    def _end(self, wanted: str) -> int:
        """How many statements it takes to finish `wanted`, and to give a value to all that this can read."""
        first = {name: index for index, (bound, _) in reversed([*enumerate(self._names)]) for name in bound}
        needed: set[int] = set()
        fresh = {index for index, (bound, _) in enumerate(self._names) if wanted in bound}
        while fresh:
            needed |= fresh
            fresh = {first[name] for index in fresh for name in self._names[index][1] & first.keys()} - needed
        return max(needed, default=-1) + 1

    def module_with(self, name: str) -> types.ModuleType:
        if (end := self._end(name)) > self._done:
            start, self._done = self._done, end
            self._run(self._statements[start:end])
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
