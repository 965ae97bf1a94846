"""Shows a plain kernel's binaries in its `device_caches`, where libraries look for them and clear them."""

import weakref
from typing import Any

from triton.compiler import CompiledKernel, compile as triton_compile

from cachetune._triton import listeners
from cachetune._triton.kernel import Kernel, Variant, compiler_backend
from cachetune.core import Guard, Target
from cachetune.core.guards import watch


class DeviceCaches:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._shown: weakref.WeakSet[CompiledKernel] = weakref.WeakSet()
        self._displaced: list[CompiledKernel] = []
        """Triton's own, which it would unload if they were let go, although a graph may name them."""

    def _kernels(self, device: int, target: Target) -> dict[str, Any]:
        """One device's table, set up as by Triton. Its `create_binder` would start Triton's driver."""
        jit, backend = self._kernel.jit, compiler_backend(target)
        if device not in jit.device_caches:
            source = self._kernel.source_type()
            vars(jit).update(CompiledKernel=CompiledKernel, compile=triton_compile, ASTSource=source)
            jit.device_caches[device] = ({}, {}, backend.target, backend, self._kernel.binder(target))
        kernels: dict[str, Any] = jit.device_caches[device][0]
        return kernels

    def find(self, variant: Variant) -> Any:
        """Whatever is under the variant's key on the current device, or `None`."""
        return self._kernels(listeners.current_device(), variant.target).get(listeners.cache_key(variant))

    def show(self, variant: Variant, compiled: CompiledKernel) -> tuple[Guard, ...]:
        """Put it under Triton's key. The guards hold until someone takes it out."""
        jit, device, key = self._kernel.jit, listeners.current_device(), listeners.cache_key(variant)
        kernels = self._kernels(device, variant.target)
        found = kernels.setdefault(key, compiled)
        # A copy of the function shares its tables, and each would otherwise undo the other's guards.
        is_alike = type(found) is type(compiled) and found.hash == compiled.hash
        if not (is_alike and found.function == compiled.function):
            if found not in self._shown:
                self._displaced.append(found)
            kernels[key] = compiled
        self._shown.add(compiled)
        return watch(jit, "device_caches"), watch(jit.device_caches, device), watch(kernels, key)

    def withdraw(self) -> bool:
        """Take them out, as Triton could not tell when they go out of date. Says whether there were any."""
        if not self._shown:
            return False
        for kernels, *_ in list(self._kernel.jit.device_caches.values()):
            for key, found in list(kernels.items()):
                if found in self._shown:
                    del kernels[key]
        self._shown.clear()
        return True
