"""Names by which another process, perhaps on another machine, can import an object."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cachetune.core import names
from cachetune.tools.manifest.manifest import Unusable
from cachetune.tools.manifest.scripts import Script

Reference = dict[str, str]
"""`module` and `attribute`, and the module's `file` unless it is installed."""

SCRIPT = names.SCRIPT
_script = functools.cache(Script)


def module_name(namespace: Mapping[str, Any]) -> str:
    """The name under which this module can be imported, or `SCRIPT`."""
    return str(getattr(namespace.get("__spec__"), "name", SCRIPT))


def _members(namespace: Mapping[str, Any], *, nested: bool) -> Iterator[tuple[str, Any]]:
    members = list(namespace.items())
    yield from members
    for name, value in members if nested else ():
        if issubclass(type(value), type):
            for inner, member in list(vars(value).items()):
                yield f"{name}.{inner}", member.__func__ if type(member) is staticmethod else member


def locate(home: str | None, matches: Callable[[Any], bool], name: str = "") -> Reference | None:
    """Look in the module `home`, by `name` first, and then in every other module."""
    first = sys.modules.get(home or "")
    for module in (first, *sys.modules.copy().values()):
        if not issubclass(type(module), types.ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")
        file, importable = namespace.get("__file__"), module_name(namespace)
        if importable == SCRIPT and not (isinstance(file, str) and os.path.isfile(file)):
            continue
        found = [path for path, value in _members(namespace, nested=module is first) if matches(value)]
        if found:
            reference = {"module": importable, "attribute": name if name in found else found[0]}
            installed = not isinstance(file, str) or {"site-packages", "dist-packages"} & {*Path(file).parts}
            return reference if installed else {**reference, "file": os.path.abspath(file)}
    return None


class Resolver:
    """Imports references. A file that has moved is looked for under `folders`."""

    def __init__(self, folders: Sequence[str], *, sparing: bool = False) -> None:
        self._sparing = sparing
        self._folders = [Path(os.path.abspath(folder)) for folder in folders]
        self._failures: dict[tuple[str, str | None], str] = {}

    def _find(self, recorded: str, depth: int) -> Path | None:
        parts = Path(recorded).parts
        tails = [Path(*parts[start:]) for start in range(1, len(parts) - depth + 1)]
        candidates = [Path(recorded), *(folder / tail for tail in tails for folder in self._folders)]
        return next(filter(os.path.isfile, candidates), None)

    def _import(self, name: str, recorded: str | None, wanted: str) -> Any:
        depth = name.count(".") + 1 + (Path(recorded or "").name == "__init__.py")
        file = self._find(recorded, depth) if recorded else None
        roots = [*self._folders, *([file.parents[depth - 1]] if file else [])]
        sys.path += [root for root in dict.fromkeys(map(str, roots)) if root not in sys.path]
        if name != SCRIPT:
            return importlib.import_module(name)
        if file is None:
            raise FileNotFoundError(f"{recorded} is not here; give its folder with --path")
        return _script(file, self._sparing).module_with(wanted)

    def __call__(self, reference: Any) -> Any:
        """Raises `Unusable`. What the module prints goes to stderr."""
        name, file, path = reference["module"], reference.get("file"), reference["attribute"].split(".")
        shown = f"{reference['attribute']} from {file if name == SCRIPT else name}"
        if (name, file) in self._failures:
            raise Unusable(f"cannot import {shown}: {self._failures[name, file]}")
        module = None
        try:
            with contextlib.redirect_stdout(sys.stderr):
                module = self._import(name, file, path[0])
            return functools.reduce(getattr, path, module)
        except (Exception, SystemExit) as error:  # a module's own code can raise anything
            reason = f"{type(error).__name__}: {error}"
            if module is None and name != SCRIPT:
                self._failures[name, file] = reason
            raise Unusable(f"cannot import {shown}: {reason}") from None
