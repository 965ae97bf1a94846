"""Writes manifests: from the calls that a program makes, or from calls that it only declares."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cachetune._triton import autotuner
from cachetune.core import ConfigFailure, digest_of, events, log
from cachetune.decorators.jit import plain_of
from cachetune.runtime import configs
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call
from cachetune.runtime.launcher import Called, Foreseen
from cachetune.runtime.plain import AS_CALLED, Plain, PlainPick
from cachetune.tools.manifest import kernels, manifest, tensors, values, varying
from cachetune.tools.manifest.digests import Digests, FormerDigests
from cachetune.tools.manifest.manifest import PINNED, PLAIN, TUNED, WARMUP, Unusable
from cachetune.tuning.tuner import TunedPick, Tuner, WarmingUp

Candidates = Sequence[configs.Config]


def _encoded(given: Mapping[str, Any], tensor: Callable[[Any], Any]) -> dict[str, Any]:
    encoded = {}
    for name, value in given.items():
        try:
            encoded[name] = values.encode(value, tensor)
        except Unusable as error:
            raise Unusable(f"argument {name!r}: {error}") from None
    return encoded


def _classed(encoded: Any, *, nested: bool) -> Any:
    """A run-time argument as far as it selects a binary. Only if `nested` are its parts treated so too."""
    match encoded:
        case int() if type(encoded) is int:
            ranges = [encoded >= bound for bound in (-(2**31), 0, 2**31, 2**32, 2**63)]
            return [encoded == 1, encoded % 16 == 0, ranges]
        case float() | {"float": _}:
            return "float"
        case {"tuple": items} if nested:
            return [_classed(item, nested=True) for item in items]
        case {"namedtuple": [reference, items]} if nested:
            return [reference, _classed({"tuple": items}, nested=True)]
        case {"dataclass": [reference, {"block_shape": _} as fields]} if nested:  # a tensor descriptor
            return [reference, {**fields, "shape": None, "strides": None}]
    return encoded


def _outline(caller: Tuner | Plain, call: Call) -> dict[str, Any]:
    """Equal for calls that are alike. A seed or a learning rate does not make each step a new call.

    Nor do the shapes that a plain kernel is given, since it is never timed.
    """
    kernel = caller.kernel

    def tensor(found: Any) -> Any:
        large = hasattr(found, "untyped_storage") and found.untyped_storage().nbytes() >= 2**31
        seen = tensors.outline(found)
        return (seen["dtype"], seen["align"] == 0) if kernel.plain else seen, large

    outline = _encoded(call.given, tensor)
    key_names = caller.policy.key_names if isinstance(caller, Tuner) else ()
    by_value = {*key_names, *(caller.launcher.binder.promised or ())}
    for name in () if kernel.heuristics else kernel.runtime_names:
        if name in outline and name not in by_value:
            outline[name] = _classed(outline[name], nested=kernel.plain)
    if kernel.plain:  # a parameter may be an option too, depending on how it is passed
        options = caller.launcher.binder.resolve(call, AS_CALLED.config).options
        return {"arguments": outline, "options": _encoded(options, tensor)}
    return outline


def _config(binder: Binder, call: Call, name: str, config: configs.Config, layouts: Any) -> dict[str, Any]:
    """What the config adds to the call's arguments or changes in them, and its grid."""
    describer = tensors.Describer()
    resolved = binder.preview(call, config)
    encoded = _encoded({**call.given, **resolved.values}, describer.layout)
    changed = {n: encoded[n] for n in resolved.values if n not in layouts or encoded[n] != layouts[n]}
    try:
        needs_grid = not (call.grid is None or call.warmup or binder.kernel.plain)
        grid = binder.grid(call, resolved) if needs_grid else None
    except ConfigFailure:
        grid = None
    options = _encoded(resolved.options, describer.layout)
    return {"name": name, "values": changed, "options": options, "grid": grid}


def _caller_in(kernel: Any) -> Tuner | Plain:
    tuner, jitted = kernels.tuner_in(kernel), kernels.jitted_in(kernel)
    if tuner is None and jitted is None:
        raise TypeError(f"kernel must be a jitted or autotuned Triton kernel, not {kernel!r}")
    return tuner or plain_of(jitted)


def _choices(caller: Tuner | Plain, call: Call, known: Candidates | None) -> tuple[str, Candidates]:
    """The kind of call, and the configs that it may launch. `known` are a tuner's candidates."""
    if isinstance(caller, Plain):
        return PLAIN, [AS_CALLED.config]
    if call.warmup and known is not None:
        return WARMUP, known
    pinned = caller.policy.pinned(call)
    if pinned is not None and (known is None or pinned in known):
        return PINNED, [pinned]
    return TUNED, known or caller.policy.candidates(call)


class Manifest:
    """A manifest file, which is created if need be and otherwise added to.

    With `contents`, the data of integer tensors is recorded too, for `cachetune tune`.
    """

    def __init__(self, path: str | os.PathLike[str], *, contents: bool = False) -> None:
        self._file, self._contents = manifest.Appender(path), contents
        self._seen: set[tuple[Any, ...]] = set()
        self._kernels: dict[tuple[Tuner | Plain, str, type], dict[str, Any] | str] = {}
        self._lock = threading.RLock()

    def add(self, kernel: Any, /, *args: Any, grid: Any = None, **kwargs: Any) -> None:
        """Declare the call `kernel[grid](*args, **kwargs)`. Nothing is compiled or launched.

        Tensors may be on the `meta` device. To precompile, a torch dtype can stand for a tensor, and
        `grid` can be left out.
        """
        caller = _caller_in(kernel)
        args = autotuner.mock_dtypes(args)
        for layer in kernels.layers(kernel):
            if isinstance(caller, Tuner) and layer is caller.policy.owner:
                break
            if isinstance(layer, autotuner.Heuristics):
                known = dict(zip(layer.arg_names, args, strict=False), grid=grid, **kwargs)
                autotuner.run_heuristics(layer.values, known, kwargs)
        call = caller.launcher.binder.bind(args, kwargs, () if grid is None else grid)
        call = Call(call.given, call.positional, grid)
        try:
            self._write(caller, call)
        except Unusable as error:
            raise ValueError(f"{caller.kernel.name} cannot be added to a manifest: {error}") from None

    def _kernel(self, caller: Tuner | Plain, kind: type[Digests] = Digests) -> dict[str, Any]:
        slot = (caller, caller.kernel.fingerprint.digest, kind)
        if slot not in self._kernels:
            try:
                self._kernels[slot] = kernels.describe_kernel(caller, kind(caller.kernel))
            except Unusable as error:
                self._kernels[slot] = str(error)
        found = self._kernels[slot]
        if isinstance(found, str):
            raise Unusable(found)
        return found

    def _shows_variation(self, kernel: Mapping[str, Any], call: Call) -> bool:
        """Whether it is the first to differ from the kernel's other calls in one of its integers."""
        integers = varying.integers_in(_encoded(call.given, lambda tensor: None))
        return bool(self._file.variation.newly_varied(kernel, integers))

    def _write(self, caller: Tuner | Plain, call: Call, known: Candidates | None = None) -> None:
        kind, candidates = _choices(caller, call, known)
        with self._lock:
            kernel, outline = self._kernel(caller), digest_of(_outline(caller, call))
            slot = (caller, kind, kernel["source"], outline, *map(id, candidates))
            if slot not in self._seen or self._shows_variation(kernel, call):
                self._append(caller, call, kind, candidates, outline)
                self._seen.add(slot)

    def _append(
        self, caller: Tuner | Plain, call: Call, kind: str, candidates: Candidates, outline: str
    ) -> None:
        kernel, binder = self._kernel(caller), caller.launcher.binder
        if isinstance(caller, Plain):
            named = {AS_CALLED.name: AS_CALLED.config}
            key = kernel["source"]
        else:
            named = configs.by_identity(candidates)
            key = caller.policy.winner_key(None, call.given).digest
        describer = tensors.Describer()
        layouts = _encoded(call.given, describer.layout)
        kept = describer.with_contents if self._contents and kind == TUNED else describer.layout

        def line_id(digests: type[Digests]) -> str:
            names = digests(caller.kernel).names(named)
            for_tune = [self._contents, call.grid is None] if kind == TUNED else [kind]
            return digest_of([self._kernel(caller, digests), outline, names, *for_tune])[:32]

        fields = {
            "name": caller.kernel.name,
            "kind": kind,
            "id": line_id(Digests),
            "key": key[:32],
            "kernel": kernel,
            "arguments": _encoded(call.given, kept),
            "positional": call.positional,
            "fixed_grid": not callable(call.grid),
            "configs": [_config(binder, call, name, config, layouts) for name, config in named.items()],
        }
        self._file.add(fields, former_id=lambda: line_id(FormerDigests) if kind == TUNED else "")

    def _listen(self, event: events.Event) -> None:
        if isinstance(event, WarmingUp):
            with contextlib.suppress(Unusable):  # its arguments may be made up, and a launch's are not
                self._write(event.tuner, event.call, list(event.candidates.values()))
        if not isinstance(event, (Called, Foreseen)):
            return
        if isinstance(event.pick, TunedPick):
            self._record(event.pick.tuner, event.call, list(event.pick.candidates.values()))
        elif isinstance(event.pick, PlainPick):
            self._record(event.pick.plain, event.call, None)

    def _record(self, caller: Tuner | Plain, call: Call, known: Candidates | None) -> None:
        try:
            self._write(caller, call, known)
        except Unusable as error:
            name = caller.kernel.name
            slot = (name, str(error))
            if slot not in self._seen:
                self._seen.add(slot)
                log.once(slot, log.printable(f"{name} is not recorded: {error}"))
                self._file.add({"name": name, "id": digest_of(slot)[:32], "unusable": str(error)})


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, contents: bool = False) -> Iterator[Manifest]:
    """Add each distinct call of a kernel that cachetune launches, in any thread, to the manifest at `path`.

    With `contents`, the data of integer tensors is recorded too, for `cachetune tune`.
    """
    recorder = Manifest(path, contents=contents)
    stop = events.subscribe(recorder._listen, launches=True)
    try:
        yield recorder
    finally:
        stop()
