"""The dispatchers against Triton's own binder, on random signatures and values."""

import ctypes
import random
import struct

import pytest
import torch
import triton.language as tl
from triton.runtime.jit import create_function_from_signature

from cachetune._triton.arguments import DESCRIPTORS_ROUND
from cachetune._triton.kernel import Kernel, compiler_backend
from cachetune.core import Target
from cachetune.runtime.binder import Binder
from cachetune.runtime.dispatch import native, python_keys
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.routes import Route
from cachetune.runtime.launch_spec import LaunchSpec, MapSpec
from tests.runtime.dispatch.random_calls import jit, random_calls, random_kernel

CODES = {"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "fp16": "e", "fp64": "d"}
CODES |= {"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}


def flattened(kind, value):
    if not isinstance(kind, tuple):
        return [(kind, value)]
    return [leaf for pair in zip(kind, value, strict=True) for leaf in flattened(*pair)]


def map_spec(descriptor):
    return MapSpec(6, descriptor.base.element_size(), 2, tuple(descriptor.block_shape))


def tensor_map(descriptor):
    """As the stand-in for the driver writes it."""
    spec, rank = map_spec(descriptor), len(descriptor.shape)
    head = bytes([spec.dtype, rank, 0, spec.swizzle, 2, descriptor.padding == "nan", 0, 0])
    axes = [size << 32 | block << 8 | 1 for size, block in zip(descriptor.shape, spec.block, strict=True)]
    strides = [stride * spec.item_size for stride in descriptor.strides[:-1]]
    words = [*axes[::-1], *[0] * (6 - rank), *strides[::-1], *[0] * (8 - rank)]
    return struct.pack("QQ8s13Q", descriptor.base.data_ptr(), 1 << 21, head, *words)


def packed(kind, value, mapped):
    """What Triton's launcher would pass for one leaf."""
    if kind == "constexpr":
        return []
    if kind.startswith("tensordesc"):
        wide = [struct.pack("q", size) for size in (*value.shape, *value.strides)]
        flags = [bytes([value.padding == "nan"]), *[b"\0"] * DESCRIPTORS_ROUND]
        start = [tensor_map(value)] if mapped else [*packed("*", value.base, False), *wide, *flags]
        return [*start, *(struct.pack("i", size) for size in value.shape), *wide[len(value.shape) :]]
    if kind in ("fp32", "bf16"):
        return [bytes(ctypes.c_float(value))[2 * (kind == "bf16") :]]
    return [struct.pack("Q", value.data_ptr()) if kind.startswith("*") else struct.pack(CODES[kind], value)]


def exactly(value):
    """Text in which 1, True and 1.0 differ, as do the classes of tuples."""
    if isinstance(value, tl.constexpr):
        return f"constexpr({exactly(value.value)})"
    if isinstance(value, (tuple, list)):
        return f"{type(value).__name__}({', '.join(map(exactly, value))})"
    return f"{type(value).__name__} {value!r}"


class Harness:
    """A dispatcher whose slow path only notes how Triton specialised the call."""

    def __init__(self, function, driver, target, mapped=False):
        self.driver, self.mapped, self.routes = driver, mapped, []
        self.binder = create_function_from_signature(
            function.signature, function.params, compiler_backend(target)
        )
        self.runtime = [p.name for p in function.params if not p.is_constexpr]
        self.dispatcher = make_dispatcher(Binder(Kernel(function)), self.slow, (), None)

    def bind(self, args, keywords):
        values, specialization, options = self.binder(*args, **keywords)
        signature = {name: kind for name, (kind, _) in zip(values, specialization, strict=True)}
        leaves = [leaf for name in self.runtime for leaf in flattened(signature[name], values[name])]
        return leaves, signature, exactly([specialization, list(options.items())])

    def slow(self, args, keywords, grid):
        leaves, signature, identity = self.bind(args, keywords)
        self.routes.append(identity)
        if native.extension is None:
            return None, Route(lambda *call: identity, identity, None, {}, ())
        maps = tuple(
            map_spec(value) for kind, value in leaves if self.mapped and kind.startswith("tensordesc")
        )
        layout = LaunchSpec("kernel", signature, self.runtime, 128, 0, maps=maps).c_layout
        function = native.extension.Function(len(self.routes), 128, 0, 0, layout, maps=maps)
        return None, Route(function, identity, None, {}, ())

    def check(self, args, keywords):
        """Gives whether the call used a route that an earlier one made."""
        leaves, _, identity = self.bind(args, keywords)
        launch, last = self.dispatcher.bind((3, 2)), self.driver.last
        shared = launch(*args, **keywords)
        assert shared in (None, identity)
        assert launch(*args, **keywords) == identity
        if native.extension is not None:
            expected = [data for leaf in leaves for data in packed(*leaf, self.mapped)]
            expected += [bytes(8)] * 2  # the scratch pointers
            assert (
                self.driver.captured(lambda: launch(*args, **keywords), list(map(len, expected))) == expected
            )
            assert (self.routes[last.function - 1], list(last.grid)) == (identity, [3, 2, 1])
        return shared is not None


def check_random_kernels(driver, seed, target):
    source, shared = random.Random(seed), []
    for _ in range(40):
        function, parameters = random_kernel(source)
        harness = Harness(function, driver, target, mapped=source.random() < 0.7)
        for args, keywords in random_calls(source, parameters, 150):
            try:
                shared.append(harness.check(args, keywords))
            except AssertionError as error:
                raise AssertionError(f"{function.src} called with {args} and {keywords}") from error
    assert sum(shared) > len(shared) // 10


@pytest.mark.parametrize("seed", range(8))
def test_calls_share_a_route_only_if_triton_specialises_them_alike(driver, seed):
    check_random_kernels(driver, seed, driver.target)


@pytest.mark.parametrize("seed", range(4))
def test_the_dispatcher_in_python_does_the_same(driver, monkeypatch, seed):
    with monkeypatch.context() as patch:
        patch.setattr(native, "extension", None)
        check_random_kernels(driver, seed, driver.target)


def test_on_amd_a_storage_of_2_gib_gets_a_route_of_its_own(driver, monkeypatch):
    class Ranged(torch.Tensor):
        def ptr_range(self):
            return self.numel()

    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "1")  # off by default in Triton 3.5
    small, large = torch.zeros(16, dtype=torch.int8), torch.empty(2**31, dtype=torch.int8)
    with monkeypatch.context() as patch:
        patch.setattr(native, "extension", None)
        patch.setattr(python_keys, "marks_small_storages", True)
        harness = Harness(jit("def kernel(x):\n    pass\n"), driver, Target("hip", "gfx942", 64))
        for x in (small, large[:16], large[:16].as_subclass(Ranged), large.as_subclass(Ranged)):
            assert not harness.check([x], {})
    assert len(set(harness.routes)) == 2
