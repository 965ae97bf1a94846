"""Starts the compiles that a call will need, before the call is made."""

from collections.abc import Mapping

from cachetune._triton import hooks
from cachetune.compiler import feed
from cachetune.compiler.builds import Build
from cachetune.compiler.compiles import ForSearch
from cachetune.compiler.schedule import Priority
from cachetune.core import Tuning, events
from cachetune.runner.candidate import Candidate
from cachetune.runtime.binder import variant_slot
from cachetune.runtime.configs import Config
from cachetune.runtime.dry_runs import DryRun
from cachetune.tuning import lookup, progress, stand_ins
from cachetune.tuning.lineup import Lineup
from cachetune.tuning.problem import Choice, Problem


def _compile_for_sure(problem: Problem, wanted: Mapping[str, Config]) -> None:
    for build in problem.batch().start(wanted, Priority.AHEAD).values():
        if isinstance(build, Build):
            build.detach()


def _compile_for_search(problem: Problem, known: Tuning | None, run: DryRun | None) -> None:
    """Only a key's first call searches. A later one with other binaries needs the winner's alone."""
    lineup, digest = Lineup(problem, known), problem.key.digest

    def start(batch: list[Candidate], priority: Priority) -> None:
        lineup.compile(batch, priority)
        for rank, candidate in enumerate(batch):
            if candidate.build is not None:
                candidate.build.detach(ForSearch(digest, candidate.name), priority, rank)

    opening, later = lineup.opening(), lineup.likely_later()
    if run is None or run.is_new(digest):
        events.emit(events.SearchExpected(digest))
        start(opening, Priority.AHEAD)
        start(later, Priority.SPECULATIVE)
    else:
        start(opening + later, Priority.SPECULATIVE)


def _is_new(problem: Problem, run: DryRun) -> bool:
    """Whether no call so far has had this key and these binaries."""
    binder = problem.launcher.binder
    resolved = binder.preview(problem.call, next(iter(problem.candidates.values())))
    slot = variant_slot(binder.specialize(problem.backend.target, resolved.values), resolved)
    return run.is_new((problem.launcher, problem.key.digest, problem.list_digest, problem.call.warmup, slot))


def compile_for(problem: Problem, run: DryRun) -> None:
    """Start what a dry run's call would compile, in `modes.decide` and in the launch after it."""
    if (problem.call.warmup or stand_ins.has_work(problem)) and _is_new(problem, run):
        compile_for_key(problem, run)


def compile_for_key(problem: Problem, run: DryRun | None = None) -> None:
    """Without a dry run, the problem is that of a call which is yet to come, and need have no grid."""
    if problem.settings.strict or hooks.needs_own_compiler():
        return
    if problem.call.warmup or len(problem.candidates) == 1:
        _compile_for_sure(problem, problem.candidates)
        return
    choice, known = lookup.look_up(problem)
    if choice is None and problem.may_search:
        _compile_for_search(problem, known, run)
        return
    name = stand_ins.name_for(problem, quickest=False) if choice is None else choice.name
    _compile_for_sure(problem, {name: problem.candidates[name]})


def withdraw(problem: Problem, choice: Choice) -> None:
    """Unless the choice is for now only, nothing else need be compiled for its key."""
    if choice.retry is None:
        feed.withdraw(problem.key.digest, choice.name)
        progress.expect_no_search(problem.key.digest)
