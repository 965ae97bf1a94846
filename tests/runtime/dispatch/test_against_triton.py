"""The C dispatcher against Triton's own binder, on random signatures and values."""

import ctypes
import random

import pytest
import torch
from triton.runtime.jit import create_function_from_signature

from cachetune._triton.kernel import Kernel, compiler_backend
from cachetune.runtime.binder import Binder
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.routes import Route
from cachetune.runtime.launch_spec import LaunchSpec
from tests.runtime.dispatch.random_calls import random_calls, random_kernel

C_TYPES = {
    "i1": ctypes.c_int8,
    "u1": ctypes.c_uint8,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}


def packed(kind, value):
    """What Triton's launcher would pass for one argument."""
    if isinstance(kind, tuple):
        return [data for pair in zip(kind, value, strict=True) for data in packed(*pair)]
    if kind == "constexpr":
        return []
    return [bytes(ctypes.c_uint64(value.data_ptr()) if kind.startswith("*") else C_TYPES[kind](value))]


def readable(value):
    plain = (torch.Tensor, torch.nn.Parameter, int, float, bool, type(None))
    return all(map(readable, value)) if type(value) is tuple else type(value) in plain


class Harness:
    """A dispatcher whose slow path only notes how Triton specialised the call."""

    def __init__(self, jit, driver):
        self.kernel, self.last, self.routes = Kernel(jit), driver.last, []
        self.binder = create_function_from_signature(
            jit.signature, jit.params, compiler_backend(driver.target)
        )
        self.runtime = [p.name for p in jit.params if not p.is_constexpr]
        self.dispatcher = make_dispatcher(Binder(self.kernel), self.slow, (), None)

    def bind(self, args, keywords):
        values, specialization, options = self.binder(*args, **keywords)
        signature = {name: kind for name, (kind, _) in zip(values, specialization, strict=True)}
        return values, signature, repr((specialization, options))  # as text, 1, True and 1.0 differ

    def slow(self, args, keywords, grid):
        values, signature, identity = self.bind(args, keywords)
        kinds = LaunchSpec("kernel", signature, self.runtime, 128, 0, 0, 1, (), 0).c_layout
        if kinds is None or not all(readable(values[name]) for name in self.runtime):
            return None, Route(lambda *call: None, None, None, {}, ())
        self.routes.append(identity)
        return None, Route(
            native.extension.Function(len(self.routes), 128, 0, 0, kinds), identity, None, {}, ()
        )

    def check(self, args, keywords):
        """Gives whether the call used a route that an earlier one made, and whether it was direct."""
        values, signature, identity = self.bind(args, keywords)
        launch = self.dispatcher.bind((3, 2))
        shared = launch(*args, **keywords)
        assert shared in (None, identity)
        if launch(*args, **keywords) is None:
            return False, False
        assert self.routes[self.last.function - 1] == identity
        expected = [data for name in self.runtime for data in packed(signature[name], values[name])]
        expected += [bytes(8)] * 2  # the scratch pointers
        self.last.sizes[: len(expected)], self.last.parameter_count = list(map(len, expected)), len(expected)
        try:
            launch(*args, **keywords)
        finally:
            self.last.parameter_count = 0
        assert self.last.parameters[: len(expected)] == [int.from_bytes(data, "little") for data in expected]
        assert list(self.last.grid) == [3, 2, 1]
        return shared is not None, True


@pytest.mark.parametrize("seed", range(8))
def test_calls_share_a_route_only_if_triton_specialises_them_alike(driver, seed):
    source, outcomes = random.Random(seed), []
    for _ in range(40):
        jit, parameters = random_kernel(source)
        harness = Harness(jit, driver)
        for args, keywords in random_calls(source, parameters, 150):
            try:
                outcomes.append(harness.check(args, keywords))
            except AssertionError as error:
                raise AssertionError(f"{jit.src} called with {args} and {keywords}") from error
    shared, direct = map(sum, zip(*outcomes, strict=True))
    assert shared > len(outcomes) // 4 and direct > len(outcomes) // 2
