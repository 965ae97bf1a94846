"""Finds the source of functions that are not jitted, and of modules, without running any of it."""

import ast
import functools
import importlib.util
import inspect
import linecache
import types
from pathlib import Path
from typing import Any

from cachetune.core import digest_of, outlines
from cachetune.core.outlines import Outline


def _lambda_source(code: types.CodeType) -> str:
    text = "".join(inspect.findsource(code)[0])
    lambdas = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda))
    found = [node for node in lambdas if node.lineno == code.co_firstlineno]
    if len(found) != 1:
        raise OSError("its line does not hold exactly one lambda")
    return f"({ast.get_source_segment(text, found[0])})"


def _from_bytecode(code: types.CodeType) -> Outline:
    """Unlike an outline of the source, it holds for one Python release only."""
    inner = [_from_bytecode(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else repr(each)
        for each in code.co_consts
        if not isinstance(each, types.CodeType)
    ]
    digest = digest_of([code.co_code.hex(), constants, code.co_names, [each.digest for each in inner]])
    reads = {*code.co_names, *code.co_freevars, *(name for each in inner for name in each.reads)}
    attributes = {*code.co_names, *(name for each in inner for name in each.attributes)}
    return Outline(digest, sorted(reads), attributes=sorted(attributes))


@functools.lru_cache(maxsize=1024)
def _outline(code: types.CodeType, filename: str) -> Outline:
    try:
        source = _lambda_source(code) if code.co_name == "<lambda>" else inspect.getsource(code)
        return outlines.outline_of(source)
    except (OSError, SyntaxError, ValueError):
        return _from_bytecode(code)


def _files_of(module: str) -> list[Path]:
    """Those of a module and of the packages above it."""
    top, *below = module.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None:
        return []
    files = [Path(spec.origin)] if spec.origin else []
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    for name in below:
        folders = [folder / name for folder in folders]
        files += [file for folder in folders for file in (folder / "__init__.py", folder.with_suffix(".py"))]
    return [file for file in files if file.suffix == ".py" and file.is_file()]


_meaning = functools.lru_cache(maxsize=32)(outlines.meaning)


def digest_of_module(module: str) -> str:
    """The same whether or not it has been imported. Empty if its source cannot be read."""
    try:
        return digest_of([_meaning(file.read_bytes()) for file in _files_of(module)])[:32]
    except (ImportError, OSError, SyntaxError, ValueError):
        return ""


_assignments = functools.lru_cache(maxsize=32)(outlines.assignments)


def assignment_of(namespace: dict[str, Any], name: str) -> str:
    """A digest of the statements in a module's file that set this global. Empty if there are none."""
    try:
        return _assignments("".join(linecache.getlines(namespace.get("__file__") or ""))).get(name, "")
    except (SyntaxError, ValueError):
        return ""


def outline_of_code(code: types.CodeType) -> Outline:
    """The file may have been edited since it was imported, so no binary's key may rest on this alone."""
    return _outline(code, code.co_filename)  # code objects of different files can be equal
