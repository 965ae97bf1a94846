"""Writes manifests: from the calls that a program makes, or from calls that it only declares."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cachetune._triton import autotuner
from cachetune.core import ConfigFailure, digest_of, events, log
from cachetune.runtime import configs
from cachetune.runtime.call import Call
from cachetune.runtime.launcher import Called
from cachetune.tools.manifest import kernels, manifest, tensors, values
from cachetune.tools.manifest.digests import Digests, FormerDigests
from cachetune.tools.manifest.manifest import Unusable
from cachetune.tuning.tuner import TunedPick, Tuner


def _encoded(given: Mapping[str, Any], tensor: Callable[[Any], Any]) -> dict[str, Any]:
    encoded = {}
    for name, value in given.items():
        try:
            encoded[name] = values.encode(value, tensor)
        except Unusable as error:
            raise Unusable(f"argument {name!r}: {error}") from None
    return encoded


def _outline(tuner: Tuner, call: Call) -> dict[str, Any]:
    """Equal for calls that are alike. A seed or a learning rate does not make each step a new call."""

    def tensor(found: Any) -> Any:
        large = hasattr(found, "untyped_storage") and found.untyped_storage().nbytes() >= 2**31
        return tensors.outline(found), large

    kernel, outline = tuner.kernel, _encoded(call.given, tensor)
    by_value = {*tuner.policy.key_names, *(tuner.launcher.binder.promised or ())}
    for name, parameter in kernel.parameters.items():
        exact = parameter.constexpr or name in by_value
        value: Any = call.given.get(name)
        if not exact and not kernel.heuristics and type(value) in (int, float):
            ranges = [value >= bound for bound in (-(2**31), 0, 2**31, 2**32, 2**63)]
            outline[name] = [value == 1, value % 16 == 0, ranges] if type(value) is int else "float"
    return outline


def _config(tuner: Tuner, call: Call, name: str, config: configs.Config, layouts: Any) -> dict[str, Any]:
    """What the config adds to the call's arguments or changes in them, and its grid."""
    binder, describer = tuner.launcher.binder, tensors.Describer()
    resolved = binder.preview(call, config)
    encoded = _encoded({**call.given, **resolved.values}, describer.layout)
    changed = {n: encoded[n] for n in resolved.values if n not in layouts or encoded[n] != layouts[n]}
    try:
        grid = None if call.grid is None else binder.grid(call, resolved)
    except ConfigFailure:
        grid = None
    options = _encoded(resolved.options, describer.layout)
    return {"name": name, "values": changed, "options": options, "grid": grid}


class Manifest:
    """A manifest file, which is created if need be and otherwise added to.

    With `contents`, the data of integer tensors is recorded too, for `cachetune tune`.
    """

    def __init__(self, path: str | os.PathLike[str], *, contents: bool = False) -> None:
        self._file, self._contents = manifest.Appender(path), contents
        self._seen: set[tuple[Any, ...]] = set()
        self._kernels: dict[tuple[Tuner, str, type], dict[str, Any] | str] = {}
        self._lock = threading.RLock()

    def add(self, kernel: Any, /, *args: Any, grid: Any = None, **kwargs: Any) -> None:
        """Declare the call `kernel[grid](*args, **kwargs)`. Nothing is compiled or launched.

        Tensors may be on the `meta` device. To precompile, a torch dtype can stand for a tensor, and
        `grid` can be left out.
        """
        tuner = kernels.tuner_in(kernel)
        if tuner is None:
            raise TypeError(f"kernel must be an autotuned Triton kernel, not {kernel!r}")
        args = autotuner.mock_dtypes(args)
        for layer in kernels.layers(kernel):
            if layer is tuner.policy.owner:
                break
            if isinstance(layer, autotuner.Heuristics):
                known = dict(zip(layer.arg_names, args, strict=False), grid=grid, **kwargs)
                autotuner.run_heuristics(layer.values, known, kwargs)
        call = tuner.launcher.binder.bind(args, kwargs, () if grid is None else grid)
        call = Call(call.given, call.positional, grid)
        try:
            self._write(tuner, call, tuner.policy.candidates(call))
        except Unusable as error:
            raise ValueError(f"{tuner.kernel.name} cannot be added to a manifest: {error}") from None

    def _kernel(self, tuner: Tuner, kind: type[Digests] = Digests) -> dict[str, Any]:
        slot = (tuner, tuner.kernel.fingerprint.digest, kind)
        if slot not in self._kernels:
            try:
                self._kernels[slot] = kernels.describe_kernel(tuner, kind(tuner.kernel))
            except Unusable as error:
                self._kernels[slot] = str(error)
        found = self._kernels[slot]
        if isinstance(found, str):
            raise Unusable(found)
        return found

    def _write(self, tuner: Tuner, call: Call, candidates: Sequence[configs.Config]) -> None:
        with self._lock:
            kernel, outline = self._kernel(tuner), digest_of(_outline(tuner, call))
            slot = (tuner, kernel["source"], outline, *map(id, candidates))
            if slot in self._seen:
                return
            named, describer = configs.by_identity(candidates), tensors.Describer()
            layouts = _encoded(call.given, describer.layout)
            key = tuner.policy.winner_key(None, call.given)
            kept = describer.with_contents if self._contents else describer.layout

            def line_id(kind: type[Digests]) -> str:
                names = kind(tuner.kernel).names(named)
                recorded = [self._kernel(tuner, kind), outline, names, self._contents, call.grid is None]
                return digest_of(recorded)[:32]

            fields = {
                "name": tuner.kernel.name,
                "id": line_id(Digests),
                "key": key.digest[:32],
                "kernel": kernel,
                "arguments": _encoded(call.given, kept),
                "positional": call.positional,
                "fixed_grid": not callable(call.grid),
                "configs": [_config(tuner, call, name, config, layouts) for name, config in named.items()],
            }
            self._file.add(fields, former_id=lambda: line_id(FormerDigests))
            self._seen.add(slot)

    def _listen(self, event: events.Event) -> None:
        if not (isinstance(event, Called) and isinstance(event.pick, TunedPick)):
            return
        try:
            self._write(event.pick.tuner, event.call, list(event.pick.candidates.values()))
        except Unusable as error:
            name = event.pick.tuner.kernel.name
            slot = (name, str(error))
            if slot not in self._seen:
                self._seen.add(slot)
                log.once(slot, log.printable(f"{name} is not recorded: {error}"))
                self._file.add({"name": name, "id": digest_of(slot)[:32], "unusable": str(error)})


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, contents: bool = False) -> Iterator[Manifest]:
    """Add each distinct call of a tuned kernel, in any thread, to the manifest at `path`.

    With `contents`, the data of integer tensors is recorded too, for `cachetune tune`.
    """
    recorder = Manifest(path, contents=contents)
    stop = events.subscribe(recorder._listen, launches=True)
    try:
        yield recorder
    finally:
        stop()
