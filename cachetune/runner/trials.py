"""Sets up trials: protects the arguments, takes the clock, and afterwards undoes it all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from cachetune.runner import declarations
from cachetune.runner import protection as arguments
from cachetune.runner.candidate import Entrant, Team, Trial, has_hooks
from cachetune.runner.isolated.runner import IsolatedArena
from cachetune.runner.runner import Arena, CannotTime
from cachetune.tuning.problem import Problem, TrialRules

__all__ = ["CannotTime", "Entrant", "Team", "bench", "open_arena"]


def _restores_the_rest(problem: Problem, rules: TrialRules, written: set[str]) -> bool:
    """Whether the user has seen to what a kernel writes through pointers that it loads.

    A tensor that the kernel itself writes, or that could be the table of pointers, is no sign of that.
    """
    named = {*rules.written, *rules.zeroed} - written
    tensors = [tensor for name in named for tensor in arguments.tensors_in(problem.call.given.get(name))]
    return rules.post_hook is not None or any(t.dtype not in (torch.int64, torch.uint64) for t in tensors)


def protect(problem: Problem, rules: TrialRules, entrants: Sequence[Entrant]) -> arguments.Protection:
    """Raises `CannotTime` if some write could not be undone."""
    given, backend = problem.call.given, problem.backend
    accesses = [entrant.program.binary.access for entrant in entrants if entrant.program is not None]
    written = {name for access in accesses for name in access.writes}
    read = {name for access in accesses for name in access.reads}
    supplied = {
        f"{name} #{number}": value
        for number, entrant in enumerate(entrants)
        for name, value in entrant.supplied.items()
        if name in written
    }
    given = {**given, **supplied}
    written |= supplied.keys()
    foreign = any(access.indirect for access in accesses) or any(
        not isinstance(pointer, torch.Tensor)
        for name in written & given.keys()
        for pointer in list(arguments.pointers_in(given[name])) or [given[name]]
        if pointer is not None
    )
    declaration = declarations.declared(problem.policy.kernel.jit)
    if foreign and not (
        declaration.repeatable or declaration.gather or _restores_the_rest(problem, rules, written)
    ):
        raise CannotTime(
            "it writes to memory that is no tensor argument's, so trials could not be undone. Name those "
            "tensors in restore_value, or call cachetune.declare(kernel, repeatable=True) if repeats "
            "do no harm"
        )
    # What a heuristic or a config supplies cannot be swapped for a copy.
    in_place = foreign or bool(supplied) or declaration.gather is not None
    written |= {*rules.written, *rules.zeroed}
    if in_place or has_hooks(problem, rules, entrants):
        written = read = set(given)  # a hook, or a loaded pointer, can lead to any of them
    protection = arguments.Protection(
        given, written=written, read=read, device=backend.device, allocate=backend.allocate, in_place=in_place
    )
    protection.values = {name: protection.values[name] for name in problem.call.given}
    return protection


@contextlib.contextmanager
def open_arena(problem: Problem, entrants: Sequence[Entrant], team: Team) -> Iterator[Arena]:
    """Afterwards the caller's tensors are as they were, and all memory is given back."""
    backend, rules = problem.backend, problem.policy.rules(problem.settings, on_gpu=problem.backend.steady)
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.on_stream(problem.call.stream))
        try:
            clock = stack.enter_context(backend.clock(take_turn=not team.shared))
            protection = protect(problem, rules, entrants)
        except MemoryError:
            team.highest([True])
            raise
        stack.callback(lambda: None if backend.stuck else backend.drain())
        stack.callback(lambda: protection.close(restore=not backend.stuck))
        if team.highest([False])[0]:
            raise MemoryError("another rank has no room")
        parts = (problem, rules, protection, clock, team)
        isolated = problem.settings.isolate
        yield stack.enter_context(contextlib.closing(IsolatedArena(*parts))) if isolated else Arena(*parts)
    team.highest([0.0])  # no rank may launch for real while another is still restoring


def bench(problem: Problem, entrant: Entrant) -> float:
    """Milliseconds for one loaded entrant, on protected arguments."""
    backend, rules = problem.backend, problem.policy.rules(problem.settings, on_gpu=problem.backend.steady)
    with (
        backend.on_stream(problem.call.stream),
        contextlib.closing(protect(problem, rules, [entrant])) as protection,
    ):
        return backend.bench(Trial(problem, rules, protection, entrant))
