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
from cachetune.decorators import loading
from cachetune.tools.manifest.manifest import Unusable
from cachetune.tools.manifest.scripts import Script, assigned_in_loops

Reference = dict[str, str]
"""`module` and `attribute`, the module's `file` unless it is installed, and a loaded source's `text`."""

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


def _is_imported(namespace: Mapping[str, Any], file: str) -> bool:
    """Whether an import of its name gives this module. Generators load files under any name."""
    is_registered = globals_of(str(namespace.get("__name__"))) is namespace
    stem = Path(file).name.partition(".")[0]
    return is_registered and stem in ("__init__", names.bare(module_name(namespace)))


def _reference_to(namespace: Mapping[str, Any]) -> Reference | None:
    module, file, text = module_name(namespace), namespace.get("__file__"), loading.text_of(namespace)
    if text is not None:
        return {"module": module, "file": str(file), "text": text}
    installed = not isinstance(file, str) or {"site-packages", "dist-packages"} & {*Path(file).parts}
    if module != SCRIPT and installed:
        return {"module": module}
    if not isinstance(file, str):
        return None
    if module != SCRIPT and _is_imported(namespace, file):
        return {"module": module, "file": os.path.abspath(file)}
    return {"module": SCRIPT, "file": os.path.abspath(file)} if os.path.isfile(file) else None


def globals_of(module: str | None) -> Mapping[str, Any]:
    """Empty if there is no such module. No code of a lazy module runs."""
    found = sys.modules.get(module or "")
    return object.__getattribute__(found, "__dict__") if issubclass(type(found), types.ModuleType) else {}


def locate(home: Mapping[str, Any], matches: Callable[[Any], bool], name: str) -> Reference | None:
    """Look among the globals `home`, by `name` first, and then in every other module.

    A name that a loop assigns does not count, as it will have another value when its module has run.
    """
    for namespace in (home, *map(globals_of, list(sys.modules))):
        found = [path for path, value in _members(namespace, nested=namespace is home) if matches(value)]
        reference = _reference_to(namespace) if found else None
        if reference is None:
            continue
        if name in found:
            return {**reference, "attribute": name}
        passing = assigned_in_loops(reference["file"]) if "file" in reference else ()
        lasting = [path for path in found if path not in passing]
        if lasting:
            return {**reference, "attribute": lasting[0]}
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
                text = reference.get("text")
                module = self._import(name, file, path[0]) if text is None else loading.load_source(text)
            return functools.reduce(getattr, path, module)
        except (Exception, SystemExit) as error:  # a module's own code can raise anything
            reason = f"{type(error).__name__}: {error}"
            if module is None and name != SCRIPT:
                self._failures[name, file] = reason
            raise Unusable(f"cannot import {shown}: {reason}") from None
