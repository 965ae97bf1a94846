"""Turns a manifest's lines back into kernels, arguments and variants."""

import dataclasses
import os
import sys
from collections.abc import Collection, Generator, Sequence

from cachetune._triton.assumptions import relaxed
from cachetune._triton.kernel import Variant
from cachetune.core import ConfigFailure, Failure, Target, costs, digest_of
from cachetune.runtime.call import Resolved, split
from cachetune.tools.manifest.kernels import Recorded, imported, tuner_in
from cachetune.tools.manifest.manifest import PLAIN, TUNED, Line, Unusable
from cachetune.tools.manifest.references import Resolver
from cachetune.tools.manifest.values import Decoder
from cachetune.tools.manifest.varying import parameter_of, pointers_of
from cachetune.tuning.tuner import Tuner


def search_folders(manifests: Sequence[str], extra: Sequence[str]) -> list[str]:
    """Where kernels that are not installed are looked for. From now on, `extra` beat installed ones too."""
    sys.path[:0] = map(os.path.abspath, extra)
    folders = [*extra, ".", *map(os.path.dirname, manifests)]
    return list(dict.fromkeys(map(os.path.abspath, folders)))


def _keyed_by_value(line: Line, recorded: Recorded) -> Collection[str]:
    """Another value of one of these has no winner, so a binary for it would never be launched."""
    if recorded.tuner is None or line.kind != TUNED or len(line.fields["configs"]) == 1:
        return ()
    policy = recorded.tuner.policy
    return set(policy.key_names) - policy.buckets.keys()


class Replay:
    """Its methods raise `Unusable`. `sparing` is as for a `Script`."""

    def __init__(self, folders: Sequence[str], *, sparing: bool = False) -> None:
        self.decoder = Decoder(Resolver(folders, sparing=sparing))
        self._kernels: dict[str, Recorded] = {}

    def kernel(self, line: Line) -> Recorded:
        if line.fault is not None:
            raise Unusable(line.fault)
        plain = line.kind == PLAIN
        slot = digest_of([line.fields["kernel"], plain])
        if slot not in self._kernels:
            try:
                self._kernels[slot] = Recorded(line.fields["kernel"], self.decoder, plain=plain)
            except (TypeError, ValueError) as error:
                raise Unusable(f"its kernel cannot be used: {error}") from None
        return self._kernels[slot]

    def tuner_today(self, line: Line) -> Tuner | None:
        """Of the kernel with the recorded name, whatever has become of it."""
        return tuner_in(imported(line.fields["kernel"], self.decoder))

    def forms(self, line: Line) -> list[Line]:
        """The call as it was made, then for any integers, then for any alignment too, where these differ.

        Aligned calls keep a form of their own, as their loads would otherwise not be vectorised.
        """
        recorded, pointers = self.kernel(line), pointers_of(line.fields)
        keyed = () if line.named else _keyed_by_value(line, recorded)
        general = tuple(
            name
            for name in line.general
            if parameter_of(name) in recorded.kernel.runtime_names and (name in pointers or name not in keyed)
        )
        integers = tuple(name for name in general if name not in pointers)
        return [dataclasses.replace(line, general=names) for names in dict.fromkeys([(), integers, general])]

    def variants(self, line: Line, target: Target) -> Generator[tuple[str, Variant | Failure], None, None]:
        """Each recorded config's name and variant, as general as the line says, slowest to compile first.

        The recorded globals are in place until the iterator ends or is closed.
        """
        recorded = self.kernel(line)
        if not recorded.kernel.compilable:
            raise Unusable("cannot be compiled while TRITON_INTERPRET is set")
        recorded.check_configs()
        arguments = self.decoder.named(line.fields["arguments"])
        configs = list(line.fields["configs"])
        configs.sort(key=lambda config: -costs.config_cost({**config["values"], **config["options"]}))
        with recorded.restored() as changed:
            recorded.note_differences(changed)
            for config in configs:
                merged = {**arguments, **self.decoder.named(config["values"])}
                try:
                    values = split(recorded.kernel, merged, {}).values
                    resolved = Resolved(values, self.decoder.named(config["options"]))
                    exact = recorded.binder.variant(target, resolved)
                    variant: Variant | Failure = relaxed(exact, line.general)
                except ConfigFailure as error:
                    variant = error.failure
                except TypeError as error:
                    raise Unusable(str(error)) from None
                yield config["name"], variant
