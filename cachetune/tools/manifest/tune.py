"""Searches a manifest's calls on the current device, on made-up inputs."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachetune._triton import access, frontend
from cachetune._triton.assumptions import relaxed
from cachetune._triton.fingerprint import describe
from cachetune._triton.kernel import Variant
from cachetune.compiler.schedule import Priority
from cachetune.core import Binary, ConfigFailure, Failure, FailureKind, Tuning, log, settings
from cachetune.runner.ranks import declared
from cachetune.runtime import arguments
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.backends.gpu import allocate_scratch_with_torch
from cachetune.runtime.call import Call
from cachetune.store import open_store
from cachetune.tools.manifest import references
from cachetune.tools.manifest.inputs import Inputs
from cachetune.tools.manifest.manifest import TUNED, Line, Unusable
from cachetune.tools.manifest.replay import Replay
from cachetune.tools.manifest.report import Report
from cachetune.tuning import lookup, modes
from cachetune.tuning.problem import Choice, Problem, Source
from cachetune.tuning.tuner import Tuner

Factory = Callable[[str, dict[str, Any]], Mapping[str, Any] | None]

ATTEMPTS = 3
"""A search notes the config that ended its process, and the next attempt leaves that one out."""


def _refuse_if_spoiled(tuning: Tuning) -> None:
    """A config that fails in the same way on every run must not fail every build."""
    left_out = {trial.failure.kind for trial in tuning.trials if trial.failure is not None}
    if tuning.noisy or FailureKind.SUSPECT in left_out or any(kind.external for kind in left_out):
        raise Unusable("its winner is provisional: the timings were noisy, or a config was left out")
    name = tuning.key.kernel
    log.once((name, "provisional"), f"{name}: a config failed, and a later start will try it again")


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where a worker finds the kernels, and the user's function for inputs."""

    folders: Sequence[str]
    inputs: str | None = None

    def factory(self) -> Factory | None:
        if self.inputs is None:
            return None
        home, _, name = self.inputs.rpartition(":")
        if not (home and name):
            raise ValueError(f"--inputs must be MODULE:FUNCTION or FILE.py:FUNCTION, not {self.inputs!r}")
        script = {"module": references.SCRIPT, "file": os.path.abspath(home)}
        place = script if home.endswith(".py") else {"module": home}
        try:
            found = references.Resolver(self.folders)({**place, "attribute": name})
        except Unusable as error:
            raise ValueError(f"--inputs: {error}") from None
        if not callable(found):
            raise ValueError(f"--inputs: {self.inputs} is not a function")
        return found


@dataclasses.dataclass(frozen=True)
class Outcome:
    label: str
    status: str
    """`tuned`, `stored`, `unsearched` or `skipped`."""
    reason: str = ""
    spoils_worker: bool = False
    """An error was raised, after which the process's GPU may be unusable."""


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


def _check_integers(problem: Problem, inputs: Inputs, supplied: Iterable[str]) -> None:
    made_up = {name: value for name, value in problem.call.given.items() if name not in supplied}
    zeroed = set(inputs.blank)  # tensors hash by identity
    blank = [name for name, value in made_up.items() if zeroed.intersection(arguments.tensors_in(value))]
    unknown = sorted(_read_arguments(problem).intersection(blank)) if blank else []
    if unknown:
        raise Unusable(
            f"it reads integers from {', '.join(unknown)}, which may be indices: "
            "record with --record-contents, or give --inputs"
        )


def _outcome(backend: Backend, config: str, variant: Variant) -> Binary | Failure:
    build = backend.submit(variant, config, settings.current(), Priority.NORMAL)
    build.report()
    assert build.outcome is not None
    return build.outcome


def _build(backend: Backend, line: Line, variants: Iterable[tuple[str, Variant | Failure]]) -> list[Binary]:
    """With those that are too large. Raises `Unusable` if none can run, unless the line is optional."""
    binaries, failures = [], []
    for config, variant in variants:
        outcome = variant if isinstance(variant, Failure) else _outcome(backend, config, variant)
        if isinstance(outcome, Binary):
            binaries.append(outcome)
        failure = outcome.failure if isinstance(outcome, Binary) else outcome
        if failure is not None:
            failures.append((config, failure))
    if all(binary.failure for binary in binaries):
        config, failure = failures[0]
        which = f" for any {', '.join(line.general)}" if line.general else ""
        reason = f"[{config}] cannot run{which}: {failure.summary}"
        if not line.optional:
            raise Unusable(reason)
        log.once((line.label, reason), log.printable(f"{line.label}: {reason}"))
    return binaries


class Searcher:
    """Use it in `tune` mode."""

    def __init__(self, plan: Plan) -> None:
        allocate_scratch_with_torch()
        self._replay, self._factory = Replay(plan.folders), plan.factory()

    def _tuner(self, line: Line) -> Tuner:
        recorded = self._replay.kernel(line)
        with recorded.restored():  # only to refuse a changed kernel: the search is for this machine's globals
            if recorded.tuner is None:
                raise Unusable("its function can be imported, but not its tuner")
        if not declared(recorded.kernel).ranks.alone:
            raise Unusable("it talks to other ranks, so it is tuned within its program")
        return recorded.tuner

    def _build_as_recorded(self, line: Line) -> str:
        """A plain or a pinned call, like a warmup, has nothing to search, and needs no inputs."""
        kernel = self._replay.kernel(line).kernel
        backend = selection.select(kernel, settings.current().backend)
        for form in self._replay.forms(line) if kernel.compilable else ():
            with contextlib.closing(self._replay.variants(form, backend.target)) as variants:
                for binary in _build(backend, form, variants):
                    open_store().keep(binary)
        return "unsearched"

    def _build_general(self, line: Line, problem: Problem, choice: Choice) -> None:
        for form in self._replay.forms(line)[1:]:
            exact = problem.batch().variant(choice.config)
            _build(problem.backend, form, [(choice.name, relaxed(exact, form.general))])

    def _search(self, line: Line) -> str:
        tuner = self._tuner(line)
        inputs = Inputs(selection.select(tuner.kernel, tuner.launcher.loaded().settings.backend).device)
        given = dataclasses.replace(self._replay.decoder, tensor=inputs.make).named(line.fields["arguments"])
        supplied = (self._factory and self._factory(tuner.kernel.name, dict(given))) or {}
        for name in supplied:
            if name not in given:
                raise Unusable(f"--inputs gave {name!r}, which is no argument of this call")
        call = Call({**given, **supplied}, line.fields["positional"], _grid(line, self._replay))
        problem = tuner.problem(call)
        known = lookup.look_up(problem).choice
        if known is None and (len(problem.candidates) > 1 or callable(problem.verify)):
            _check_integers(problem, inputs, supplied)
        choice = known or modes.decide(problem)
        if choice is None or choice.source is Source.STAND_IN:
            raise Unusable("its grid is empty" if choice is None else "it cannot be timed; see the warning")
        tuner.adopt(problem, choice)
        for record in choice.on_launch:
            record()
        with contextlib.suppress(ConfigFailure):  # this call may need another binary than the key's first
            problem.runner().load(choice.name, choice.config)
            self._build_general(line, problem, choice)
        if choice.tuning is not None and choice.tuning.provisional:
            _refuse_if_spoiled(choice.tuning)
        searched = choice.source is Source.SEARCH
        if searched and problem.store.get_tuning(problem.key) is None:
            raise Unusable(f"its winner could not be written to {problem.store.local.label}")
        return "tuned" if searched or choice.on_launch else "stored"

    def search(self, lines: Iterable[Line]) -> Iterator[Outcome]:
        for line in lines:
            try:
                status = self._search(line) if line.kind == TUNED else self._build_as_recorded(line)
                yield Outcome(line.label, status)
            except Unusable as error:
                yield Outcome(line.label, "skipped", str(error))
            except Exception as error:  # from the user's hooks or factory, or from the device
                yield Outcome(line.label, "skipped", f"{type(error).__name__}: {error}", spoils_worker=True)


def by_key(lines: Iterable[Line], report: Report) -> list[list[Line]]:
    """Calls that share a winner stay together, so that one GPU races them. The longest lists come first."""
    groups: dict[str, list[Line]] = {}
    for line in lines:
        if line.fault is None:
            groups.setdefault(line.fields["key"], []).append(line)
        else:
            tally([Outcome(line.label, "skipped", line.fault)], report)
    return sorted(groups.values(), key=lambda group: -len(group[0].fields["configs"]))


def tally(outcomes: Iterable[Outcome], report: Report) -> None:
    for outcome in outcomes:
        report.counts.update(["calls", outcome.status])
        report.advance(1)
        if outcome.status == "skipped":
            report.problem(outcome.label, outcome.reason)
