"""Where Triton launches a kernel without passing `JITFunction.run`."""

import sys

_METHODS = (
    ("triton.backends.nvidia.driver", "CudaLauncher", "__call__"),
    ("triton.backends.amd.driver", "HIPLauncher", "__call__"),
    ("triton.runtime.interpreter", "GridExecutor", "__call__"),
)


def launching_methods() -> list[tuple[type, str]]:
    """Those of compiled kernels and of the interpreter, each by class and name."""
    return [
        (getattr(sys.modules[module], kind), name) for module, kind, name in _METHODS if module in sys.modules
    ]
