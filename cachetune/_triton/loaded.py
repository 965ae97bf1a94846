"""A stored binary as a Triton `CompiledKernel`: what a launch returns, and Triton's way to launch it."""

import collections
import functools
import json
import tempfile
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from triton import knobs, set_allocator
from triton.compiler.compiler import AsmDict, CompiledKernel
from triton.runtime import _allocation
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources

from cachetune._triton import hooks
from cachetune._triton.failures import shortage
from cachetune._triton.kernel import Kind, compiler_backend
from cachetune.core import Binary, ConfigFailure, Target, process

__all__ = ["CompiledKernel", "StoredKernel", "set_allocator"]

Grid = tuple[int, int, int]
LaunchHooks = tuple[Any, Callable[[Any], None] | None, Callable[[Any], None] | None]
"""What Triton's launch hooks are told, and the two hooks."""

announced = threading.local()
"""Its `kernel` is that of the launch which cachetune announced last, and which is thus not Triton's."""

_launcher_lock = process.Part(threading.RLock)
"""Up to Triton 3.6 all launchers are modules of one name, so threads could get each other's."""


@functools.cache
def _metadata_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", fields, rename=True)


class StoredKernel(CompiledKernel):
    """Reads its stages, and has Triton build its launcher, only when they are asked for."""

    def __init__(
        self, target: Target, binary: Binary, source: Any, stages: Callable[[], Mapping[str, str] | None]
    ) -> None:
        self.module: Any = None
        self.function: Any = None
        self._run: Any = None
        self._module_pid = None
        self._backend, self.binary, self._stages = compiler_backend(target), binary, stages
        fields = {**binary.metadata, "target": self._backend.target}
        if "cluster_dims" in fields:
            fields["cluster_dims"] = tuple(fields["cluster_dims"])
        self.metadata = _metadata_type(tuple(sorted(fields)))(*(fields[name] for name in sorted(fields)))
        self.packed_metadata = self._backend.pack_metadata(self.metadata)
        self.src = source
        self.hash = binary.key.digest
        self.name = self.metadata.name
        self.kernel = binary.code

    @functools.cached_property
    def asm(self) -> dict[str, Any]:
        return AsmDict({**(self._stages() or {}), self._backend.binary_ext: self.kernel})

    @functools.cached_property
    def metadata_group(self) -> dict[str, str]:
        """The stages as files, which is how Triton's load hooks expect them."""
        self._folder = tempfile.TemporaryDirectory(prefix="cachetune-")
        group = {}
        for stage, content in {**self.asm, "json": json.dumps(dict(self.binary.metadata))}.items():
            if stage.isalnum():
                path = Path(self._folder.name, f"kernel.{stage}")
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
                group[f"{self.name}.{stage}"] = str(path)
        return group

    def announce(self, moment: str) -> None:
        """Call Triton's `kernel_load_start_hook` or `kernel_load_end_hook`."""
        hook = getattr(knobs.runtime, f"kernel_load_{moment}_hook")
        if hooks.is_set(hook):
            hook(self.module, self.function, self.name, self.metadata_group, self.hash)

    def adopt(self, module: int, function: int, registers: int, spills: int, max_threads: int) -> None:
        """Take the handles of a module that cachetune has loaded."""
        self.module, self.function = module, function
        self.n_regs, self.n_spills, self.n_max_threads = registers, spills, max_threads

    @property
    def run(self) -> Any:
        if self.module is None:
            self._init_handles()
        if self._run is None:
            with _launcher_lock():
                self._run = driver.active.launcher_cls(self.src, self.metadata)
        return self._run

    def __del__(self) -> None:
        """A captured graph may still name the function, so the module stays loaded."""


def without_source(target: Target, binary: Binary, signature: Mapping[str, Kind]) -> StoredKernel:
    """For a process that has no jitted function. Triton's launcher reads only these two of a source."""
    source = types.SimpleNamespace(signature=dict(signature), constants={})
    return StoredKernel(target, binary, source, lambda: None)


def usage(kernel: CompiledKernel) -> tuple[int, int]:
    """A loaded kernel's registers and spills."""
    return kernel.n_regs, kernel.n_spills


def build_launcher(kernel: CompiledKernel) -> None:
    """Triton otherwise compiles its launcher during the first launch."""
    kernel.run  # noqa: B018


def load_with_triton(kernel: CompiledKernel) -> None:
    """Have Triton's driver load a `CompiledKernel` on the current device. Raises `ConfigFailure`."""
    try:
        with _launcher_lock():
            kernel._init_handles()
    except OutOfResources as error:
        raise ConfigFailure.of(shortage(error.name, error.required, error.limit)) from error


def allocate_scratch(alignment: int, blocks: int, size: int, stream: int) -> tuple[object, int]:
    """Memory from the allocator of `triton.set_allocator`, and its address. `size` is each block's."""
    buffer = _allocation._allocator.get()(blocks * size, alignment, stream)
    return buffer, buffer if isinstance(buffer, int) else buffer.data_ptr()


def launch_hooks(kernel: CompiledKernel, grid: Grid, stream: int, values: Iterable[Any]) -> LaunchHooks:
    """`values` has every parameter, in order."""
    metadata = kernel.launch_metadata(grid, stream, *values)
    return metadata, knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook


def launcher(
    kernel: CompiledKernel,
    handle_of: Callable[[Any], int],
    by_address: Sequence[int] = (),
    hooked: bool = False,
) -> Callable[[Grid, Any, Mapping[str, Any]], None]:
    """Triton's own launch, given a grid, a stream and every parameter in order.

    `handle_of` gives a stream's handle. The tensors at the places `by_address` are passed as numbers.
    """
    run = kernel.run.__call__  # quicker than calling the object
    function, packed = kernel.function, kernel.packed_metadata

    def launch(grid: Grid, stream: Any, values: Mapping[str, Any]) -> None:
        handle, given = handle_of(stream), [*values.values()]
        told = launch_hooks(kernel, grid, handle, given) if hooked else (None, None, None)
        for place in by_address:
            given[place] = given[place].data_ptr()
        run(*grid, handle, function, packed, *told, *given)

    return launch
