"""Makes a recorded call again, on made-up inputs and on the current device."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cachetune._triton import access, frontend
from cachetune._triton.fingerprint import describe
from cachetune.core import ConfigFailure, FailureKind
from cachetune.runner.ranks import declared
from cachetune.runtime import arguments
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.gpu import allocate_scratch_with_torch
from cachetune.runtime.call import Call, is_option
from cachetune.tools.manifest import references
from cachetune.tools.manifest.inputs import Inputs
from cachetune.tools.manifest.manifest import Line, Unusable
from cachetune.tools.manifest.replay import Replay
from cachetune.tuning.problem import Problem
from cachetune.tuning.tuner import Tuner

Factory = Callable[[str, dict[str, Any]], Mapping[str, Any] | None]


def factory(folders: Sequence[str], inputs: str | None) -> Factory | None:
    """The user's function for inputs."""
    if inputs is None:
        return None
    home, _, name = inputs.rpartition(":")
    if not (home and name):
        raise ValueError(f"--inputs must be MODULE:FUNCTION or FILE.py:FUNCTION, not {inputs!r}")
    script = {"module": references.SCRIPT, "file": os.path.abspath(home)}
    place = script if home.endswith(".py") else {"module": home}
    try:
        found = references.Resolver(folders)({**place, "attribute": name})
    except Unusable as error:
        raise ValueError(f"--inputs: {error}") from None
    if not callable(found):
        raise ValueError(f"--inputs: {inputs} is not a function")
    return found


class _Grids:
    """The recorded grids, in place of the caller's function."""

    def __init__(self, line: Line, replay: Replay) -> None:
        self._grids = []
        for config in line.fields["configs"]:
            values = replay.decoder.named({**config["options"], **config["values"]})
            texts = {name: describe(v) for name, v in values.items() if not any(arguments.pointers_in(v))}
            self._grids.append((texts, config.get("grid")))

    def __call__(self, values: Mapping[str, Any]) -> Any:
        for texts, grid in self._grids:
            if all(describe(values[name]) == text for name, text in texts.items() if name in values):
                if grid is None:
                    reason = "its grid was over the device's limit when it was recorded"
                    raise ConfigFailure(FailureKind.GRID, reason)
                return grid
        raise Unusable("its configs here are not those whose grids were recorded: record on this kind of GPU")


def _grid(line: Line, replay: Replay) -> Any:
    if not line.fields.get("fixed_grid"):
        return _Grids(line, replay)
    if (grid := line.fields["configs"][0].get("grid")) is None:
        raise Unusable("it was declared without a grid")
    return tuple(grid)


def _read_arguments(problem: Problem) -> set[str]:
    read: set[str] = set()
    for config in problem.candidates.values():
        with contextlib.suppress(ConfigFailure):
            variant = problem.batch().variant(config)
            if variant.kernel.compilable:
                read.update(frontend.lower(variant).access.reads)
            else:
                read.update(access.everything(variant.signature, indirect=False).reads)
    return read


@dataclasses.dataclass(frozen=True)
class MadeUp:
    tuner: Tuner
    problem: Problem
    blank: Collection[str]
    """The arguments whose integers are zeros, for want of better."""

    def require_integers(self) -> None:
        """Before it is timed. Raises `Unusable`."""
        unknown = sorted(_read_arguments(self.problem).intersection(self.blank)) if self.blank else []
        if unknown:
            raise Unusable(
                f"it reads integers from {', '.join(unknown)}, which may be indices: "
                "record with --record-contents, or give --inputs"
            )


class Calls:
    """A kernel that has been `edited` since the recording is refused, unless that is expected."""

    def __init__(self, folders: Sequence[str], inputs: str | None, *, edited: bool = False) -> None:
        allocate_scratch_with_torch()
        self.replay, self._factory, self._edited = Replay(folders), factory(folders, inputs), edited

    def _tuner(self, line: Line) -> Tuner:
        if self._edited:
            tuner = self.replay.tuner_today(line)
        else:
            with self.replay.kernel(line).restored():  # only to refuse a change: these are today's globals
                tuner = self.replay.kernel(line).tuner
        if tuner is None:
            raise Unusable("its function can be imported, but not its tuner")
        if not declared(tuner.kernel).ranks.alone:
            raise Unusable("it talks to other ranks, so it is tuned within its program")
        return tuner

    def make_up(self, line: Line) -> MadeUp:
        """Raises `Unusable`."""
        tuner = self._tuner(line)
        inputs = Inputs(selection.select(tuner.kernel, tuner.launcher.loaded().settings.backend).device)
        given = dataclasses.replace(self.replay.decoder, tensor=inputs.make).named(line.fields["arguments"])
        supplied = (self._factory and self._factory(tuner.kernel.name, dict(given))) or {}
        for name in supplied:
            if name not in given:
                raise Unusable(f"--inputs gave {name!r}, which is no argument of this call")
        for name in given:
            if name not in tuner.kernel.parameters and not is_option(name):
                raise Unusable(f"it no longer has the argument {name!r}; record a new manifest")
        zeroed = set(inputs.blank)  # tensors hash by identity
        own = {name: value for name, value in given.items() if name not in supplied}
        blank = [name for name, value in own.items() if zeroed.intersection(arguments.tensors_in(value))]
        call = Call({**given, **supplied}, line.fields["positional"], _grid(line, self.replay))
        return MadeUp(tuner, tuner.problem(call), blank)
