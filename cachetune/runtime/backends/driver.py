"""The few calls that cachetune makes to the CUDA driver.

Going to it directly keeps Triton's driver module, which needs a C compiler and a hash of Triton's
library, out of a warm start.
"""

import contextlib
import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from cachetune.core import ConfigFailure, FailureKind

# From cuda.h.
_OUT_OF_MEMORY = 2
_BAD_IMAGE = (1, 200, 209, 218, 222, 300, 500)
_FUNCTION_MAX_THREADS, _FUNCTION_STATIC_SHARED, _FUNCTION_LOCAL_BYTES, _FUNCTION_REGISTERS = 0, 1, 3, 4
_FUNCTION_MAX_DYNAMIC_SHARED = 8
_FUNCTION_ANY_CLUSTER = 14
_LARGEST_PORTABLE_CLUSTER = 8
_DEVICE_MAX_SHARED_OPT_IN = 97
_PREFER_SHARED = 1
_LIMIT_STACK_SIZE = 0
_POINTER_ON_DEVICE = 3
_CAPTURE_RELAXED = 2
_SHARED_WITHOUT_OPT_IN = 48 * 1024


class DriverError(RuntimeError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class Module:
    handle: int
    function: int
    registers: int
    spills: int
    max_threads: int


class Allocation:
    """Device memory that torch can wrap, and that goes back to the driver with its last tensor."""

    def __init__(self, address: int, size: int, free: Callable[[int], None]) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        weakref.finalize(self, free, address).atexit = False


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.library, name)(*arguments)
        if status:
            text = c_char_p()
            self.library.cuGetErrorString(status, ctypes.byref(text))
            message = f"CUDA error {status} in {name}: {(text.value or b'unknown error').decode()}"
            raise MemoryError(message) if status == _OUT_OF_MEMORY else DriverError(message, status)

    def _get(self, name: str, kind: Any, *arguments: Any) -> int:
        result = kind()
        self._call(name, ctypes.byref(result), *arguments)
        return int(result.value or 0)

    def enter(self, index: int) -> int:
        """Give this thread a context on the device, as a new thread has none yet, and return it."""
        context = self._get("cuCtxGetCurrent", c_void_p)
        if not context or self._get("cuCtxGetDevice", c_int) != index:
            device = self._get("cuDeviceGet", c_int, index)
            context = self._get("cuDevicePrimaryCtxRetain", c_void_p, device)
            self._call("cuCtxSetCurrent", c_void_p(context))
        return context

    def max_shared(self, index: int) -> int:
        return self._get("cuDeviceGetAttribute", c_int, _DEVICE_MAX_SHARED_OPT_IN, index)

    def _attribute(self, function: int, which: int) -> int:
        return self._get("cuFuncGetAttribute", c_int, which, c_void_p(function))

    def load(self, code: bytes, name: str, shared: int, max_shared: int) -> Module:
        try:
            handle = self._get("cuModuleLoadData", c_void_p, code)
            function = self._get("cuModuleGetFunction", c_void_p, c_void_p(handle), name.encode())
            if shared > _SHARED_WITHOUT_OPT_IN:
                dynamic = max_shared - self._attribute(function, _FUNCTION_STATIC_SHARED)
                self._call("cuFuncSetCacheConfig", c_void_p(function), _PREFER_SHARED)
                self._call("cuFuncSetAttribute", c_void_p(function), _FUNCTION_MAX_DYNAMIC_SHARED, dynamic)
            registers = self._attribute(function, _FUNCTION_REGISTERS)
            spills = self._attribute(function, _FUNCTION_LOCAL_BYTES) // 4
            max_threads = self._attribute(function, _FUNCTION_MAX_THREADS)
            return Module(handle, function, registers, spills, max_threads)
        except DriverError as error:
            kind = FailureKind.LAUNCH if error.status in _BAD_IMAGE else FailureKind.MACHINE
            raise ConfigFailure(kind, f"the driver cannot load it: {error}") from error

    def allow_cluster(self, module: Module, blocks: int) -> None:
        if blocks > _LARGEST_PORTABLE_CLUSTER:
            self._call("cuFuncSetAttribute", c_void_p(module.function), _FUNCTION_ANY_CLUSTER, 1)

    def launch(self, module: Module, blocks: int, threads: int, stream: int, pointers: Sequence[int]) -> None:
        """For a kernel of cachetune's own."""
        values = [c_uint64(pointer) for pointer in pointers]
        parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (blocks, 1, 1, threads, 1, 1)
        self._call("cuLaunchKernel", c_void_p(module.function), *shape, 0, c_void_p(stream), parameters, None)

    def unload(self, module: Module) -> None:
        self.library.cuModuleUnload(c_void_p(module.handle))

    def allocate(self, size: int) -> int:
        return self._get("cuMemAlloc_v2", c_uint64, c_size_t(size))

    def free(self, address: int, context: int) -> None:
        """Waits for the kernels under way. This thread may have another context, or none."""
        if self.library.cuCtxPushCurrent_v2(c_void_p(context)) == 0:
            self.library.cuMemFree_v2(c_uint64(address))
            self.library.cuCtxPopCurrent_v2(ctypes.byref(c_void_p()))

    @contextlib.contextmanager
    def relaxed(self) -> Iterator[None]:
        """Outside this, an allocation, a free or a wait ends another thread's capture in `global` mode."""
        mode = c_int(_CAPTURE_RELAXED)
        self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def can_reach(self, address: int) -> bool:
        """Whether kernels in the current context can use this very address."""
        try:
            mapped = self._get("cuPointerGetAttribute", c_uint64, _POINTER_ON_DEVICE, c_uint64(address))
        except DriverError:
            return False
        return mapped == address

    def stack_size(self) -> int:
        return self._get("cuCtxGetLimit", c_size_t, _LIMIT_STACK_SIZE)

    def set_stack_size(self, size: int) -> None:
        self._call("cuCtxSetLimit", _LIMIT_STACK_SIZE, c_size_t(size))
