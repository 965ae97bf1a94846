"""The extension at the ends of its buffers, and under callbacks that pull things from under it."""

import gc
import sys
import weakref

import pytest
import torch

from cachetune._triton.kernel import Kernel
from cachetune.runtime.binder import Binder
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.dispatcher import make_dispatcher
from cachetune.runtime.dispatch.routes import Route
from tests.runtime.dispatch.random_calls import jit


def dispatcher(parameters, kinds, reply=None):
    """Calls give "slow" if they went to Python, and "direct" if they did not."""
    kernel = Kernel(jit(f"def kernel({parameters}):\n    pass\n"))

    def slow(args, keywords, grid):
        in_c = len(kernel.parameters) <= 192
        target = native.extension.Function(1, 32, 0, 0, kinds) if in_c else lambda *call: "from Python"
        return "slow", Route(target, "direct", None, {}, ())

    return make_dispatcher(Binder(kernel), reply or slow, (), None)


def second(launch, *args, **keywords):
    launch(*args, **keywords)
    return launch(*args, **keywords)


def nested(depth):
    return (nested(depth - 1),) if depth else 2


@pytest.mark.parametrize(("count", "path"), [(192, "direct"), (193, "from Python")])
def test_many_parameters(driver, count, path):
    launch = dispatcher(", ".join(f"p{i}" for i in range(count)), b"i" * count).bind((1,))
    assert second(launch, *[2] * count) == path


@pytest.mark.parametrize(("count", "path"), [(384, "direct"), (385, "slow"), (5000, "slow")])
def test_long_tuples(driver, count, path):
    assert second(dispatcher("a", b"i" * count).bind((1,)), (2,) * count) == path


@pytest.mark.parametrize(("depth", "path"), [(8, "direct"), (9, "slow"), (500, "slow")])
def test_deep_tuples(driver, depth, path):
    assert second(dispatcher("a", b"i").bind((1,)), nested(depth)) == path


def test_keys_up_to_the_buffers_end(driver):
    launch = dispatcher("A: tl.constexpr, b", b"i").bind((1,))
    paths = [second(launch, "x" * length, 2) for length in range(4050, 4110)]
    assert paths == sorted(paths) and set(paths) == {"direct", "slow"}
    assert second(launch, "\ud800", 2) == "slow"


@pytest.mark.parametrize(
    "grid", [(), (1, 1, 1, 1), (-1,), (2**31,), (1, 65536), (2**70,), (1.0,), ("1",), 4, lambda values: None]
)
def test_a_bad_grid_goes_to_python_for_its_error(driver, grid):
    before = driver.last.count
    assert second(dispatcher("a", b"i").bind(grid), 2) == "slow" and driver.last.count == before


@pytest.mark.parametrize(
    ("args", "keywords"),
    [
        ((2, 2), {}),
        ((2,), {"a": 2}),
        ((2,), {"stream": -1}),
        ((2,), {"stream": "x"}),
        ((2,), {"warmup": 1}),
    ],
)
def test_a_bad_or_unusual_call_goes_to_python(driver, args, keywords):
    launch = dispatcher("a", b"i").bind((1,))
    assert second(launch, 2) == "direct" and second(launch, *args, **keywords) == "slow"


def test_a_grid_that_empties_itself_while_it_is_read(driver):
    class Shrinking:
        def __index__(self):
            sizes.clear()
            return 1

    made, sizes = dispatcher("a", b"i"), [Shrinking(), 1, 1]
    assert made(2, grid=(1,)) == made(2, grid=sizes) == "slow"


def test_a_grid_function_that_drops_the_route_in_use(driver):
    made = dispatcher("a", b"i")
    assert second(made.bind(lambda values: made.reset(()) or (5,)), 2) == "direct"
    assert driver.last.grid[0] == 5 and made(2, grid=(1,)) == "slow"


def test_the_table_starts_again_when_it_is_full(driver):
    launch = dispatcher("A: tl.constexpr", b"").bind((1,))
    assert {launch(number) for number in range(16385)} == {"slow"}
    assert (launch(16384), launch(0)) == ("direct", "slow")


@pytest.mark.parametrize("route", [3, (1, 2), Route(1, 2, 3, 4, ()), Route(1, 2, 3, {}, ((1,),))])
def test_a_malformed_route_is_refused(driver, route):
    with pytest.raises(TypeError, match="malformed"):
        dispatcher("a", b"i", lambda *call: (None, route))(2, grid=(1,))


def test_no_path_keeps_a_reference(driver):
    def failing(values):
        raise ZeroDivisionError

    x, text, sizes = torch.zeros(4), "".join(["con", "stant"]), [1, 2]
    pair, other, made = (x, 2**40), object(), dispatcher("a, b, C: tl.constexpr", b"PPq")

    def every_path():
        assert second(made.bind(lambda values: sizes), x, C=text, b=pair) == "direct"
        assert second(made, x, other, text, grid=sizes) == "slow"
        assert made(x, pair, text, text, grid=sizes) == "slow"
        with pytest.raises(ZeroDivisionError):
            made(x, C=text, b=pair, grid=failing)
        made.reset(())
        gc.collect(0)

    def counts():
        gc.collect()
        return [sys.getrefcount(item) for item in (x, text, sizes, pair, other, made, failing)]

    every_path()
    before = counts()
    for _ in range(200):
        every_path()
    assert counts() == before


def test_a_dispatcher_in_a_cycle_is_collected(driver):
    class Owner:
        def slow(self, *call):
            return None, Route(self.slow, self, self, {}, ())

    owner = Owner()
    owner.launch = dispatcher("a", b"i", owner.slow).bind((1,))
    owner.launch(2)
    gone = weakref.ref(owner)
    del owner
    gc.collect()
    assert gone() is None
