"""Searches a manifest's calls on the current device, on made-up inputs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from cachetune._triton.assumptions import relaxed
from cachetune._triton.kernel import Variant
from cachetune.compiler.schedule import Priority
from cachetune.core import Binary, ConfigFailure, Failure, FailureKind, Tuning, log, settings
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend
from cachetune.store import open_store
from cachetune.tools.manifest.calls import Calls
from cachetune.tools.manifest.manifest import TUNED, Line, Unusable
from cachetune.tools.manifest.report import Report
from cachetune.tools.manifest.work import Outcome
from cachetune.tuning import lookup, modes
from cachetune.tuning.problem import Choice, Problem, Source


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
    force: bool = False
    """Search again what is stored, also after an edit."""

    def start(self) -> Callable[[list[Line]], list[Outcome]]:
        searcher = Searcher(self)
        return lambda group: list(searcher.search(group))

    def labels(self, group: list[Line]) -> list[str]:
        return [line.label for line in group]

    def kernels(self, group: list[Line]) -> tuple[str, ...]:
        return (group[0].fields["name"],)


def _outcome(backend: Backend, config: str, variant: Variant) -> Binary | Failure:
    build = backend.submit(variant, config, settings.current(), Priority.NORMAL)
    build.report()
    return build.wait()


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
        self._calls = Calls(plan.folders, plan.inputs, edited=plan.force)
        self._replay, self._force = self._calls.replay, plan.force
        self._forced: set[object] = set()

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
        made = self._calls.make_up(line)
        tuner, problem = made.tuner, made.problem
        has_choice = len(problem.candidates) > 1 or callable(problem.verify)
        is_forced = self._force and has_choice and problem.key not in self._forced
        if self._force:  # a key's later calls are to find the new search, and nothing else
            problem = dataclasses.replace(problem, settings=dataclasses.replace(problem.settings, tables=()))
        known = None if is_forced else lookup.look_up(problem).choice
        if known is None and has_choice:
            made.require_integers()
        if is_forced:
            self._forced.add(problem.key)
        choice = modes.search_afresh(problem) if is_forced else known or modes.decide(problem)
        if choice is None or choice.source is Source.STAND_IN:
            raise Unusable("its grid is empty" if choice is None else "it cannot be timed; see the warning")
        tuner.adopt(problem, choice)
        with contextlib.suppress(ConfigFailure):  # this call may need another binary than the key's first
            loaded = problem.runner().load(choice.name, choice.config).loaded
            for record in choice.on_launch:
                record(loaded.binary)
            if choice.source is Source.TABLE:
                problem.store.keep(loaded.binary)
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
