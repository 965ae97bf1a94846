"""A config that is left for a call, and what one search has learned of it so far."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

from cachetune._triton.loaded import usage
from cachetune.compiler.builds import Build
from cachetune.core import Binary, Failure, Trial
from cachetune.runner.race import Timing
from cachetune.runtime import arguments, configs
from cachetune.runtime.backends.base import Program
from cachetune.runtime.call import Call, Resolved


@dataclasses.dataclass(eq=False)
class Candidate:
    name: str
    config: configs.Config
    build: Build | None = None
    program: Program | None = None
    failure: Failure | None = None
    timing: Timing | None = None
    verified: bool = False
    has_run: bool = False
    supplied: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments with tensors that the config, a heuristic or a default gives, and not the caller."""

    @property
    def loaded(self) -> Program:
        assert self.program is not None
        return self.program

    def note_supplied(self, call: Call, resolved: Resolved) -> None:
        for name, value in resolved.values.items():
            # A preview gives the hook copies of the caller's descriptors.
            is_copy = self.config.pre_hook and name in call.given and arguments.has_descriptor(value)
            if value is not call.given.get(name) and not is_copy and list(arguments.pointers_in(value)):
                self.supplied[name] = value

    def likeness(self) -> Hashable:
        """Equal for loaded candidates that launch the same code in the same way."""
        binary = self.loaded.binary
        if not binary.code:
            return self.name
        launch = [binary.metadata.get(name) for name in ("shared", "num_warps", "num_ctas")]
        return binary.code, repr(launch), repr(self.config.kwargs), id(self.config.pre_hook)

    def trial(self, reference: str | None) -> Trial:
        """The record of it. `reference` names the function that its outputs were checked against."""
        fields: dict[str, Any] = {"failure": self.failure, "verified": self.verified, "reference": reference}
        timing = self.timing
        if self.failure is None and timing is not None and math.isfinite(timing.ms):
            low = timing.low_ms if math.isfinite(timing.low_ms) else timing.ms
            high = timing.high_ms if math.isfinite(timing.high_ms) else timing.ms
            fields.update(ms=timing.ms, low_ms=low, high_ms=high, samples=timing.samples)
        binary = None if self.build is None else self.build.outcome
        if isinstance(binary, Binary) and binary.metadata:  # the interpreter's have none
            shared = binary.metadata.get("shared")
            fields.update(binary=binary.key.digest, compile_ms=binary.compile_ms, shared=shared)
        if self.program is not None and self.program.compiled is not None:
            fields["registers"], fields["spills"] = usage(self.program.compiled)
        return Trial(self.name, configs.parameters(self.config), **fields)


def survivors(candidates: Iterable[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.failure is None]


def failures_of(candidates: Iterable[Candidate]) -> dict[str, Failure]:
    return {candidate.name: candidate.failure for candidate in candidates if candidate.failure is not None}
