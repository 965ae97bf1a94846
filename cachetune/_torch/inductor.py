"""All of cachetune's hooks into Inductor. tests/_torch/test_inductor.py pins down what they assume.

A graph that is compiled within `marked` has a mark in its config, and so in the keys of Inductor's
caches. Code generation copies the mark into each kernel's source. Whenever such a source is loaded, be it
from a cache or for a backward pass, it is offered to cachetune before Inductor compiles it.
"""

import contextlib
import dataclasses
import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from cachetune.core.patching import Method, Patch

KNOWN = ("2.11", "2.12", "2.13")
DEVICE_TYPES = ("cuda", "hip")

_MARK = "cachetune"
_MARKED_IN = "unsafe_marked_cacheable_functions"
"""A dict of texts in Inductor's config, which is there to be part of its caches' keys."""
_DECORATOR = re.compile(r"^@triton_heuristics\.(\w+)\($.*?^\)\n(?=@triton\.jit$)", re.MULTILINE | re.DOTALL)
_SETS_DRIVER = re.compile(r"^triton_helpers\.set_driver_to_\w+\(\)\n", re.MULTILINE)

_lock = threading.Lock()
_patches: list[Patch] = []
_latest: list[int] = []
"""Dynamo's numbers for the users' kernels in the graph that was marked last."""


def is_known() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in KNOWN


@dataclasses.dataclass(frozen=True)
class Offered:
    """A kernel's module as Inductor has written it."""

    name: str
    source: str

    @functools.cached_property
    def decorator(self) -> str | None:
        found = _DECORATOR.search(self.source)
        return None if found is None else found[1]

    def with_decorator(self, text: str) -> str:
        """The source, which then needs no GPU to be imported."""
        return _SETS_DRIVER.sub("", _DECORATOR.sub(lambda found: text, self.source, count=1))

    @functools.cached_property
    def tuner(self) -> Any:
        """Inductor's own. It compiles when it is first run."""
        from torch._inductor.codecache import PyCodeCache

        return getattr(PyCodeCache.load(self.source), self.name)

    @property
    def triton_meta(self) -> dict[str, Any]:
        return self.tuner.triton_meta

    @property
    def inductor_meta(self) -> dict[str, Any]:
        return self.tuner.inductor_meta

    @property
    def size_hints(self) -> dict[str, int] | None:
        return self.tuner.size_hints

    @property
    def least_per_thread(self) -> int:
        """Of a pointwise kernel's elements."""
        found = re.search(r"min_elem_per_thread=([0-9]+)", self.source)
        return 0 if found is None else int(found[1])

    @property
    def device(self) -> Any:
        """It has `type`, `index`, `cc` and `multi_processor_count`."""
        return self.tuner.device_props

    def configs(self) -> list[dict[str, Any]]:
        """Those that Inductor would time, with their launch options. None are left once it has compiled."""
        listed = [
            {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
            for config in self.tuner.configs or ()
        ]
        if self.decorator == "reduction" and self.inductor_meta.get("dynamic_scale_rblock", True):
            return listed + [_with_half_the_step(each) for each in listed if self._may_be_scaled(each)]
        return listed

    def _may_be_scaled(self, config: Mapping[str, int]) -> bool:
        """Inductor also goes by the registers that the binary turns out to use."""
        programs = self.tuner.size_hints["x"] / config.get("XBLOCK", 1)
        step = math.prod(block for name, block in config.items() if name.startswith("R"))
        return step > 64 and programs > self.device.multi_processor_count

    def precomputed_grids(self) -> list[tuple[dict[str, Any], Callable[..., Any]]]:
        """Of a user's tuned kernel: each config, and its grid as a function of a call's extra arguments."""
        extra = ", ".join(self.inductor_meta.get("extra_launcher_args", ()))
        scope = {"math": math, "torch": torch}
        return [
            (each["config"], eval(f"lambda {extra}: ({', '.join(each['python'])})", scope))
            for each in self.inductor_meta.get("precomputed_grids", ())
        ]

    def is_copy_of(self, jitted: Any) -> bool:
        """Whether it has the text of this function, of its callees and of the constants that they read."""
        from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code

        if not self.name.startswith(jitted.__name__):
            return False
        text = user_defined_triton_kernel_transitive_closure_source_code(jitted)
        expected = _lines(text.replace(f"def {jitted.__name__}(", f"def {self.name}(", 1))
        return _lines(self.source)[-len(expected) :] == expected


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def _with_half_the_step(config: dict[str, int]) -> dict[str, int]:
    largest = max((name for name in config if name.startswith("R")), key=config.__getitem__)
    return {**config, largest: config[largest] // 2}


def traced_kernels() -> list[Any]:
    """The users' kernels that a graph may call, and Dynamo's copies of them. The latest graph's are first."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
    from torch._library.triton import triton_ops_to_kernels

    of_operators = [kernel for kernels in list(triton_ops_to_kernels.values()) for kernel in kernels]
    known = dict(kernel_side_table.id_to_kernel)
    return [*(known[number] for number in _latest if number in known), *of_operators, *known.values()]


def _is_wanted() -> bool:
    """With any of these options, Inductor needs tuners of its own, or has been told how to choose."""
    from torch._inductor import config

    needs_its_own = (
        config.cpp_wrapper,
        config.fx_wrapper,
        config.benchmark_kernel,
        config.profile_bandwidth,
        config.autotune_lookup_table,
        config.triton.multi_kernel,
        config.triton.store_cubin,
        config.triton.proton_profiling,
    )
    return _MARK in getattr(config, _MARKED_IN) and not any(needs_its_own)


def _marking(patch: Patch) -> Method:
    def inductor_meta_common() -> dict[str, Any]:
        return patch.previous() | ({_MARK: True} if _is_wanted() else {})

    return inductor_meta_common


def _offering(take: Callable[[Offered], Any], patch: Patch) -> Method:
    def triton(compiler: Any, /, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor import async_compile
        from torch.utils._python_dispatch import _disable_current_modes

        as_usual = functools.partial(patch.previous, compiler, kernel_name, source_code, *args, **kwargs)
        if f"{_MARK!r}: True" not in source_code:
            return as_usual()
        # From torch 2.12 on, the options that ask for eager's bits also change libdevice.
        getattr(async_compile, "_set_triton_libdevice_path", lambda: None)()
        with _disable_current_modes():
            taken = take(Offered(kernel_name, source_code))
        return as_usual() if taken is None else taken

    return triton


def hook(take: Callable[[Offered], Any]) -> None:
    """`take` gives an object with `run(*args, stream)`, or `None` for a kernel that stays with Inductor.

    The hooks stay for good, since a backward pass may be compiled at any time. They leave other graphs alone.
    """
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.triton import TritonKernel

    with _lock:
        if not _patches:
            _patches.append(Patch(AsyncCompile, "triton", functools.partial(_offering, take)))
            _patches.append(Patch(TritonKernel, "inductor_meta_common", _marking))
            TritonKernel.inductor_meta_common = staticmethod(_patches[-1].function)


def compile_plainly(graph: Any, inputs: Any, mode: str | None, options: Mapping[str, Any] | None) -> Any:
    """Through Inductor's documented functions alone."""
    import torch._inductor

    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return torch._inductor.compile(
        graph, inputs, torch._inductor.list_mode_options(mode or "default") | given
    )


def default_backend(mode: str | None, options: Mapping[str, Any] | None) -> Any:
    """What `torch.compile` calls for a graph if it is given no backend."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


@contextlib.contextmanager
def marked(backend: Any, graph: Any) -> Iterator[None]:
    """Within the block, this default backend marks the graph when it compiles it."""
    from torch._inductor import config

    parts = [each.graph for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]
    nodes = [node for part in parts for node in part.nodes]
    _latest[:] = [node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs]
    own = backend.config
    backend.config = {**own, _MARKED_IN: {**own.get(_MARKED_IN, getattr(config, _MARKED_IN)), _MARK: "1"}}
    try:
        yield
    finally:
        backend.config = own


def around_default_backend(make: Callable[[Patch], Method]) -> Patch:
    """Wraps its `__call__(backend, graph, inputs)`. This imports nothing."""
    return Patch(torch._TorchCompileInductorWrapper, "__call__", make)


def reset_cuda_graphs() -> None:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is not None:
        trees.reset_cudagraph_trees()
