"""A kernel's stored configs, and the words that pick one of them."""

import dataclasses
from collections.abc import Iterator, Sequence

from cachetune.core import Binary, CachetuneError, Failure, Trial, Tuning
from cachetune.core.keys import digest_of, distinctions, with_distinction
from cachetune.store import Store, manage
from cachetune.store.versions import History

ID_LENGTH = 10
_SHORTEST_ID = 4
_NAMED_IN_ERRORS = 4


@dataclasses.dataclass
class StoredConfig:
    """One binary, or a config whose binary the store lacks, with the searches that it was in."""

    id: str
    kernel: str
    config: str
    version: dict[str, str | bool]
    binary: Binary | None = None
    searches: list[tuple[Tuning, Trial]] = dataclasses.field(default_factory=list)
    variant: str = ""
    """What tells it from other binaries of its config and target."""

    @property
    def target(self) -> str | None:
        return self.binary.key.parts.get("target") if self.binary else None

    @property
    def wins(self) -> int:
        return sum(trial.config == tuning.winner for tuning, trial in self.searches)

    @property
    def failure(self) -> Failure | None:
        """Why it cannot run, unless it ran in some search."""
        if self.binary and self.binary.failure:
            return self.binary.failure
        failures = [trial.failure for _, trial in self.searches]
        return failures[0] if failures and all(failures) else None


def entries(store: Store, kernel: str) -> list[StoredConfig]:
    """Those of the kernels that fit this shell pattern, winners first. Raises `CachetuneError` if none."""
    records = [listed.record for listed in manage.list_entries(store, [kernel])]
    binaries = [record for record in records if isinstance(record, Binary)]
    tunings = [record for record in records if isinstance(record, Tuning)]
    version_of = History(tunings).facts
    found = {
        b.key.digest: StoredConfig(b.key.digest, b.key.kernel, b.config, version_of(b.key), b)
        for b in binaries
    }
    shown = {e.binary.key: (e.kernel, e.target, e.config) for e in found.values() if e.binary}
    for key, text in distinctions(shown).items():
        found[key.digest].variant = text
    for tuning in tunings:
        for trial in tuning.trials:
            name = trial.binary or digest_of([tuning.key.family, trial.config])
            entry = found.setdefault(
                name, StoredConfig(name, tuning.key.kernel, trial.config, version_of(tuning.key))
            )
            entry.searches.append((tuning, trial))
    if not found:
        raise CachetuneError(f"no kernel in {store.local.label} fits {kernel!r}; `cachetune ls` lists them")
    return sorted(
        found.values(),
        key=lambda e: (e.kernel, e.version["superseded"], -e.wins, len(e.config), e.config, e.id),
    )


def _terms(text: str) -> set[str]:
    return {term.strip() for term in text.split(",")} - {""}


def _descriptions(entry: StoredConfig) -> Iterator[set[str]]:
    """The terms that hold for the entry by itself, and then in each search."""
    version = entry.version
    own = _terms(entry.config) | {f"source={version['source']}", f"triton={version['triton']}"}
    own.add("superseded" if version["superseded"] else "latest")
    if entry.binary:
        for part in ("target", "constants", "options"):
            own |= _terms(entry.binary.key.parts.get(part, ""))
        own |= _terms(entry.variant)
    yield own
    for tuning, trial in entry.searches:
        values = ",".join(f"{name}={value}" for name, value in tuning.key.values.items())
        won = {"winner"} if trial.config == tuning.winner else set()
        yield own | _terms(trial.config) | _terms(values) | won


def select(candidates: Sequence[StoredConfig], selector: str) -> StoredConfig:
    """The one entry that an id's start names, or a list of `NAME=VALUE`, `winner`, `latest` and a target."""
    terms = _terms(selector)
    fitting = [
        entry
        for entry in candidates
        if (len(selector) >= _SHORTEST_ID and entry.id.startswith(selector))
        or any(terms <= description for description in _descriptions(entry))
    ]
    fitting = [entry for entry in fitting if _terms(entry.config) == terms] or fitting
    if not fitting:
        raise CachetuneError(f"no stored config fits {selector!r}; leave it out to list them all")
    if len(fitting) > 1:
        shown = fitting[:_NAMED_IN_ERRORS]
        named = "; ".join(f"{e.id[:ID_LENGTH]} ({with_distinction(e.config, e.variant)})" for e in shown)
        more = "; ..." if len(fitting) > _NAMED_IN_ERRORS else ""
        found = f"{len(fitting)} stored configs fit {selector or fitting[0].kernel!r}"
        raise CachetuneError(f"{found}. Add a NAME=VALUE or give an id: {named}{more}")
    return fitting[0]
