"""Loads the definitions of a file that was recorded as `__main__`, without running its program."""

import __future__

import ast
import symtable
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from cachetune.core import digest_of, names


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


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


def assigned_in_loops(path: str) -> set[str]:
    """The globals that the file's top-level loops assign."""
    try:
        pending: list[ast.AST] = list(ast.parse(Path(path).read_bytes()).body)
    except (OSError, SyntaxError, ValueError):
        return set()
    found: set[str] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, (ast.For, ast.While)):
            found |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and _is_assigned(each)}
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.expr)):
            pending += ast.iter_child_nodes(node)
    return found


def _is_assigned(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


class Script:
    """Runs top-level statements up to the last one that is needed, so a main guard is optional.

    Beside the program itself it is `sparing`, and runs only the needed ones: the others may open its
    files or join its process group.
    """

    def __init__(self, path: Path, sparing: bool = False) -> None:
        self._path, self._sparing = path, sparing
        self._statements = ast.parse(path.read_bytes(), str(path)).body
        self._names = list(map(_names, self._statements))
        self._done: set[int] = set()
        self._flags = 0
        self._failure: BaseException | None = None
        self._module = types.ModuleType(names.SCRIPT_COPY + digest_of(str(path))[:12])
        self._module.__file__ = str(path)
        sys.modules[self._module.__name__] = self._module

    def _needed(self, wanted: str) -> set[int]:
        """The statements that it takes to finish `wanted`, and to give a value to all that this can read."""
        first = {name: index for index, (bound, _) in reversed([*enumerate(self._names)]) for name in bound}
        needed: set[int] = set()
        fresh = {index for index, (bound, _) in enumerate(self._names) if wanted in bound}
        while fresh:
            needed |= fresh
            fresh = {first[name] for index in fresh for name in self._names[index][1] & first.keys()} - needed
        if self._sparing:
            return needed | {index for index, each in enumerate(self._statements) if _is_future(each)}
        return set(range(max(needed, default=-1) + 1))

    def module_with(self, name: str) -> types.ModuleType:
        fresh = self._needed(name) - self._done
        self._done |= fresh
        if fresh:
            self._run([self._statements[index] for index in sorted(fresh)])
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
