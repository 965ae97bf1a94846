"""Tells the versions of a kernel apart: by their source, and by the Triton that they were made with."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from cachetune.core import Key, Tuning

SHOWN_LENGTH = 8


def source_of(key: Key) -> str:
    return key.parts.get("source", "")


def triton_of(key: Key) -> str:
    """The release, such as `3.6.0`."""
    return key.parts.get("toolchain", "").removeprefix("triton ").partition(" ")[0]


class History:
    """On each GPU, the source of a kernel's latest search supersedes its other sources.

    The first release noted no modules, so its tunings cannot be told from a namesake's, and all stand.
    """

    def __init__(self, tunings: Iterable[Tuning]) -> None:
        by_age = sorted(tunings, key=lambda tuning: tuning.created)
        self._latest = {self._line_of(tuning): source_of(tuning.key) for tuning in by_age}
        versions = [((each.key.kernel, source_of(each.key)), self.supersedes(each)) for each in by_age]
        standing = {version for version, superseded in versions if not superseded}
        self._superseded = {version for version, _ in versions} - standing

    @staticmethod
    def _line_of(tuning: Tuning) -> tuple[str, str | None]:
        return tuning.name, tuning.key.parts.get("gpu")

    def supersedes(self, tuning: Tuning) -> bool:
        return bool(tuning.name) and self._latest[self._line_of(tuning)] != source_of(tuning.key)

    def is_superseded(self, key: Key) -> bool:
        """Whether its source is, on every GPU. It may be a binary's key."""
        return (key.kernel, source_of(key)) in self._superseded

    def facts(self, key: Key) -> dict[str, str | bool]:
        source = source_of(key)[:SHOWN_LENGTH]
        return {"source": source, "triton": triton_of(key), "superseded": self.is_superseded(key)}


def label(facts: Mapping[str, object]) -> str:
    return f"{facts['source']}, triton {facts['triton']}" + " (superseded)" * bool(facts["superseded"])


@dataclasses.dataclass(frozen=True)
class Versions:
    """A choice of versions. Without any condition it takes all."""

    sources: Collection[str] = ()
    """Starts of digests."""
    tritons: Collection[str] = ()
    """Releases, such as `3.6` or `3.6.0`."""
    superseded: bool | None = None
    history: History = dataclasses.field(default_factory=lambda: History(()))

    def __bool__(self) -> bool:
        return bool(self.sources or self.tritons) or self.superseded is not None

    def takes(self, key: Key) -> bool:
        release = triton_of(key)
        if self.sources and not source_of(key).startswith(tuple(self.sources)):
            return False
        if self.tritons and not any(
            f"{release}.".startswith((f"{each}.", f"{each}+")) for each in self.tritons
        ):
            return False
        return self.superseded in (None, self.history.is_superseded(key))


ALL = Versions()
