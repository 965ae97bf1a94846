import importlib.util

import pytest
import torch
import triton
from triton.runtime.autotuner import Autotuner, Heuristics

import cachetune
from cachetune._triton import toolchain
from tests import kernels
from tests.decorators.test_autotune import marked
from tests.kernels import blocks


@pytest.fixture
def installed():
    cachetune.install()
    yield
    cachetune.uninstall()


def test_install_reaches_earlier_kernels_and_subclasses_and_can_be_undone(simulated, counted):
    class Library(Autotuner):
        def run(self, *args, **kwargs):
            self.cache[7, "torch.int32"] = triton.Config({"BLOCK": 9})
            return super().run(*args, **kwargs)

    earlier, stock = triton.autotune(blocks(1, 2), ["n"])(kernels.mark), (Autotuner.run, Heuristics.run)
    library = Library(kernels.mark, kernels.mark.arg_names, blocks(3, 4), ["n"], None, None)
    try:
        cachetune.install()
        cachetune.install()
        assert [marked(earlier), marked(library), marked(library, 7)] == [1, 3, 9] and counted.searches == 2
    finally:
        cachetune.uninstall()
    assert (Autotuner.run, Heuristics.run) == stock and earlier.cache == {
        (100, "torch.int32"): earlier.configs[0]
    }


@pytest.mark.parametrize(("full_sweep", "judged"), [(False, [1, 2]), (True, [1, 2, 3, 4])])
def test_a_librarys_timer_decides_between_the_finalists(simulated, installed, full_sweep, judged):
    simulated.cost, seen = lambda settings: 0.01 if settings["BLOCK"] < 3 else 0.05, []

    def do_bench(call, quantiles):
        call()
        seen.append(simulated.launched[-1]["BLOCK"])
        return [1 / seen[-1]] * 3

    with cachetune.configure(full_sweep=full_sweep):
        assert marked(triton.autotune(blocks(1, 2, 3, 4), [], do_bench=do_bench)(kernels.mark)) == judged[-1]
    assert seen == judged


@pytest.mark.skipif(toolchain.VERSION >= (3, 9), reason="Triton refuses it")
def test_a_misspelt_key_of_a_library_is_reported_once(simulated, installed, caplog):
    kernel = triton.autotune(blocks(1, 2), ["m"])(kernels.mark)
    assert [marked(kernel), marked(kernel)] == [1, 1] and caplog.text.count("key names 'm'") == 1


def test_heuristics_see_the_earlier_ones(device, installed):
    layer = triton.heuristics({"n": lambda args: len(args["x"]), "step": lambda args: args["n"] * 2})
    x = torch.zeros(16, device=device)
    layer(triton.autotune(blocks(16, 32), ["n"])(kernels.bump))[(1,)](x)
    assert x.tolist() == [32] * 16


needs_libraries = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("fla", "liger_kernel"))),
    reason="fla-core or liger-kernel is missing",
)


@needs_libraries
@pytest.mark.parametrize("order", [("install", "load"), ("load", "install")])
def test_fla_and_liger_work_in_either_order_and_keep_their_wrapper(script, order):
    text = """
        import sys, torch, cachetune
        from triton.runtime.autotuner import Autotuner
        from tests.doubles.simulated import SimulatedGpu
        from cachetune import install
        def load():
            import fla.ops.gla, liger_kernel.ops.dyt, liger_kernel.ops.mlp
        for step in sys.argv[1:]:
            globals()[step]()
        from fla.ops.utils import chunk_local_cumsum
        from liger_kernel.ops.dyt import liger_dyt_fwd
        gpu = SimulatedGpu(compiles=True).plug_in()
        g = torch.randn(1, 64, 2, 32)
        torch.testing.assert_close(chunk_local_cumsum(g, 64), g.cumsum(1), rtol=1e-4, atol=1e-4)
        assert cachetune.stats().searches == 1
        gpu.executes, compiled = False, cachetune.stats().compiles
        with cachetune.configure(mode="frozen"):
            liger_dyt_fwd(torch.randn(4, 64), torch.ones(1), torch.ones(64), torch.ones(64))
        assert cachetune.stats().compiles == compiled + 1 > 2
        cachetune.uninstall()
        assert Autotuner.run.__code__.co_name == "locked"
    """
    script(text, *order, CUDA_VISIBLE_DEVICES="")


@needs_libraries
@pytest.mark.parametrize("order", [("install", "load"), ("load", "install")])
def test_flas_tuner_builds_its_key_only_when_it_has_a_use_for_it(script, order):
    text = """
        import sys, torch, cachetune
        from unittest import mock
        from cachetune import install
        from tests.doubles.driver import DriverGpu
        from tests.kernels import blocks, mark
        def load():
            import fla.ops.utils.cache
        for step in sys.argv[1:]:
            globals()[step]()
        from fla.ops.utils import cache
        DriverGpu().plug_in()
        launch = cache.fla_cache_autotune(blocks(1, 2), ["n"])(mark)[(1,)]
        def keys_built():
            with mock.patch.object(cache.AutotuneKey, "build", wraps=cache.AutotuneKey.build) as build:
                launch(torch.zeros(1), 2)
            return build.call_count
        keys_built()
        assert keys_built() == 0 and cachetune.stats().direct_launches == 1
        with mock.patch.object(cache, "FLA_CACHE_MODE", cache.FlaCacheMode.STRICT):
            assert keys_built() == 1
        with mock.patch.object(cache.CachedAutotuner, "should_check_fla_cache", lambda self, key: False):
            assert keys_built() == 1
        cachetune.uninstall()
        assert cache.CachedAutotuner.run.__code__.co_filename == cache.__file__
    """
    script(text, *order, CUDA_VISIBLE_DEVICES="")
