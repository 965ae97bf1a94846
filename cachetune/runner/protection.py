"""Keeps trials from changing the caller's tensors.

Trials normally run on copies, so that neither an error nor Ctrl-C can leave the originals changed.
Where they have to run in place, the originals are backed up.
"""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from cachetune.core import CannotTime
from cachetune.runner import storages
from cachetune.runner.candidate import Candidate
from cachetune.runner.rules import Rules
from cachetune.runner.storages import Allocate, Span
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import Call


class _Reset(NamedTuple):
    """Bytes that trials write, and where their first contents are."""

    written: torch.Tensor
    pristine: torch.Tensor
    read: bool
    in_place: bool


def _can_be_copied(tensor: torch.Tensor) -> bool:
    """A copy would lose a subclass's behaviour, and cannot start between two elements."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return bool(ordinary and tensor.data_ptr() % tensor.element_size() == 0)


def _backup(original: torch.Tensor, allocate: Allocate) -> torch.Tensor:
    try:
        return allocate(len(original)).copy_(original)
    except MemoryError:
        try:
            return original.to("cpu", copy=True)
        except RuntimeError as error:
            raise MemoryError(f"no room for a backup of {len(original)} bytes") from error


class Protection:
    """`values` are the arguments for trials. `close` leaves the caller's as they were and frees every copy.

    Raises `MemoryError` if neither the device nor the host has room.
    """

    def __init__(
        self,
        values: dict[str, Any],
        backend: Backend,
        *,
        written: Collection[str],
        read: Collection[str],
        in_place: bool,
    ) -> None:
        self._resets: list[_Reset] = []
        copies: dict[Span, torch.Tensor] = {}
        found = [(name, tensor) for name, value in values.items() for tensor in arguments.tensors_in(value)]
        for span, originals in storages.spans_of(tensor for _, tensor in found).items():
            held = [(name, tensor) for name, tensor in found if span.holds(tensor.device, tensor.data_ptr())]
            if not any(name in written for name, _ in held):
                continue
            is_read = any(name in read for name, _ in held)
            movable = span.device == backend.device and all(_can_be_copied(tensor) for _, tensor in held)
            if movable and not in_place:
                with contextlib.suppress(MemoryError):
                    copies[span] = span.make_room(backend.allocate)
            for original in originals:
                if span in copies:
                    part = span.part(copies[span], original).copy_(original)
                    self._resets.append(_Reset(part, original, is_read, in_place=False))
                else:
                    backup = _backup(original, backend.allocate)
                    self._resets.append(_Reset(original, backup, is_read, in_place=True))
        self.values = storages.redirected(values, copies)

    def reset(self, *, everything: bool = False) -> None:
        """Put the original data back wherever a trial could read what another wrote."""
        for reset in self._resets:
            if everything or reset.read:
                reset.written.copy_(reset.pristine)

    def close(self, *, restore: bool = True) -> None:
        resets, self._resets, self.values = self._resets, [], {}
        for reset in resets:
            if restore and reset.in_place:
                reset.written.copy_(reset.pristine)


def _is_made_of_tensors(value: object) -> bool:
    pointers = list(arguments.pointers_in(value)) or [value]
    return all(pointer is None or isinstance(pointer, torch.Tensor) for pointer in pointers)


def _user_restores_the_rest(call: Call, rules: Rules, written: set[str]) -> bool:
    """Whether the user has seen to what a kernel writes through pointers that it loads.

    A tensor that the kernel itself writes, or that could be the table of pointers, is no sign of that.
    """
    named = {*rules.written, *rules.zeroed} - written
    tensors = [tensor for name in named for tensor in arguments.tensors_in(call.given.get(name))]
    return rules.post_hook is not None or any(t.dtype not in (torch.int64, torch.uint64) for t in tensors)


def protect(
    call: Call, backend: Backend, rules: Rules, candidates: Sequence[Candidate], *, hooked: bool
) -> Protection:
    """Protects what these loaded candidates write. Raises `CannotTime` if some write could not be undone."""
    accesses = [candidate.loaded.binary.access for candidate in candidates]
    written = {name for access in accesses for name in access.writes}
    read = {name for access in accesses for name in access.reads}
    supplied: dict[str, object] = {}
    for number, candidate in enumerate(candidates):
        supplied |= {f"{name} #{number}": v for name, v in candidate.supplied.items() if name in written}
    values = {**call.given, **supplied}
    written |= supplied.keys()
    tensors_only = all(_is_made_of_tensors(values[name]) for name in written & values.keys())
    foreign = not tensors_only or any(access.indirect for access in accesses)
    if foreign and not (rules.repeatable or _user_restores_the_rest(call, rules, written)):
        raise CannotTime(
            "it writes to memory that is no tensor argument's, so trials could not be undone. Name those "
            "tensors in restore_value, or call cachetune.declare(kernel, repeatable=True) if repeats "
            "do no harm"
        )
    # What a heuristic or a config supplies cannot be swapped for a copy.
    in_place = rules.in_place or foreign or bool(supplied)
    written |= {*rules.written, *rules.zeroed}
    if in_place or hooked:
        written = read = set(values)  # a hook, or a loaded pointer, can lead to any of them
    protection = Protection(values, backend, written=written, read=read, in_place=in_place)
    protection.values = {name: protection.values[name] for name in call.given}
    return protection
