"""The calls of several manifests, each with the arguments that its general binaries leave open."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cachetune.tools.manifest import manifest, varying
from cachetune.tools.manifest.manifest import Line, Unusable

if TYPE_CHECKING:  # it loads Triton, which a manifest that cannot be read need not wait for
    from cachetune.tools.manifest.replay import Replay


def _names_an_argument(pattern: str, line: Line, replay: "Replay") -> bool:
    names = [] if line.fault is not None else varying.named(pattern, line.fields)
    try:
        return any(varying.parameter_of(name) in replay.kernel(line).kernel.runtime_names for name in names)
    except Unusable:  # that is reported with the line
        return True


class Workload:
    """Files are read anew by each iteration, so that memory does not follow their size. Pipes are kept.

    `vary` names arguments to leave open. So are those that varied, unless it is `exact`.
    """

    def __init__(self, paths: Sequence[str], vary: Sequence[str] = (), *, exact: bool = False) -> None:
        self._paths, self._vary, self._exact = paths, vary, exact
        self._piped = {path: list(manifest.read(path)) for path in paths if not os.path.isfile(path)}
        self._variation = varying.Variation()
        self.calls = self.configs = 0
        for line in self._lines():
            self.calls += 1
            if line.fault is None:
                self.configs += len(line.fields["configs"])
                self._variation.add(line.fields)

    def _lines(self) -> Iterator[Line]:
        for path in self._paths:
            yield from self._piped[path] if path in self._piped else manifest.read(path)

    def check_names(self, replay: "Replay") -> None:
        """Raises `ValueError` for one of `vary` that names no integer or pointer. It imports kernels."""
        for pattern in self._vary:
            if not any(_names_an_argument(pattern, line, replay) for line in self._lines()):
                raise ValueError(
                    f"--vary {pattern!r} names no run-time integer or pointer of a recorded kernel. "
                    "It takes ARGUMENT or KERNEL.ARGUMENT, and a constexpr cannot vary"
                )

    def __iter__(self) -> Iterator[Line]:
        for line in self._lines():
            if line.fault is not None:
                yield line
                continue
            named = {name for pattern in self._vary for name in varying.named(pattern, line.fields)}
            varied = () if self._exact else self._variation.varied(line.fields["kernel"])
            yield dataclasses.replace(line, general=tuple(sorted(named.union(varied))), named=bool(named))
