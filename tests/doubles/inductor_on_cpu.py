"""Has the real Inductor write Triton kernels for CPU tensors, which a `SimulatedGpu` then runs."""

import types

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget

from cachetune._torch import inductor
from tests.doubles.simulated import SimulatedGpu


def smallest_wins(values):
    return sum(value for name, value in values.items() if "BLOCK" in name) + values["num_warps"]


def configured():
    return config.patch(compile_threads=1, cpu_backend="triton")


def plug_in(patch=setattr, **simulation):
    """Gives a list of the launches that stay with Inductor. Without a GPU those compute nothing."""
    left, tuner, has_gpu = [], triton_heuristics.CachingAutotuner, torch.cuda.is_available()
    run = tuner.run

    def noting(kernel, *args, **kwargs):
        left.append(kernel.fn.__name__)
        return run(kernel, *args, **kwargs) if has_gpu else None

    patch(tuner, "run", noting)
    if has_gpu:
        return left
    SimulatedGpu(smallest_wins, **simulation).plug_in(patch)
    patch(inductor, "DEVICE_TYPES", ("cpu",))
    patch(torch.utils._triton, "triton_hash_with_backend", lambda: "none")
    patch(torch.utils._triton, "has_triton", lambda: True)
    driver = types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    patch(triton.runtime.driver, "_active", driver)
    patch(triton_helpers, "set_driver_to_cpu", lambda: None)
    patch(triton_helpers, "set_driver_to_gpu", lambda: None)
    patch(tuner, "precompile", lambda *args, **kwargs: None)
    return left
