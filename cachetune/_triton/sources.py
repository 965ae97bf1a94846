"""Finds the outline of a function that is not jitted, and so keeps no source of its own."""

import ast
import functools
import inspect
import types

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
    return Outline(digest, sorted(reads))


@functools.lru_cache(maxsize=1024)
def _outline(code: types.CodeType, filename: str) -> Outline:
    try:
        source = _lambda_source(code) if code.co_name == "<lambda>" else inspect.getsource(code)
        return outlines.outline_of(source)
    except (OSError, SyntaxError, ValueError):
        return _from_bytecode(code)


def outline_of_code(code: types.CodeType) -> Outline:
    """The file may have been edited since it was imported, so no binary's key may rest on this alone."""
    return _outline(code, code.co_filename)  # code objects of different files can be equal
