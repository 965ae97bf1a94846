"""Turns a manifest's lines back into kernels, arguments and variants."""

import os
from collections.abc import Generator, Sequence

from cachetune._triton.kernel import Variant
from cachetune.compiler.builds import expected_cost
from cachetune.core import ConfigFailure, Failure, Target, digest_of
from cachetune.runtime.call import Resolved, split
from cachetune.tools.manifest.kernels import Recorded
from cachetune.tools.manifest.manifest import Line, Unusable
from cachetune.tools.manifest.references import Resolver
from cachetune.tools.manifest.values import Decoder


def search_folders(manifests: Sequence[str], extra: Sequence[str]) -> list[str]:
    """Where kernels that are not installed are looked for."""
    folders = [*extra, ".", *map(os.path.dirname, manifests)]
    return list(dict.fromkeys(map(os.path.abspath, folders)))


class Replay:
    """Its methods raise `Unusable`."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.decoder = Decoder(Resolver(folders))
        self._kernels: dict[str, Recorded] = {}

    def kernel(self, line: Line) -> Recorded:
        if line.fault is not None:
            raise Unusable(line.fault)
        if (slot := digest_of(line.fields["kernel"])) not in self._kernels:
            try:
                self._kernels[slot] = Recorded(line.fields["kernel"], self.decoder)
            except (TypeError, ValueError) as error:
                raise Unusable(f"its kernel cannot be used: {error}") from None
        return self._kernels[slot]

    def variants(self, line: Line, target: Target) -> Generator[tuple[str, Variant | Failure], None, None]:
        """Each recorded config's name and variant, slowest to compile first.

        The recorded globals are in place until the iterator ends or is closed.
        """
        recorded = self.kernel(line)
        if not recorded.kernel.compilable:
            raise Unusable("cannot be compiled while TRITON_INTERPRET is set")
        recorded.check_configs()
        arguments = self.decoder.named(line.fields["arguments"])
        configs = list(line.fields["configs"])
        configs.sort(key=lambda config: -expected_cost({**config["values"], **config["options"]}))
        with recorded.restored() as changed:
            recorded.note_differences(changed)
            for config in configs:
                merged = {**arguments, **self.decoder.named(config["values"])}
                try:
                    values = split(recorded.kernel, merged, {}).values
                    resolved = Resolved(values, self.decoder.named(config["options"]))
                    variant: Variant | Failure = recorded.binder.variant(target, resolved)
                except ConfigFailure as error:
                    variant = error.failure
                except TypeError as error:
                    raise Unusable(str(error)) from None
                yield config["name"], variant
