"""What a key needs of a function's source: a digest of its meaning, and the names that it reads.

An outline ignores comments, docstrings and layout, and is the same on every Python release.
"""

import ast
import collections
import contextlib
import functools
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

FORMAT = 1
"""Raise it with any change to what `parse` gives, so that remembered outlines are not used."""

_IGNORED_FIELDS = ("ctx", "kind", "simple", "type_comment", "type_ignores")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)
_MUTATORS = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "setdefault", "update"})
ANY_ATTRIBUTE = "*"


class Outline(NamedTuple):
    """Names are dotted, and at their full length."""

    digest: str
    reads: Sequence[str] = ()
    """What the body reads from outside, or through an import of its own."""
    early: Sequence[str] = ()
    """Names that it sets, but may read before that. Triton then reads the global."""
    defaults: Sequence[str] = ()
    annotations: Sequence[str] = ()
    """Those of parameters with defaults, which are the ones that Triton evaluates."""
    attributes: Sequence[str] = ()
    """Every attribute that it names, of whatever object, and `ANY_ATTRIBUTE` if it computes a name."""
    changed: Sequence[str] = ()
    """The containers that it adds to, and the attributes and globals that it sets.

    `name[key` stands for one item of a dict.
    """
    imports: Sequence[Sequence[str]] = ()
    """Each is a local name, a module, and the name taken from that module or an empty text."""

    def imports_of(self, local: str) -> list[Sequence[str]]:
        return [each for each in self.imports if each[0] == local]


class Shelf(Protocol):
    """Keeps outlines for later processes, by the digest of the raw text."""

    def get(self, digest: str) -> Outline | None: ...
    def put(self, digest: str, outline: Outline) -> None: ...


_shelves: list[Callable[[], Shelf]] = []
_unsaved: collections.deque[tuple[str, Outline]] = collections.deque(maxlen=4096)


def keep_on(find_shelf: Callable[[], Shelf]) -> None:
    """The store is above those who ask for outlines, so it offers its shelf here."""
    _shelves.append(find_shelf)


def _says_nothing(node: Any) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    return isinstance(node, ast.Pass)


def _normal(node: Any) -> str:
    """Empty fields are left out, because each Python release adds some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        return "[" + ",".join([_normal(item) for item in node if not _says_nothing(item)]) + "]"
    if isinstance(node, ast.JoinedStr):  # some releases put empty texts between the fields
        return "f" + _normal([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name in sorted(node._fields):
        value = getattr(node, name, None)
        if value is not None and value != [] and name not in _IGNORED_FIELDS:
            fields.append(f"{name}={_normal(value)}")
    return f"{type(node).__name__}({','.join(fields)})"


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _root(name: str) -> str:
    return name.partition(".")[0]


def _children(node: ast.AST) -> list[ast.AST]:
    """Only those that can hold a name. It is quicker than `ast.iter_child_nodes`."""
    found: list[Any] = []
    for name in node._fields:
        value = getattr(node, name, None)
        if type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and value._fields:
            found.append(value)
    return found


def _below(top: ast.AST, stop_at: tuple[type, ...] = ()) -> list[ast.AST]:
    nodes = _children(top)
    for node in nodes:  # it grows as it is read
        if not isinstance(node, (ast.Name, ast.Constant, stop_at)):
            nodes += _children(node)
    return nodes


def _locals(scope: ast.AST) -> set[str]:
    bound, declared = set(), set()
    for node in _below(scope, stop_at=_SCOPES):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.ExceptHandler)) and node.name:
            bound.add(node.name)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            declared.update(node.names)
    return bound - declared


class _Reads:
    """Collects the names that are read while no local of that name is sure to be set."""

    def __init__(self, outside: Collection[str]) -> None:
        self.names: set[str] = set()
        self._outside = outside
        """Names that may come from outside even where they have been set."""

    def visit(self, node: Any, known: set[str]) -> None:
        """`known` gains the locals that `node` is sure to set."""
        if isinstance(node, list):
            for item in node:
                self.visit(item, known)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            known.add(node.id)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            self.visit([node.value, getattr(node, "annotation", None)], known)
            if node.value is not None:
                self.visit(node.targets if isinstance(node, ast.Assign) else node.target, known)
        elif isinstance(node, ast.AugAssign):
            target = node.target
            read = ast.Name(target.id, ast.Load()) if isinstance(target, ast.Name) else target
            self.visit([read, node.value], known)
        elif isinstance(node, ast.If):
            self.visit(node.test, known)
            taken, otherwise = set(known), set(known)
            self.visit(node.body, taken)
            self.visit(node.orelse, otherwise)
            known |= taken & otherwise
        elif isinstance(node, ast.For):
            self.visit([node.iter, node.target, node.body, node.orelse], set(known))
        elif isinstance(node, ast.While):
            self.visit([node.test, node.body, node.orelse], set(known))
        elif isinstance(node, _FUNCTIONS):
            self.visit([node.args, getattr(node, "decorator_list", None)], known)
            self.visit(node.body, known | _locals(node))
        elif isinstance(node, ast.ClassDef):  # what it sets is no local of the code around or inside it
            for child in _children(node):
                self.visit(child, set(known))
        elif isinstance(node, _COMPREHENSIONS):
            self.visit(node.generators[0].iter, known)
            self.visit(_children(node), known | _locals(node))
        elif isinstance(node, ast.AST):
            name = _dotted(node)
            if name is None:
                self.visit(_children(node), known)
            elif _root(name) not in known or _root(name) in self._outside:
                self.names.add(name)


def _reads(nodes: Any, known: set[str], outside: Collection[str] = ()) -> list[str]:
    reads = _Reads(outside)
    reads.visit(nodes, known)
    return sorted(reads.names)


def _place(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return _dotted(node) or f".{node.attr}"
    if not isinstance(node, ast.Subscript):
        return _dotted(node)
    owner, key = _place(node.value), getattr(node.slice, "value", None)
    return f"{owner}[{key}" if owner and "[" not in owner and isinstance(key, str) else owner


def _changed(node: ast.AST) -> list[str | None]:
    if isinstance(node, (ast.Global, ast.Nonlocal)):
        return list(node.names)
    if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        return [_place(node)]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        method = node.value.func
        if isinstance(method, ast.Attribute) and method.attr in _MUTATORS:
            return [_place(method.value)]
    return []


def _attribute(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return node.attr
    if not isinstance(node, ast.Call) or _dotted(node.func) not in ("getattr", "hasattr", "vars"):
        return None
    name = getattr(node.args[1], "value", None) if node.args[1:] else None
    return name if isinstance(name, str) else ANY_ATTRIBUTE


def _imports(node: ast.AST) -> list[list[str]]:
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [[alias.asname or alias.name, module, alias.name] for alias in node.names]
    if not isinstance(node, ast.Import):
        return []
    return [[alias.asname or _root(alias.name), alias.name, ""] for alias in node.names]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def meaning(module_source: str | bytes) -> str:
    """A digest of a whole file. Raises `SyntaxError` or `ValueError`."""
    return _digest(_normal(ast.parse(module_source)))


def assignments(module_source: str) -> dict[str, str]:
    """By global, a digest of the statements that assign it. Raises `SyntaxError` or `ValueError`."""
    found: dict[str, str] = {}
    for node in _below(ast.parse(module_source), stop_at=_SCOPES):
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            for name in _locals(node):
                found[name] = _digest(found.get(name, "") + _normal(node))
    return found


def parse(source: str) -> Outline:
    """`source` holds one function or lambda, and may be indented. Raises `SyntaxError`."""
    tree = ast.parse(f"if True:\n{source}" if source[:1] in " \t" else source)
    function = next((node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)), None)
    if function is None:
        raise SyntaxError("there is no function in this text")
    if not isinstance(function, ast.Lambda):
        function.decorator_list = []
    nodes, arguments = _below(function), function.args
    parameters = {node.arg for node in _below(arguments) if isinstance(node, ast.arg)}
    with_defaults = arguments.args[max(0, len(arguments.args) - len(arguments.defaults)) :]
    local = _locals(function)
    acting = [node for node in nodes if isinstance(node, (ast.stmt, ast.Subscript, ast.Attribute))]
    declared = {
        name for node in acting if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names
    }
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    imports = [found for node in acting for found in _imports(node)]
    outside = declared | {name for name, _, _ in imports}
    read = sorted({*_reads(function.body, parameters, outside), *declared})
    return Outline(
        digest=_digest(_normal(function)),
        reads=[name for name in read if _root(name) not in local - outside],
        early=[name for name in read if _root(name) in local | stored],
        defaults=_reads(arguments.defaults, set()),
        annotations=_reads([argument.annotation for argument in with_defaults], set()),
        attributes=sorted(filter(None, set(map(_attribute, nodes)))),
        changed=sorted({name for node in acting for name in _changed(node) if name}),
        imports=imports,
    )


@functools.lru_cache(maxsize=4096)
def outline_of(source: str) -> Outline:
    """Like `parse`, but it parses only text that neither this process nor an earlier one has."""
    digest, shelves = _digest(source), [find() for find in _shelves]
    for shelf in shelves:
        found = shelf.get(digest)
        if found is not None:
            return found
    outline = parse(source)
    _unsaved.append((digest, outline))
    return outline


def save() -> None:
    """Call it when a key is made. Before that, the program may not have chosen its store."""
    with contextlib.suppress(IndexError):
        while True:
            digest, outline = _unsaved.popleft()
            for find in _shelves:
                find().put(digest, outline)
