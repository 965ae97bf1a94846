"""GPUs. Any that Triton drives is loaded and launched by Triton; NVIDIA's also have a direct path."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from cachetune._torch import raw_stream
from cachetune._triton import hooks, loaded, stages
from cachetune._triton.failures import shortage
from cachetune._triton.loaded import CompiledKernel, StoredKernel
from cachetune.compiler.builds import Build
from cachetune.core import Binary, CachetuneError, ConfigFailure, devices
from cachetune.runtime.backends import comparison
from cachetune.runtime.backends.base import Backend, Clock, Program, Repeater
from cachetune.runtime.backends.clock import EventClock
from cachetune.runtime.backends.driver import Allocation, Driver, Module
from cachetune.runtime.call import Grid, Stream
from cachetune.runtime.dispatch import native
from cachetune.runtime.launch_spec import LaunchSpec
from cachetune.store import device_turn

if TYPE_CHECKING:
    from cachetune.runtime.dispatch._dispatch import Function

TURN_SECONDS = 60.0
"""How long a search waits for another's trials on the same GPU, before it times beside them."""

_timing = threading.local()


def allocate_scratch_with_torch() -> None:
    """For processes of cachetune's own, where the program's call of `triton.set_allocator` has not run."""
    loaded.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))


def _is_on_gpu(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda


class GpuProgram(Program):
    def __init__(self, binary: Binary, spec: LaunchSpec, compiled: CompiledKernel, index: int) -> None:
        super().__init__(binary)
        self.spec, self.compiled, self._index = spec, compiled, index
        self.unload: Callable[[], None] | None = None

    def launch(self, grid: Grid, stream: Stream, values: Mapping[str, Any]) -> None:
        self.repeater(values)(grid, stream, values)

    def repeater(self, values: Mapping[str, Any]) -> Repeater:
        hooked = hooks.launch_hooks_active()
        if self.function is not None:
            return self._from_c_with_hooks if hooked else self._from_c
        # Given a tensor, Triton's launcher would ask the driver what `Gpu.require` has settled.
        on_gpu = [place for place, value in enumerate(values.values()) if _is_on_gpu(value)]
        return loaded.launcher(self.compiled, self._handle, on_gpu, hooked=hooked)

    def _handle(self, stream: Any) -> int:
        return raw_stream(self._index) if stream is None else getattr(stream, "cuda_stream", stream)

    def _from_c(self, grid: Grid, stream: Stream, values: Mapping[str, Any]) -> None:
        passed = tuple(map(values.__getitem__, self.spec.runtime_names))
        if self.function is None or not self.function.launch(grid, stream, passed):
            loaded.launcher(self.compiled, self._handle)(grid, stream, values)

    def _from_c_with_hooks(self, grid: Grid, stream: Stream, values: Mapping[str, Any]) -> None:
        handle = self._handle(stream)
        metadata, enter, leave = loaded.launch_hooks(self.compiled, grid, handle, values.values())
        if enter is not None:
            enter(metadata)
        self._from_c(grid, handle, values)
        if leave is not None:
            leave(metadata)

    def close(self) -> None:
        if self.unload is not None:
            self.unload()
            self.unload = self.function = None


class Gpu(Backend):
    def __init__(self, index: int) -> None:
        self._facts = devices.current_facts(index)
        self.index, self.name, self.target = index, self._facts.name, self._facts.target
        self.sm_count = self._facts.sm_count
        self.device = torch.device("cuda", index)

    def _can_reach(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cuda or tensor.is_pinned())

    def require(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device == self.device or (tensor.device.type == "cpu" and tensor.data_ptr() == 0):
            return
        if tensor.device.type in ("cpu", "cuda") and self._can_reach(tensor):
            return
        advice = "move it there" + (", or make its device the current one" if tensor.is_cuda else "")
        raise ValueError(
            f"argument {name!r} is on {tensor.device}, but the kernel runs on {self.device}: {advice}"
        )

    def load(self, build: Build, *, trial: bool = False) -> Program:
        binary = build.binary()
        spec = LaunchSpec.of(binary, build.variant)
        program = self.load_binary(binary, spec, build.compiled_kernel(), trial)
        program.variant = build.variant
        return program

    def load_binary(self, binary: Binary, spec: LaunchSpec, compiled: CompiledKernel, trial: bool) -> Program:
        loaded.load_with_triton(compiled)
        return GpuProgram(binary, spec, compiled, self.index)

    def preload(self, binary: Binary) -> bool:
        """Load it ahead of its first launch, or give `False` if only Triton can. Raises `ConfigFailure`."""
        return False

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if getattr(_timing, "active", False):  # a trial's hook called another tuned kernel
            yield
            return
        uuid = getattr(torch.cuda.get_device_properties(self.index), "uuid", self.index)
        with device_turn(str(uuid), wait=TURN_SECONDS):
            _timing.active = True
            try:
                yield
            finally:
                _timing.active = False

    @contextlib.contextmanager
    def clock(self, *, take_turn: bool) -> Iterator[Clock]:
        turn = self._turn() if take_turn else contextlib.nullcontext()
        with turn, contextlib.closing(EventClock(self.allocate(2 * self._facts.last_cache_bytes))) as clock:
            yield clock

    def on_stream(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        if isinstance(stream, int):
            stream = torch.cuda.ExternalStream(stream, self.device) if stream else torch.cuda.default_stream()
        return torch.cuda.stream(stream)

    def capturing(self, stream: Stream) -> bool:
        with self.on_stream(stream):
            capturing = torch.cuda.is_current_stream_capturing()
        return bool(capturing or torch.cuda.is_current_stream_capturing())

    def drain(self) -> None:
        """Only for the current stream, as synchronising the device would break any thread's capture."""
        if self.stuck:
            raise CachetuneError(f"an earlier config took {self.device} down; the process has to restart")
        torch.cuda.current_stream(self.index).synchronize()

    def settle(self, timeout: float) -> bool:
        done, started = torch.cuda.Event(), time.monotonic()
        done.record()
        while not done.query():
            waited = time.monotonic() - started
            if waited > timeout:
                return False
            if waited > 0.002:
                time.sleep(min(0.01, waited / 10))
        return True


class NvidiaGpu(Gpu):
    """One CUDA context."""

    def __init__(self, index: int, driver: Driver) -> None:
        super().__init__(index)
        self._driver, self._context = driver, driver.enter(index)
        self._max_shared = driver.max_shared(index)
        self._modules: dict[bytes, Module] = {}

    def _can_reach(self, tensor: torch.Tensor) -> bool:
        return self._driver.can_reach(tensor.data_ptr())

    def _require_room(self, spec: LaunchSpec) -> None:
        if spec.shared > self._max_shared:
            raise ConfigFailure.of(stages.too_much_shared(spec.shared, self._max_shared))
        columns = devices.tensor_memory_columns(self.target)
        if spec.tensor_memory > columns:
            raise ConfigFailure.of(shortage("tensor memory", spec.tensor_memory, columns, " columns"))

    def _module(self, code: bytes, spec: LaunchSpec, trial: bool) -> Module:
        self._require_room(spec)
        kept = None if trial else self._modules.get(code)
        module = kept or self._driver.load(code, spec.name, spec.shared, self._max_shared)
        if spec.threads > module.max_threads:
            if kept is None:
                self._unload(module)
            raise ConfigFailure.of(shortage("threads", spec.threads, module.max_threads))
        self._driver.allow_cluster(module, math.prod(spec.cluster))
        if not trial:
            self._modules[code] = module
        return module

    def _function(self, module: Module, spec: LaunchSpec) -> "Function | None":
        layout = spec.c_layout
        if native.extension is None or layout is None:
            return None
        return native.extension.Function(
            *(module.function, spec.threads, spec.shared, self.index, layout),
            maps=spec.maps,
            cluster=spec.cluster,
            dependent=spec.dependent,
            cooperative=spec.cooperative,
            scratch=spec.scratch,
            allocate=functools.partial(loaded.allocate_scratch, spec.scratch_alignment),
        )

    def load_binary(self, binary: Binary, spec: LaunchSpec, compiled: CompiledKernel, trial: bool) -> Program:
        """Trials get modules of their own to unload. The others stay, as a captured graph may use them."""
        if not isinstance(compiled, StoredKernel):  # Triton compiled it, so Triton loads it
            return super().load_binary(binary, spec, compiled, trial)
        compiled.announce("start")
        module = self._module(binary.code, spec, trial)
        compiled.adopt(module.handle, module.function, module.registers, module.spills, module.max_threads)
        compiled.announce("end")
        program = GpuProgram(binary, spec, compiled, self.index)
        if trial:
            program.unload = functools.partial(self._unload, module)
        program.function = self._function(module, spec)
        return program

    def preload(self, binary: Binary) -> bool:
        if binary.code not in self._modules:
            name, shared = binary.metadata["name"], binary.metadata["shared"]
            self._modules[binary.code] = self._driver.load(binary.code, name, shared, self._max_shared)
        return True

    def beside_captures(self) -> contextlib.AbstractContextManager[object]:
        return self._driver.relaxed()

    def drain(self) -> None:
        """Freeing memory waits for every stream, and unlike a synchronise it leaves captures alone."""
        with self.beside_captures():
            super().drain()
            with contextlib.suppress(MemoryError):
                self._driver.free(self._driver.allocate(1), self._context)

    def _unload(self, module: Module) -> None:
        if not self.stuck:  # unloading waits for the device
            with self.beside_captures():
                self._driver.unload(module)

    def _free(self, address: int) -> None:
        """A finalizer, which can run in any thread and at any time."""
        if not self.stuck:
            with self.beside_captures():
                self._driver.free(address, self._context)

    def allocate(self, size: int) -> torch.Tensor:
        """Straight from the driver if it has room, because torch's allocator would keep the memory."""
        try:
            address = self._driver.allocate(size)
        except MemoryError:
            return super().allocate(size)
        return torch.as_tensor(Allocation(address, size, self._free), device=self.device)

    @functools.cached_property
    def _comparison(self) -> Module | None:
        try:
            return self._driver.load(comparison.PTX, "differing", 0, self._max_shared)
        except ConfigFailure:  # the driver's compiler is missing or switched off
            return None

    def differing(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        fits = all(each.is_cuda and each.device == self.device for each in (left, right))
        aligned = all(each.data_ptr() % comparison.ALIGNMENT == 0 for each in (left, right))
        if not (fits and aligned) or self._comparison is None:
            return super().differing(left, right)
        flags = self.allocate(len(left) // comparison.BLOCK)
        pointers = [each.data_ptr() for each in (left, right, flags)]
        self._driver.launch(
            self._comparison, len(flags), comparison.THREADS, raw_stream(self.index), pointers
        )
        return flags

    @contextlib.contextmanager
    def clock(self, *, take_turn: bool) -> Iterator[Clock]:
        stack = self._driver.stack_size()
        try:
            with super().clock(take_turn=take_turn) as clock:
                yield clock
        finally:
            # The driver keeps the largest stack that any kernel needed, for every thread of the device.
            if not self.stuck and self._driver.stack_size() > stack:
                self._driver.set_stack_size(stack)
