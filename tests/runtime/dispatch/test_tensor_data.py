"""A tensor with no data of its own is refused by name, from Python and from C."""

import collections
import random

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from cachetune import _torch
from cachetune.runtime.dispatch import native
from tests import kernels
from tests.doubles.driver import library
from tests.kernels import blocks
from tests.runtime.dispatch.test_limits import dispatcher, second


def resized(size, start=0, device="cpu"):
    tensor = torch.zeros(64, device=device)[start:]
    tensor.untyped_storage().resize_(size)
    return tensor


def fake(device="cpu"):
    with FakeTensorMode():
        return torch.zeros(64, device=device)


class Wrapper(torch.Tensor):
    """Made as a DTensor is."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (64,), strides=(1,), storage_offset=4)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise AssertionError("nothing is to be computed on it")


class Subclass(torch.Tensor):
    pass


WITHOUT_DATA = {
    "freed": lambda: resized(0),
    "view of freed": lambda: resized(0, start=4),
    "one byte short": lambda: resized(255, start=4),
    "freed subclass": lambda: resized(0).as_subclass(Subclass),
    "fake": fake,
    "meta": lambda: torch.zeros(64, device="meta")[4:],
    "functional": lambda: torch._to_functional_tensor(torch.zeros(64)),
    "batched": lambda: torch._C._functorch._add_batch_dim(torch.zeros(2, 64), 0, 1),
    "wrapper": Wrapper,
    "sparse": lambda: torch.zeros(64).to_sparse(),
    "zero": lambda: torch._efficientzerotensor(64)[4:],
}


@pytest.mark.parametrize("kind", WITHOUT_DATA)
def test_a_cold_call_is_refused_before_any_trial(simulated, counted, kind):
    kernel, x = cachetune.autotune(blocks(16, 32), ["n"])(kernels.add), torch.zeros(64)
    with pytest.raises(ValueError, match="add: argument 'y' has no data of its own"):
        kernel[(1,)](x, WITHOUT_DATA[kind](), x, 16)
    assert not simulated.launched and counted.searches == 0


@pytest.mark.parametrize("hooked", [False, True])
def test_a_warm_call_is_refused_before_its_hook(driver, hooked):
    seen, x = [], torch.zeros(64)
    launch = cachetune.cached_autotune(blocks(16, pre_hook=seen.append if hooked else None))(kernels.add)[
        (1,)
    ]
    second(launch, x, x, x, 16)
    before = (driver.last.count, len(seen))
    for make in WITHOUT_DATA.values():
        with pytest.raises(ValueError, match="argument 'y' has no data"):
            launch(x, make(), x, 16)
    assert (driver.last.count, len(seen)) == before


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize, torch.vmap])
def test_the_wrappers_of_torch_func_are_refused(driver, transform):
    launch = cachetune.cached_autotune(blocks(16))(kernels.mark)[(1,)]
    second(launch, torch.zeros(4), 2)
    with pytest.raises(ValueError, match="argument 'out' has no data"):
        transform(lambda x: launch(x, 2))(torch.zeros(4, 4))


@triton.jit
def ignore(held, BLOCK: tl.constexpr):
    pass


Pair = collections.namedtuple("Pair", "first second")
HOLDERS = {
    "tuple": lambda x: (2, (x,)),
    "named tuple": lambda x: Pair(x, 2),
    "descriptor": lambda x: TensorDescriptor.from_tensor(x, [16]),
    "reinterpreted": lambda x: triton.reinterpret(x, tl.int32),
    "subclass": lambda x: x.as_subclass(Subclass),
}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_python_routes_look_inside_arguments(driver, simulated, holder, hooked):
    simulated.executes, x, seen = False, torch.zeros(64), []
    launch = cachetune.autotune(blocks(16, pre_hook=seen.append if hooked else None), [])(ignore)[(1,)]
    held = HOLDERS[holder](x)
    second(launch, held)
    x.untyped_storage().resize_(0)
    seen.clear()
    with pytest.raises(
        ValueError, match="argument 'held' has no data of its own: its storage has been freed"
    ):
        launch(held)
    assert (len(simulated.launched), len(seen)) == (2, 0)


def test_a_tensor_from_a_heuristic_is_checked(driver):
    tensors = [torch.zeros(4)] * 3 + [resized(0)]
    layer = triton.heuristics({"out": lambda args: tensors[0]})
    launch = cachetune.autotune(blocks(16), [])(layer(kernels.mark))[(1,)]
    for _ in range(3):
        launch(n=2)
        del tensors[0]
    with pytest.raises(ValueError, match="argument 'out' has no data"):
        launch(n=2)


def test_empty_tensors_and_warmup_stay_legal(driver, counted):
    kernel = cachetune.autotune(blocks(16), [])(kernels.mark)
    for empty in (torch.empty(0), torch.empty(4, 0, 4), resized(0)[:0]):
        second(kernel[(1,)], empty, 2)
    assert counted.direct_launches >= 3
    assert kernel.warmup(torch.float32, 2, grid=(1,)) and kernel.warmup(resized(0), 2, grid=(1,))


@pytest.mark.parametrize("by_layout", [True, False])
def test_c_and_python_agree_on_the_last_byte_of_random_views(driver, monkeypatch, by_layout):
    functions, layout = _torch.tensor_access()
    assert all(functions) and layout.capacity
    if not by_layout:
        monkeypatch.setattr(_torch, "tensor_access", lambda: ((0,) * len(functions), _torch.TensorLayout()))
        native.connect(library(), lambda index: 0)
    rng, launch = random.Random(0), dispatcher("a", b"P").bind((1,))
    for _ in range(300):
        rank, dtype = rng.randrange(8), rng.choice([torch.int8, torch.half, torch.float32, torch.complex128])
        sizes, strides = ([rng.randint(low, 4) for _ in range(rank)] for low in (1, 0))
        positions = torch.arange(256).as_strided(sizes, strides, rng.randrange(9))
        view = torch.zeros(256, dtype=dtype).as_strided(sizes, strides, positions.storage_offset())
        needed = (int(positions.max()) + 1) * dtype.itemsize
        for size, path in ((needed, "direct"), (needed - 1, "slow")):
            view.untyped_storage().resize_(size)
            assert second(launch, view) == path and (_torch.missing_data(view) is None) == (path == "direct")


@pytest.mark.gpu
def test_the_gpu_survives_tensors_without_data(counted):
    kernel = cachetune.autotune(blocks(64, 128), ["n"])(kernels.add)
    x, out = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    for _ in ("cold", "warm"):
        for y in (resized(0, 0, "cuda"), resized(0, 4, "cuda"), resized(16, 0, "cuda"), fake("cuda")):
            with pytest.raises(ValueError, match="argument 'y' has no data"):
                kernel[(1,)](x, y, out, 64)
        second(kernel[(1,)], x, x, out, 64)
    assert out.tolist() == [2] * 64 and (counted.searches, counted.direct_launches) == (1, 3)
    assert native.extension.has_data(x)
