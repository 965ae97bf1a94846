"""Warm launches with heuristics and hooks, and the way from `kernel[grid]` to the dispatcher."""

import copy
import enum
import gc
import sys
import types
import weakref

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.in_python import PythonDispatcher
from cachetune.runtime.dispatch.routes import Route
from tests import kernels
from tests.doubles.simulated import SimulatedGpu
from tests.kernels import blocks, covering

X = torch.zeros(64)


@pytest.fixture
def installed(driver):
    cachetune.install()
    yield driver
    cachetune.uninstall()


@pytest.fixture(params=["C", "Python"])
def interpreted(request, driver, monkeypatch):
    """Under `install()`, with routes kept by each dispatcher, and kernels that really run."""
    with monkeypatch.context() as patch:
        if request.param == "Python":
            patch.setattr(native, "extension", None)
        cachetune.install()
        yield SimulatedGpu(cost=lambda settings: settings["BLOCK"]).plug_in(patch.setattr)
        cachetune.uninstall()


def bump():
    return triton.jit(kernels.bump.fn)


def step(values):
    return values["n"] // 8


def hook(values):
    pass


def frames(call):
    """The Python functions that a warm call runs."""
    for _ in range(3):
        call()
    seen = []
    sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen[1:]


STACKS = {
    "plain": (bump, []),
    "cachetune.jit": (lambda: cachetune.jit(kernels.bump.fn), []),
    "tuned": (lambda: triton.autotune(blocks(16, 32), ["n"])(bump()), []),
    "cachetune.autotune": (lambda: cachetune.autotune(blocks(16, 32), ["n"])(bump()), []),
    "heuristic on plain": (lambda: triton.heuristics({"step": step})(bump()), ["step"]),
    "heuristic above": (lambda: triton.heuristics({"step": step})(STACKS["tuned"][0]()), ["step"]),
    "heuristic below": (
        lambda: triton.autotune(blocks(16, 32), [])(STACKS["heuristic on plain"][0]()),
        ["step"],
    ),
    "hook": (lambda: triton.autotune(blocks(16, 32, pre_hook=hook), [])(bump()), ["hook"]),
}


@pytest.mark.parametrize("stack", STACKS)
def test_a_warm_launch_runs_only_the_users_own_functions(installed, stack):
    make, expected = STACKS[stack]
    kernel, before = make(), installed.last.count
    assert frames(lambda: kernel[(1,)](X, 64)) == expected and installed.last.count >= before + 4


@pytest.mark.parametrize("stack", STACKS)
def test_warm_launches_keep_no_reference(installed, stack):
    kernel, x, grid = STACKS[stack][0](), torch.zeros(64), covering(64)

    def counts(launches):
        for _ in range(launches):
            kernel[grid](x, n=64, stream=7)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, grid, kernel, step, hook)]

    assert counts(4) == counts(300) and installed.last.stream == 7
    gone = weakref.ref(x)
    x = None
    gc.collect()
    assert gone() is None


def test_a_repeated_warmup_has_a_route_and_launches_nothing(installed):
    kernel, before = bump(), installed.last.count
    assert "_on_miss" not in frames(lambda: kernel.warmup(X, 64, grid=(1,)))
    assert installed.last.count == before
    assert kernel[(1,)](X, 64) is kernel.warmup(X, 64, grid=(1,)) is not kernel.warmup(X, 63, grid=(1,))
    assert installed.last.count == before + 1


class Mode(enum.Enum):
    FAST = 1


SCALE = tl.constexpr(2)


@triton.jit
def scaled(x):
    return x * SCALE


@triton.jit
def apply(out, MODE: tl.constexpr, DTYPE: tl.constexpr, F: tl.constexpr):
    tl.store(out, F(tl.full((), 3, DTYPE)))


def test_objects_as_constexprs_are_not_described_again_until_they_change(installed, monkeypatch):
    def launch():
        return apply[(1,)](X, Mode.FAST, tl.float32, scaled)

    assert frames(launch) == []
    first = launch()
    monkeypatch.setitem(globals(), "SCALE", tl.constexpr(5))
    assert launch().hash != first.hash and frames(launch) == []


@pytest.mark.parametrize("where", ["above", "below"])
def test_heuristics_see_what_they_see_in_triton(interpreted, where):
    seen = []

    def first(values):
        seen.append({name: value for name, value in values.items() if name != "x"})
        values["n"] = 0  # it has a copy
        return 2

    layer = triton.heuristics(
        {"step": first, "num_stages": lambda values: values["step"] + values["n"] // 64}
    )
    tuner = triton.autotune([triton.Config({"BLOCK": 64}, num_stages=None)], [])
    kernel = layer(tuner(bump())) if where == "above" else tuner(layer(bump()))
    x = torch.zeros(64)
    for _ in range(4):
        kernel[(1,)](x, n=64, step=100)
    supplied = {} if where == "above" else {"BLOCK": 64, "num_warps": 4, "num_ctas": 1}
    assert seen[-1] == seen[0] == {"n": 64, "step": 100, "grid": (1,), "warmup": False, **supplied}
    assert x.tolist() == [8] * 64


def test_a_heuristic_that_raises_or_repeats_a_positional_argument(interpreted):
    kernel, x = triton.heuristics({"step": lambda values: 8 // values["n"]})(bump()), torch.zeros(16)
    for _ in range(3):
        kernel[(1,)](x, 8)
    with pytest.raises(ZeroDivisionError):
        kernel[(1,)](x, 0)
    with pytest.raises(TypeError, match="two values for argument 'step'"):
        kernel[(1,)](x, 8, 5)
    assert x.tolist() == [3] * 8 + [0] * 8


@pytest.mark.parametrize("layered", [False, True])
def test_the_hook_of_a_config_that_cannot_run_a_warm_call_has_no_effect(interpreted, layered):
    ran, rows = [], [4]
    configs = [
        triton.Config({"BLOCK": n}, pre_hook=lambda values: ran.append(values["BLOCK"])) for n in (16, 32)
    ]
    inner = triton.heuristics({"step": step})(bump()) if layered else bump()
    launch = triton.autotune(configs, [])(inner)[lambda meta: (1, rows[0] // meta["BLOCK"] + 1)]
    interpreted.executes = False
    for _ in range(4):
        launch(X, 64)
    with cachetune.configure(mode="frozen"):
        for _ in range(4):
            launch(X, 64)
        ran.clear()
        rows[0] = 16 * 65536
        launch(X, 64)
    assert ran == [32] and interpreted.launched[-1]["BLOCK"] == 32


def at_least(x, LEAST: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= LEAST)
    tl.store(x, BLOCK)


def test_nor_when_a_heuristic_asks_for_a_binary_that_the_config_lacks(interpreted):
    ran, least, x = [], [8], torch.zeros(1)
    configs = blocks(16, 32, pre_hook=lambda values: ran.append(values["BLOCK"]))
    inner = triton.heuristics({"LEAST": lambda values: least[0]})(triton.jit(at_least))
    launch = triton.autotune(configs, [])(inner)[(1,)]
    for _ in range(5):
        launch(x)
    assert x.item() == 16
    ran.clear()
    least[0] = 32
    launch(x)
    assert 16 not in ran and x.item() == 32


def test_a_hook_that_edits_its_config_on_a_later_launch(interpreted):
    def grow(values):
        if values["n"] == 48:
            config.kwargs["BLOCK"] = 64

    config, x = triton.Config({"BLOCK": 16}, pre_hook=grow), torch.zeros(64)
    kernel = triton.autotune([config], [])(bump())
    for n in (32, 32, 32, 32, 48):
        kernel[(1,)](x, n)
    assert x.tolist() == [5] * 16 + [1] * 32 + [0] * 16


def test_a_bound_kernel_follows_whatever_run_is_by_then(interpreted, monkeypatch):
    kernel, x, heard = triton.autotune(blocks(16), [])(bump()), torch.zeros(16), []
    launch = kernel[(1,)]
    for _ in range(3):
        launch(x, 16)
    kernel.run = lambda *args, **kwargs: heard.append(kwargs)
    launch(x, n=16)
    del kernel.run
    with monkeypatch.context() as patch:
        patch.setattr(Autotuner, "run", lambda self, *args, **kwargs: heard.append(kwargs))
        launch(x, 16)
    launch(x, 16)
    assert heard == [{"grid": (1,), "warmup": False, "n": 16}, {"grid": (1,), "warmup": False}]
    assert x.tolist() == [4] * 16


def test_a_copy_does_not_use_its_originals_dispatcher(interpreted):
    kernel, x = triton.autotune(blocks(16), [])(bump()), torch.zeros(64)
    for _ in range(3):
        kernel[(1,)](x, 64)
    other = copy.copy(kernel)
    other.configs = blocks(32)
    other[(1,)](x, 64)
    assert x.tolist() == [4] * 16 + [1] * 16 + [0] * 32


def test_heuristics_that_wrap_each_other_for_ever(installed):
    layer = triton.heuristics({})(bump())
    layer.fn = layer
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(100_000)  # Inductor raises it too
    try:
        with pytest.raises(RecursionError):
            layer[(1,)](X, 64)
    finally:
        sys.setrecursionlimit(limit)
    layer.fn = bump()
    layer[(1,)](X, 64)


def test_an_address_that_the_gpu_cannot_reach_leaves_c(installed):
    kernel, unreachable = bump(), installed.variable("unreachable")
    for _ in range(3):
        kernel[(1,)](X, 64)
    installed.device, unreachable.value = torch.device("cuda", 0), X.data_ptr()
    try:
        with pytest.raises(ValueError, match="'x' is on cpu"):
            kernel[(1,)](X, 64)
    finally:
        unreachable.value = 1


def test_a_run_that_is_borrowed_from_another_kernel(interpreted):
    kernel, other = (triton.autotune(blocks(size), [])(bump()) for size in (16, 32))
    x = torch.zeros(32)
    for _ in range(3):
        kernel[(1,)](x, 32)
    kernel.run = other.run
    kernel[(1,)](x, 32)
    assert x.tolist() == [4] * 16 + [1] * 16


def test_a_warm_tuner_whose_function_gets_a_foreign_wrapper(interpreted):
    kernel, heard = triton.autotune(blocks(16), [])(bump()), []
    for _ in range(3):
        kernel[(1,)](torch.zeros(16), 16)
    kernel.fn = types.SimpleNamespace(run=lambda *args, **kwargs: heard.append(kwargs["BLOCK"]))
    kernel[(1,)](X, 16)
    assert heard == [16]


@pytest.mark.parametrize("stack", ["plain", "tuned", "heuristic above"])
def test_dynamo_traces_a_kernel_that_got_its_grid_earlier(interpreted, monkeypatch, stack):
    def doubled(x):
        launch(x, 8, step=1)
        return 2 * x

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    launch, x = STACKS[stack][0]()[(1,)], torch.zeros(8)
    interpreted.cost = lambda settings: 1.0
    launch.__call__(x, 8, step=1)
    torch.compiler.reset()
    assert torch.compile(doubled, backend="eager", fullgraph=True)(x).tolist() == [4] * 8


def test_a_launch_hook_that_takes_itself_off_is_heard_each_time_it_is_added(installed):
    def once(metadata):
        heard.append(metadata)
        hooks.remove(once)

    kernel, heard, hooks = bump(), [], triton.knobs.runtime.launch_exit_hook
    for _ in range(4):
        hooks.add(once)
        kernel[(1,)](X, 64, stream=7)
    hooks.remove(once)
    assert len(heard) == 4


def test_pythons_first_route_is_not_kept_for_a_device_that_was_not_current(monkeypatch):
    def on_miss(args, kwargs, grid):
        monkeypatch.setattr(native, "current_device", lambda: current[0])
        device = current[0]
        return device, Route(lambda *call: device, None, None, {}, ())

    monkeypatch.setattr(native, "current_device", int)
    current, launch = [1], PythonDispatcher(on_miss, None, True, {}, (), "it is tested").bind((1,))
    assert launch() == 1
    current[0] = 0
    assert launch() == 0


def test_a_tensors_address_is_taken_after_a_callable_grid_has_run(installed):
    kernel, moved = bump(), torch.zeros(64)

    def grid(meta):
        meta["x"].set_(moved)
        return (1,)

    for _ in range(2):
        address = installed.passed(lambda: kernel[grid](torch.zeros(8), 64))[0]
    assert int.from_bytes(address, "little") == moved.data_ptr()


OTHER = torch.zeros(64, 32)
EDITS = {
    "new shape": (tuple, lambda tiles: setattr(tiles, "shape", (48, 32))),
    "shape in place": (list, lambda tiles: tiles.shape.__setitem__(0, 48)),
    "new base": (tuple, lambda tiles: setattr(tiles, "base", OTHER)),
    "base in place": (tuple, lambda tiles: tiles.base.set_(OTHER)),
}


@pytest.mark.parametrize("name", EDITS)
def test_so_are_a_descriptors_fields(installed, name):
    kernel, (kind, edit), x = triton.jit(kernels.double_tiles.fn), EDITS[name], torch.zeros(64, 32)

    def passed(before, within):
        def launch():
            pair = [TensorDescriptor(x[:], kind([64, 32]), (32, 1), [16, 32]) for _ in range(2)]
            before(pair[1])
            return kernel[lambda meta: (within(pair[1]), (1,))[1]](*pair, 16)

        return installed.passed(launch)

    assert passed(id, id) != passed(edit, id) == passed(id, edit)


def test_a_plain_kernel_takes_the_grids_that_triton_takes(interpreted):
    kernel, x = bump(), torch.zeros(16)
    for grid in [(1,), (1,), (-1,), (1, 1, 1, 7), lambda meta: [1, -2]] * 2:
        kernel[grid](x, 16)
    assert x.tolist() == [6] * 16


def test_a_warm_launch_puts_best_config_back(installed):
    kernel = triton.autotune(blocks(16), [])(bump())
    for other in (None, None, None, object(), None):
        kernel[(1,)](X, 64)
        kernel[(1,)](X, 64)
        assert kernel.best_config is kernel.configs[0]
        kernel.best_config = other


def test_a_second_install_takes_plain_kernels_that_the_first_left(driver, counted):
    stock = triton.JITFunction.run
    try:
        with cachetune.configure(jit=False):
            cachetune.install()
        assert triton.JITFunction.run is stock
        cachetune.install()
        bump()[(1,)](X, 64)
    finally:
        cachetune.uninstall()
    assert counted.jit_launches == 1 and triton.JITFunction.run is stock
