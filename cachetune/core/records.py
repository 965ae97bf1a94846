"""The plain, frozen records that cross between compiler, race and store.

The store reads them by their fields' types, so annotations here must not be postponed or quoted.
"""

import dataclasses
import enum
import json
import zlib
from collections.abc import Mapping
from typing import Any

from cachetune.core.keys import Key

MAX_STAGES_BYTES = 2**30
STRIKES = 3
"""A doubtful failure is the config's own once this many starts have seen it."""
AS_CALLED = "as called"
"""The config of a plain kernel's binaries."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What a binary is compiled for."""

    backend: str
    arch: int | str
    warp_size: int = 32

    @property
    def name(self) -> str:
        """`sm_90`, `gfx942` and so on."""
        return f"sm_{self.arch}" if self.backend == "cuda" else str(self.arch)


class FailureKind(str, enum.Enum):
    """Where a config failed. Stores and listings hold the value."""

    FRONT_END = "front_end"
    COMPILE = "compile"
    COMPILER_CRASH = "compiler_crash"
    COMPILER_TIMEOUT = "compiler_timeout"
    LOST = "lost"  # a cluster's node did not deliver the binary
    MACHINE = "machine"  # it ran short of files, room or processes, or the compile was cancelled
    RESOURCES = "resources"
    GRID = "grid"
    LAUNCH = "launch"
    CRASH = "crash"
    HANG = "hang"
    SUSPECT = "suspect"  # a process ended during its first launch
    MISMATCH = "mismatch"

    def __str__(self) -> str:
        return self.value

    @property
    def transient(self) -> bool:
        """It holds for one call's sizes only, so it is not remembered against the config."""
        return self is FailureKind.GRID

    @property
    def external(self) -> bool:
        """The config cannot have been the cause, however often this happens."""
        return self in (FailureKind.LOST, FailureKind.MACHINE)

    @property
    def accidental(self) -> bool:
        """The compile did not get to its end, so nothing is known about the config."""
        return self.external or self in (FailureKind.COMPILER_CRASH, FailureKind.COMPILER_TIMEOUT)

    @property
    def fatal(self) -> bool:
        """A launch cost some process its device or its life."""
        return self in (FailureKind.CRASH, FailureKind.HANG, FailureKind.SUSPECT)

    @property
    def doubtful(self) -> bool:
        """The machine or the caller's data may have been the cause."""
        return self.accidental or self.fatal or self is FailureKind.LAUNCH

    @property
    def dangerous(self) -> bool:
        """The config may give a wrong result or take the GPU down, so it must not stand in."""
        return self.fatal or self is FailureKind.MISMATCH


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a config cannot be used."""

    kind: FailureKind
    reason: str

    @property
    def summary(self) -> str:
        """The reason's last line, which is where a compile error gives its cause."""
        return self.reason.strip().rpartition("\n")[2]


class ConfigFailure(Exception):
    """Carries a `Failure` out of the step that found it."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(kind, reason)
        self.failure = Failure(kind, reason)

    @classmethod
    def of(cls, failure: Failure) -> "ConfigFailure":
        return cls(failure.kind, failure.reason)

    def __str__(self) -> str:
        return self.failure.reason


@dataclasses.dataclass(frozen=True)
class Access:
    """Which parameters' memory a kernel may read and write."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    indirect: bool = False
    """It also writes through addresses that belong to no argument."""
    steering: tuple[str, ...] | None = None
    """Those whose contents may decide an address, a mask or a branch. `None` if that is not known."""


@dataclasses.dataclass(frozen=True)
class Binary:
    """One compiled variant of a kernel."""

    key: Key
    config: str
    """Identity of the config that it was first built for, as in `Trial.config`."""
    metadata: Mapping[str, Any]
    """Triton's metadata, as JSON values: `name`, `shared`, `num_warps`, every option and more."""
    code: bytes
    """The cubin or hsaco. Empty when `failure` is set."""
    access: Access
    compile_ms: float
    failure: Failure | None = None
    """Set when the variant needs more shared memory than any device of its target has."""
    kept: bool = False
    """Set by `Store.keep`."""

    @property
    def plain(self) -> bool:
        """It was first built for a kernel with no tuner."""
        return self.config == AS_CALLED

    @property
    def needs_no_winner(self) -> bool:
        """It is launched without a search, so a bundle of winners must have it too."""
        return self.plain or self.kept


@dataclasses.dataclass(frozen=True)
class Trial:
    """What became of one config in a search: its times in milliseconds, or its failure."""

    config: str
    """The config's identity, which is also how it is shown."""
    params: Mapping[str, Any]
    """Its kwargs and launch options, as JSON values."""
    ms: float | None = None
    low_ms: float | None = None
    """20th percentile."""
    high_ms: float | None = None
    """80th percentile."""
    samples: int = 0
    failure: Failure | None = None
    verified: bool = False
    reference: str | None = None
    """Digest of the `verify` function that passed or rejected it, if one did."""
    binary: str | None = None
    """Digest of the binary's key."""
    compile_ms: float | None = None
    registers: int | None = None
    spills: int | None = None
    shared: int | None = None

    @property
    def rejected(self) -> bool:
        """The output check found its results wrong."""
        return self.failure is not None and self.failure.kind is FailureKind.MISMATCH


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Everything known about one winner key."""

    key: Key
    winner: str
    """The config that won last. A kernel's only config wins with a trial that has no times."""
    trials: tuple[Trial, ...]
    decisions: Mapping[str, str]
    """The winner of each list of candidates seen so far, by the list's digest."""
    created: float
    """Seconds since the epoch."""
    provisional: bool = False
    """The timings were noisy or a failure is in doubt, so a later start searches again."""
    compile_seconds: float = 0.0
    timing_seconds: float = 0.0
    times_hold: bool = False
    """If it is provisional, that is for its failures alone."""
    strikes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """For each config with a doubtful failure, how many starts have seen that failure."""
    limits: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Where a failure is doubtful: the search's time limits, by the kind of failure that passing one is."""
    extents: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Where a failure is doubtful: the sizes, integers and ranges of indices in the search's call."""
    name: str = ""
    """The kernel's qualified name. The first release noted none."""
    shapes: str = ""
    """A digest of the sizes in the call that was timed, which the key need not hold."""
    kernels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Of a sweep: the source of each kernel that its winner launched, by qualified name."""

    @property
    def noisy(self) -> bool:
        return self.provisional and not self.times_hold

    @property
    def winner_ms(self) -> float | None:
        return next((trial.ms for trial in self.trials if trial.config == self.winner), None)


@dataclasses.dataclass(frozen=True)
class Incidents:
    """Configs of one winner key that crashed the device, or were running when a process ended."""

    key: Key
    failures: Mapping[str, Failure]
    running: str | None = None
    convicted: tuple[str, ...] = ()
    """Those that have ended two processes."""
    extents: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """As in `Tuning`, for the latest call."""


@dataclasses.dataclass(frozen=True)
class TableChoice:
    """Notes for listings that a table chose a key's config. It is never taken for a winner."""

    key: Key
    config: str
    place: str
    """The table's file and line."""
    ms: float | None
    created: float = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Miss:
    """A kernel's latest look-up that found nothing usable."""

    key: Key
    reason: str
    """Empty until `why` asks, for a plain kernel that was then compiled."""
    created: float


def pack_stages(stages: Mapping[str, str]) -> bytes:
    """Compress a binary's intermediate stages (`ttir`, `ttgir`, `llir`, `ptx`, ...) for the store."""
    return zlib.compress(json.dumps(dict(stages)).encode(), 1)


def unpack_stages(packed: bytes) -> dict[str, str]:
    """The reverse of `pack_stages`. Raises `ValueError` for anything else."""
    try:
        stages = json.loads(zlib.decompressobj().decompress(packed, MAX_STAGES_BYTES))
    except (zlib.error, RecursionError) as error:
        raise ValueError(f"damaged stages: {error}") from None
    if not isinstance(stages, dict) or not all(isinstance(text, str) for text in stages.values()):
        raise ValueError("damaged stages: not a table of texts")
    return stages
