"""GPUs. Any that Triton drives is loaded and launched by Triton; NVIDIA's also have a direct path."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton

from cachetune._triton import hooks, loaded, stages
from cachetune._triton.kernel import Variant
from cachetune.compiler import builds as compiler
from cachetune.core import devices
from cachetune.core.errors import CachetuneError
from cachetune.core.records import Binary, ConfigFailure, FailureKind
from cachetune.core.settings import Settings
from cachetune.runtime.backends.base import Backend, Clock, Grid, Program, Sample
from cachetune.runtime.backends.clock import EventClock
from cachetune.runtime.backends.driver import Allocation, Driver, Module
from cachetune.runtime.dispatch import native
from cachetune.store import device_turn, open_store

TURN_SECONDS = 60.0
"""How long a search waits for another's trials on the same GPU, before it times beside them."""

_NEEDS_TRITON = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
_timing = threading.local()


def raw_stream(index: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(index))


def allocate_scratch_with_torch() -> None:
    """For processes of cachetune's own, where the program's call of `triton.set_allocator` has not run."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))


class GpuProgram(Program):
    def __init__(self, variant: Variant, binary: Binary, compiled: Any, index: int) -> None:
        super().__init__(variant, binary)
        self.compiled, self._index = compiled, index
        self.registers, self.spills = compiled.n_regs, compiled.n_spills
        self.runtime_names = [p.name for p in variant.kernel.parameters.values() if not p.constexpr]
        self.unload: Any = None

    def launch(self, grid: Grid, stream: Any, values: Mapping[str, Any]) -> None:
        direct = self.function is not None and not hooks.launch_hooks_active()
        if direct and self.function.launch(
            grid, stream, tuple([values[name] for name in self.runtime_names])
        ):
            return
        handle = raw_stream(self._index) if stream is None else getattr(stream, "cuda_stream", stream)
        loaded.launch_with_triton(self.compiled, grid, handle, values.values())

    def close(self) -> None:
        if self.unload is not None:
            self.unload()
            self.unload = self.function = None


class Gpu(Backend):
    def __init__(self, index: int) -> None:
        self._facts = devices.current_facts(index)
        self.index, self.name, self.target = index, self._facts.name, self._facts.target
        self.device = torch.device("cuda", index)

    def _can_reach(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda or tensor.is_pinned())

    def admits(self, name: str, tensor: Any) -> bool:
        if tensor.device == self.device or (tensor.device.type == "cpu" and tensor.data_ptr() == 0):
            return True
        if tensor.device.type in ("cpu", "cuda") and self._can_reach(tensor):
            return False
        advice = "move it there" + (", or make its device the current one" if tensor.is_cuda else "")
        raise ValueError(
            f"argument {name!r} is on {tensor.device}, but the kernel runs on {self.device}: {advice}"
        )

    def request(
        self, variant: Variant, config: str, settings: Settings, *, urgent: bool = False
    ) -> compiler.Build:
        return compiler.request(variant, config, settings, urgent=urgent)

    def _stored(self, variant: Variant, binary: Binary, settings: Settings) -> loaded.StoredKernel:
        return loaded.StoredKernel(
            variant, binary, lambda: open_store(settings).get_stages(binary.key.digest)
        )

    def load(
        self, variant: Variant, build: compiler.Build, settings: Settings, *, trial: bool = False
    ) -> Program:
        binary = build.binary()
        compiled = build.compiled or self._stored(variant, binary, settings)
        loaded.load_with_triton(compiled)
        return GpuProgram(variant, binary, compiled, self.index)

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
        with turn, contextlib.closing(EventClock(self.allocate(2 * self._facts.l2_bytes))) as clock:
            yield clock

    def bench(self, sample: Sample) -> float:
        from triton.testing import do_bench

        def once() -> None:
            sample.before()
            sample.launch()
            sample.after()

        return float(do_bench(once, return_mode="median"))

    def on_stream(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        if isinstance(stream, int):
            stream = torch.cuda.ExternalStream(stream, self.device) if stream else torch.cuda.default_stream()
        return torch.cuda.stream(stream)

    def capturing(self, stream: Any) -> bool:
        with self.on_stream(stream):
            capturing = torch.cuda.is_current_stream_capturing()
        return bool(capturing or torch.cuda.is_current_stream_capturing())

    def drain(self) -> None:
        if self.stuck:
            raise CachetuneError(f"an earlier config took {self.device} down; the process has to restart")
        torch.cuda.synchronize(self.index)

    def settle(self, timeout: float) -> bool:
        done, started = torch.cuda.Event(), time.monotonic()
        done.record()
        while not done.query():
            if (waited := time.monotonic() - started) > timeout:
                return False
            if waited > 0.002:
                time.sleep(min(0.01, waited / 10))
        return True


class NvidiaGpu(Gpu):
    """One CUDA context."""

    def __init__(self, index: int, driver: Driver) -> None:
        super().__init__(index)
        self._driver = driver
        self._max_shared = driver.max_shared(index)
        self._modules: dict[bytes, Module] = {}

    def _can_reach(self, tensor: Any) -> bool:
        return self._driver.can_reach(tensor.data_ptr())

    def _load_module(self, binary: Binary) -> Module:
        metadata = binary.metadata
        if metadata["shared"] > self._max_shared:
            failure = stages.too_much_shared(metadata["shared"], self._max_shared)
            raise ConfigFailure(failure.kind, failure.reason)
        if (columns := metadata.get("tmem_size") or 0) > devices.TENSOR_MEMORY_COLUMNS:
            raise ConfigFailure(
                FailureKind.RESOURCES, f"out of resource: tensor memory (needs {columns} columns of 512)"
            )
        module = self._driver.load(binary.code, metadata["name"], metadata["shared"], self._max_shared)
        if (threads := 32 * metadata["num_warps"]) > module.max_threads:
            self._driver.unload(module)
            raise ConfigFailure(
                FailureKind.RESOURCES, f"out of resource: threads (needs {threads} of {module.max_threads})"
            )
        return module

    def load(
        self, variant: Variant, build: compiler.Build, settings: Settings, *, trial: bool = False
    ) -> Program:
        if build.compiled is not None:
            return super().load(variant, build, settings)
        binary = build.binary()
        compiled, metadata = self._stored(variant, binary, settings), binary.metadata
        compiled.announce("start")
        # Trials get modules of their own to unload. The others stay, as a captured graph may use them.
        module = (None if trial else self._modules.get(binary.code)) or self._load_module(binary)
        if not trial:
            self._modules[binary.code] = module
        compiled.module, compiled.function, compiled.n_max_threads = (
            module.handle,
            module.function,
            module.max_threads,
        )
        compiled.n_regs, compiled.n_spills = module.registers, module.spills
        compiled.announce("end")
        program = GpuProgram(variant, binary, compiled, self.index)
        program.unload = functools.partial(self._release, self._driver.unload, module) if trial else None
        kinds = native.parameter_kinds(variant.signature, program.runtime_names)
        plain = metadata["num_ctas"] == 1 and not any(metadata.get(name) for name in _NEEDS_TRITON)
        if native.extension is not None and kinds is not None and plain:
            threads = 32 * metadata["num_warps"]
            program.function = native.extension.Function(
                module.function, threads, metadata["shared"], self.index, kinds
            )
        return program

    def _release(self, release: Any, resource: Any) -> None:
        if not self.stuck:  # freeing waits for the device
            release(resource)

    def _free(self, address: int) -> None:
        self.drain()
        self._driver.free(address)

    def allocate(self, size: int) -> Any:
        """Straight from the driver if it has room, because torch's allocator would keep the memory."""
        try:
            address = self._driver.allocate(size)
        except MemoryError:
            return super().allocate(size)
        allocation = Allocation(address, size, functools.partial(self._release, self._free))
        return torch.as_tensor(allocation, device=self.device)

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
