"""Checks what configs compute, against a reference or against each other."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from cachetune.runtime.arguments import map_named, tensors_in

Reference = Callable[[dict[str, Any]], Mapping[str, Any] | None]
Outputs = dict[str, torch.Tensor]

TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
"""Relative to an element plus the median magnitude of the non-zero ones. Float32's allows for TF32."""
_COARSE_TOLERANCE = 0.26
_CHUNK = 2**22


def outputs_of(values: Mapping[str, Any], written: Collection[str]) -> Outputs:
    """The written tensors, by a name that also places those inside tuples."""
    found = {name: tensors_in(value) for name, value in values.items() if name in written}
    return {
        name if len(tensors) == 1 else f"{name}[{position}]": tensor.detach()
        for name, tensors in found.items()
        for position, tensor in enumerate(tensors)
    }


def _wrong_elements(actual: torch.Tensor, expected: torch.Tensor) -> int:
    if not actual.is_floating_point():
        return int((actual != expected).sum())
    tolerance = TOLERANCES.get(actual.dtype, _COARSE_TOLERANCE)
    wide = torch.float64 if actual.dtype == torch.float64 else torch.float32
    wrong = 0
    for ours, theirs in zip(
        actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True
    ):
        ours, theirs = ours.to(wide), theirs.to(wide)
        sizes = theirs.abs().nan_to_num(0.0, 0.0)
        sizes = sizes[sizes > 0]  # a masked output is mostly zeros, which say nothing about its scale
        scale = sizes.median() if len(sizes) else 0.0
        close = torch.isclose(ours, theirs, tolerance, tolerance * float(scale), equal_nan=True)
        wrong += int((~close).sum())
    return wrong


def disagreement(actual: Outputs, expected: Outputs) -> str | None:
    """Where `actual` departs from `expected`, if it does."""
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape:
            return f"the outputs' names or the shapes of {name!r} differ"
        wrong = _wrong_elements(actual[name], wanted)
        if wrong:
            return f"{wrong} of {wanted.numel()} elements of {name!r} differ"
    return None


def expected_outputs(reference: Reference, values: dict[str, Any], written: Collection[str]) -> Outputs:
    """Call the reference on copies of the arguments. It returns outputs by name, or writes them."""
    copies = map_named(values, lambda tensor: tensor.detach().clone())
    returned = reference(copies)
    outputs = outputs_of(copies, written)
    if isinstance(returned, torch.Tensor) and len(outputs) == 1:
        returned = dict.fromkeys(outputs, returned)
    if returned is None:
        return outputs
    if not isinstance(returned, Mapping) or not returned or not returned.keys() <= outputs.keys():
        raise ValueError(
            f"the verify function must return None or a dict with some of the keys {list(outputs)}"
        )
    expected = {name: torch.as_tensor(value, device=outputs[name].device) for name, value in returned.items()}
    for name, value in expected.items():
        if value.numel() != outputs[name].numel():
            raise ValueError(
                f"the verify function gave {name!r} the shape {value.shape}, not {outputs[name].shape}"
            )
    return {name: value.reshape(outputs[name].shape) for name, value in expected.items()}


@dataclasses.dataclass
class _Group:
    """Configs whose outputs agree."""

    outputs: Outputs
    members: list[str]
    trusted: bool

    def strength(self) -> tuple[int, bool, int]:
        floats = [tensor for tensor in self.outputs.values() if tensor.is_floating_point()]
        not_finite = sum(int((~tensor.float().isfinite()).sum()) for tensor in floats)
        return len(self.members), self.trusted, -not_finite


class OutputCheck:
    """Is given each config's outputs, then names those that are wrong."""

    def __init__(self, expected: Outputs | None) -> None:
        self._expected = expected
        self._groups: list[_Group] = []
        self._rejected: dict[str, str] = {}

    def add(self, name: str, outputs: Outputs, *, trusted: bool = False) -> None:
        """`trusted` marks a config that passed before. It breaks a tie."""
        if self._expected is not None:
            difference = disagreement(outputs, self._expected)
            if difference is not None:
                self._rejected[name] = f"{difference} from the reference"
            return
        for group in self._groups:
            if disagreement(outputs, group.outputs) is None:
                group.members.append(name)
                group.trusted |= trusted
                return
        self._groups.append(_Group(map_named(outputs, torch.clone), [name], trusted))

    def rejected(self) -> dict[str, str] | None:
        """Reasons by config, or `None` if the configs disagree and no group is the largest."""
        if len(self._groups) < 2:
            return self._rejected
        first, *others = sorted(self._groups, key=_Group.strength, reverse=True)
        if first.strength() == others[0].strength():
            return None
        return {
            name: f"{disagreement(group.outputs, first.outputs)} from the majority's"
            for group in others
            for name in group.members
        }
