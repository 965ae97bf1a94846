"""Loads stored binaries onto a GPU before their first launch, while there is still memory for them."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch

from cachetune._triton import toolchain
from cachetune.core import Binary, CachetuneError, ConfigFailure, Settings, log, process, settings
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.base import Backend
from cachetune.runtime.backends.gpu import Gpu
from cachetune.store import bundle, entries, files, layers, transfer

_MOST_NAMED = 8

_tried: process.Part[set[tuple[Backend, tuple[Path, ...]]]] = process.Part(set)


@dataclasses.dataclass(frozen=True)
class Preloaded:
    """What `preload` did."""

    loaded: int
    """Binaries that are now on the GPU."""
    skipped: tuple[str, ...]
    """For each one that is damaged or was not loaded, its name and the reason."""


def _require_readable(path: Path) -> None:
    try:
        if not (path / entries.LAYOUT).is_dir():
            bundle.Reader(path).close()
    except OSError as error:
        message = f"cannot preload {path}, which is neither a store nor a bundle: {files.reason(error)}"
        raise CachetuneError(log.printable(message)) from None


def _binaries(paths: Iterable[Path], skipped: list[str]) -> Iterator[Binary]:
    """Each once. Those that cannot be read are added to `skipped`."""
    seen: set[str] = set()
    for layer in map(layers.mount, paths):
        for name in sorted(set(layer.names(entries.BINARIES)) - seen):
            try:
                binary = entries.decode(name, layer.read(name) or b"")
            except (OSError, entries.Damaged, entries.NewerFormat) as error:
                skipped.append(f"{name} in {layer.label}: {files.reason(error)}")
                continue
            assert isinstance(binary, Binary)
            seen.add(name)
            yield binary


def _load(gpu: Gpu, paths: Collection[Path], kernels: Collection[str]) -> Preloaded:
    here = {
        "target": gpu.target.name,
        "toolchain": toolchain.toolchain(),
        "environment": toolchain.environment(),
    }
    loaded = 0
    skipped: list[str] = []
    with gpu.beside_captures():
        for binary in _binaries(paths, skipped):
            key = binary.key
            if binary.failure or not here.items() <= key.parts.items() or not transfer.matches(key, kernels):
                continue
            try:
                if not gpu.preload(binary):
                    log.once("preload", f"nothing is preloaded: on {gpu.name} Triton loads the binaries")
                    return Preloaded(0, tuple(skipped))
                loaded += 1
            except (ConfigFailure, MemoryError) as error:
                skipped.append(f"{key.kernel} ({key.digest[:12]}): {error}")
    if skipped:
        lines = [f"preloaded {loaded} binaries and skipped {len(skipped)}:", *skipped[:_MOST_NAMED]]
        log.once(("preload", *skipped), "\n  ".join(map(log.printable, lines)))
    elif not loaded:
        wanted = f"{gpu.target.name} and {toolchain.toolchain()}"
        log.once(("preload", *paths), f"nothing is preloaded: no binary was found for {wanted}")
    return Preloaded(loaded, tuple(skipped))


def preload(*bundles: str | os.PathLike[str], kernels: str | Collection[str] = ()) -> Preloaded:
    """Load onto the current GPU the binaries that were compiled for it, with this toolchain.

    `bundles` are bundles or stores, by default the mounts. `kernels` are shell patterns. Without a GPU
    nothing is loaded. Raises `CachetuneError` for a path that cannot be opened, before anything is loaded.

    It mounts nothing and reads no remote. On AMD, where Triton loads the binaries, it only warns.
    """
    now = settings.current()
    paths = [Path(each).expanduser() for each in bundles] or now.mounts
    if not paths:
        raise ValueError("there is nothing to preload: name a bundle, or set `mounts`")
    for path in paths:
        _require_readable(path)
    if now.backend == "interpreter" or not torch.cuda.is_available():
        return Preloaded(0, ())
    return _load(selection.current_gpu(), paths, [kernels] if isinstance(kernels, str) else kernels)


def on_first_use(backend: Backend, now: Settings) -> None:
    """What the `preload` setting does. A mount that cannot be opened gives a warning, as in any look-up."""
    slot = (backend, now.mounts)
    if now.preload and isinstance(backend, Gpu) and slot not in _tried():
        _tried().add(slot)
        _load(backend, now.mounts, ())
