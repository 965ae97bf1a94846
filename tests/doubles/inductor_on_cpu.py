"""Has the real Inductor write Triton kernels for CPU tensors, which cachetune's interpreter then runs."""

import torch
from torch._dynamo import device_interface
from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics

from cachetune._torch import inductor


def plug_in(patch=setattr):
    """Gives a list of the kernels that stay with Inductor. Without a GPU those compute nothing."""
    left = []
    if torch.cuda.is_available():
        run = triton_heuristics.CachingAutotuner.run

        def noting(tuner, *args, **kwargs):
            left.append(tuner.fn.__name__)
            return run(tuner, *args, **kwargs)

        patch(triton_heuristics.CachingAutotuner, "run", noting)
        return left
    patch(config, "cpu_backend", "triton")
    patch(inductor, "DEVICE_TYPES", ("cpu",))
    patch(torch.utils._triton, "triton_hash_with_backend", lambda: "none")
    patch(torch.utils._triton, "has_triton", lambda: True)
    patch(
        device_interface.CpuInterface, "raise_if_triton_unavailable", staticmethod(lambda device=None: None)
    )
    patch(triton_helpers, "set_driver_to_cpu", lambda: None)
    patch(triton_helpers, "set_driver_to_gpu", lambda: None)
    patch(triton_heuristics.CachingAutotuner, "precompile", lambda *args, **kwargs: None)
    patch(
        triton_heuristics.CachingAutotuner,
        "run",
        lambda tuner, *args, **kwargs: left.append(tuner.fn.__name__),
    )
    return left
