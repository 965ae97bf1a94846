"""Keeps trials from changing the caller's tensors.

Trials normally run on copies, so that neither an error nor Ctrl-C can leave the originals changed.
Where they have to run in place, the originals are backed up.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cachetune.core import CannotTime
from cachetune.core.records import Access
from cachetune.runner import addresses, storages
from cachetune.runner.candidate import Candidate
from cachetune.runner.footprint import Footprint
from cachetune.runner.rules import Rules
from cachetune.runner.storages import Allocate, Span
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.call import Call


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to protect."""

    values: dict[str, Any]
    """The call's arguments, and the written ones that configs or heuristics supply."""
    written: set[str]
    read: set[str]
    steering: set[str]
    """If a trial found these changed by another, it could go out of bounds or hang."""
    in_place: bool

    def covers(self, other: "Plan") -> bool:
        named = self.written >= other.written and self.read >= other.read and self.steering >= other.steering
        return named and self.in_place >= other.in_place


def _steering(access: Access, given: Mapping[str, Any]) -> Collection[str]:
    """Where the IR has not said, any integers."""
    if access.steering is not None:
        return access.steering
    tensors = [(name, tensor) for name, value in given.items() for tensor in arguments.tensors_in(value)]
    return [name for name, tensor in tensors if not tensor.is_floating_point()]


def plan(call: Call, rules: Rules, candidates: Sequence[Candidate], *, hooked: bool) -> Plan:
    """For these loaded candidates. Raises `CannotTime` if they plainly write what cannot be put back."""
    accesses = [candidate.loaded.binary.access for candidate in candidates]
    written = {name for access in accesses for name in access.writes}
    read = {name for access in accesses for name in access.reads}
    supplied: dict[str, object] = {}
    for candidate in candidates:
        supplied |= {f"#{id(value)}": value for name, value in candidate.supplied.items() if name in written}
    values = {**call.given, **supplied}
    steering = {name for access in accesses for name in _steering(access, call.given)} | supplied.keys()
    strays = any(addresses.strays(each.loaded, {**call.given, **each.supplied}) for each in candidates)
    if strays and not (rules.repeatable or rules.written or rules.zeroed or rules.post_hook):
        raise CannotTime(addresses.ADVICE)
    # What a heuristic or a config supplies cannot be swapped for a copy.
    in_place = rules.in_place or strays or bool(supplied)
    if in_place or hooked:  # a hook, or a loaded pointer, can lead to any argument
        return Plan(values, set(values), set(values), steering, in_place)
    return Plan(values, written | {*rules.written, *rules.zeroed}, read, steering, in_place)


class _Storage(NamedTuple):
    footprint: Footprint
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

    def __init__(self, planned: Plan, call: Call, backend: Backend) -> None:
        self.plan = planned
        self.used = False
        """Set by whoever launches on `values`, or lets a hook have them."""
        self._storages: list[_Storage] = []
        copies: dict[Span, torch.Tensor] = {}
        found = [(name, t) for name, value in planned.values.items() for t in arguments.tensors_in(value)]
        for span, originals in storages.spans_of(tensor for _, tensor in found).items():
            held = [(name, tensor) for name, tensor in found if span.holds(tensor.device, tensor.data_ptr())]
            if not any(name in planned.written for name, _ in held):
                continue
            is_read = any(name in planned.read for name, _ in held)
            steers = any(name in planned.steering for name, _ in held)
            movable = span.device == backend.device and all(_can_be_copied(tensor) for _, tensor in held)
            if movable and not planned.in_place:
                with contextlib.suppress(MemoryError):
                    copies[span] = span.copy(originals, backend.allocate)
            for original in originals:
                if span in copies:
                    footprint = Footprint(span.part(copies[span], original), original, backend, steers)
                else:
                    footprint = Footprint(original, _backup(original, backend.allocate), backend, steers)
                self._storages.append(_Storage(footprint, is_read, in_place=span not in copies))
        self.values = storages.redirected(call.given, copies)

    def survey(self, *, steering: bool) -> None:
        """Learn what the trials so far have changed, in the storages that steer them or in the others."""
        for storage in self._storages:
            if storage.read and storage.footprint.thorough == steering:
                storage.footprint.survey()

    def reset(self) -> None:
        """Put the first data back where a trial could read what another wrote."""
        for storage in self._storages:
            if self.used and storage.read:
                storage.footprint.undo()

    def reset_all(self) -> None:
        for storage in self._storages:
            if self.used:
                storage.footprint.undo_all()
        self.used = False

    def close(self, *, restore: bool = True) -> None:
        """The whole of each storage goes back, since a trial may have written where no survey looked."""
        held, self._storages, self.values = self._storages, [], {}
        for storage in held:
            if restore and self.used and storage.in_place:
                storage.footprint.undo_all()
