"""The digests by which a manifest notices that a kernel has changed since it was recorded."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cachetune._triton import former, hooks, manifest_values
from cachetune._triton.fingerprint import Fingerprint
from cachetune._triton.kernel import Kernel
from cachetune.core import digest_of, outlines
from cachetune.runtime import configs
from cachetune.tools.manifest import references
from cachetune.tools.manifest.manifest import Unusable
from cachetune.tuning.tuner import Tuner


class Digests:
    """What a manifest records of a kernel's code. Comments and layout do not count."""

    marks: Mapping[str, int] = {"digests": 2}
    """Says in a manifest's line which kind of digests it has."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def fingerprint(self) -> Fingerprint | former.Fingerprint:
        return self._kernel.fingerprint

    def _function(self, text: str) -> str:
        with hooks.language_lock():
            return outlines.outline_of(text).digest

    def _file(self, path: Path) -> str:
        with hooks.language_lock():
            return outlines.meaning(path.read_bytes())

    def names(self, named: Mapping[str, configs.Config]) -> list[str]:
        return list(named)

    def globals(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """The label, namespace and name of each module variable that the kernel or a callee reads."""
        for owner, name, _ in self.fingerprint().guards:
            namespace = vars(owner) if inspect.ismodule(owner) else owner
            if isinstance(namespace, dict) and "__spec__" in namespace and name is not None:
                yield f"{references.module_name(namespace)}.{name}", namespace, name

    def functions(self) -> dict[str, str]:
        texts: dict[str, set[str]] = {}
        for name, text in manifest_values.sources(self.fingerprint().guards):
            texts.setdefault(name, set()).add(self._function(text))
        return {name: digest_of(sorted(found))[:12] for name, found in texts.items()}

    def files(self) -> dict[str, str]:
        """By module, a digest of each file that holds the kernel or a global that it reads."""
        digests = {}
        for namespace in (self._kernel.function.__globals__, *(found[1] for found in self.globals())):
            name = references.module_name(namespace)
            if name not in digests:
                with contextlib.suppress(OSError, KeyError, TypeError, SyntaxError, ValueError):
                    digests[name] = self._file(Path(namespace["__file__"]))[:12]
        return digests

    def config_list(self, tuner: Tuner) -> str:
        return digest_of(sorted(self.names(configs.by_identity(tuner.policy.owner.configs))))[:12]


class FormerDigests(Digests):
    """Those of the first release, which went by the raw text."""

    marks: Mapping[str, int] = {}

    def fingerprint(self) -> former.Fingerprint:
        return self._kernel.fingerprint.former

    def _function(self, text: str) -> str:
        return text

    def _file(self, path: Path) -> str:
        return digest_of(path.read_text("latin-1"))

    def names(self, named: Mapping[str, configs.Config]) -> list[str]:
        return list(configs.former_names(named).values())


def digests_for(recorded: Mapping[str, Any]) -> type[Digests]:
    """The kind that a recorded kernel has. Raises `Unusable`."""
    for kind in (Digests, FormerDigests):
        if recorded.get("digests") == kind.marks.get("digests"):
            return kind
    raise Unusable(f"its digests are of kind {recorded['digests']!r}, which only a newer cachetune reads")
