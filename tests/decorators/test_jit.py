"""Plain kernels, under `install()` and from `cachetune.jit`, beside what Triton does with them."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction, MockTensor

import cachetune
from cachetune._triton import stages, toolchain
from cachetune.compiler.builds import Build
from cachetune.compiler.pool import pool
from cachetune.runtime.backends import gpu
from cachetune.store import entries
from tests import kernels
from tests.gluon_kernels import gluon_bump
from tests.kernels import blocks, covering
from tests.tools.observe.conftest import stub  # noqa: F401
from tests.tools.observe.stub_driver import StubDriver
from tests.watching import stored, together

STEP = tl.constexpr(1)
needs_triton_3_9 = pytest.mark.skipif(toolchain.VERSION < (3, 9), reason="needs Triton 3.9")


@pytest.fixture
def installed():
    cachetune.install()
    yield
    cachetune.uninstall()


@pytest.fixture(params=["install", "jit"])
def jit(request):
    """The decorator of kernels that cachetune launches, by either way."""
    if request.param == "jit":
        return cachetune.jit
    request.getfixturevalue("installed")
    return triton.jit


@pytest.fixture
def both(driver, stub, monkeypatch):  # noqa: F811
    """Stand-ins for the GPU: `driver` under cachetune's launches, and `stub` under Triton's."""
    monkeypatch.setattr(gpu, "raw_stream", lambda index: 0)
    driver.stub = stub
    return driver


def on_stock(work):
    """`work(triton.jit)`, as it goes without cachetune."""
    with cachetune.configure(jit=False):
        return work(triton.jit)


def raised(work):
    with pytest.raises(Exception) as caught:
        work()
    return caught.value


def bump(x, n, step=1, BLOCK: tl.constexpr = 16):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, index < n) + step, index < n)


def checked(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 1, "too small")
    tl.store(x + tl.arange(0, BLOCK), 1.0)


def bad_assembly(x):
    tl.store(x, tl.inline_asm_elementwise("nonsense $0, $1;", "=f,f", [tl.load(x)], tl.float32, True, 1))


def stepped(x):
    tl.store(x, tl.load(x) + STEP)


def like_an_option(x, num_warps: tl.constexpr, enable_fp_fusion: tl.constexpr):
    tl.store(x, num_warps)


def applying(x, function: tl.constexpr):
    function(x, 16)


def starred(x, *rest):
    tl.store(x, rest[0])


def keyword_only(x, *, value, BLOCK: tl.constexpr = 2):
    tl.store(x + tl.arange(0, BLOCK), value)


def too_big(kernel, launch="__getitem__"):
    a = torch.zeros(16)
    args, options = (a, a, a, 512, 512, 512), {"BLOCK": 64, "BK": 128, "num_stages": 8}
    if launch == "warmup":
        return kernel.warmup(*args, grid=(1,), **options)
    return kernel[(1,)](*args, **options)


def test_it_computes_and_stores_no_winner(jit, device, counted):
    kernel, x = jit(bump), torch.zeros(100, device=device)
    kernel[covering(100)](x, 100)
    kernel.run(x, 50, step=4, BLOCK=64, num_warps=2, grid=covering(50), warmup=False)
    assert x.tolist() == [5] * 50 + [1] * 50
    assert (counted.jit_launches, counted.searches, counted.stand_ins, stored()) == (2, 0, 0, [])


def test_the_decorator_is_tritons_and_patches_nothing():
    ours, theirs = (inspect.signature(each).parameters.values() for each in (cachetune.jit, triton.jit))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
    run = JITFunction.run
    kernel = cachetune.jit(noinline=True, debug=True)(bump)
    assert isinstance(kernel, JITFunction) and kernel.noinline and kernel.debug and JITFunction.run is run
    with pytest.raises(TypeError, match="decorates a function"):
        cachetune.jit("bump")


def test_a_binary_is_compiled_here_and_then_comes_from_the_store(jit, driver, counted):
    pool().close()
    first, second = (jit(bump)[(1,)](torch.zeros(16), 16) for _ in range(2))
    assert first.hash == second.hash and [each.config for each in stored(entries.BINARIES)] == ["as called"]
    assert (counted.jit_compiles, counted.compiles, counted.binary_hits) == (1, 0, 0)
    assert pool()._template is None


def test_a_pool_that_is_up_compiles_it_under_the_same_key(jit, driver, counted, tmp_path, monkeypatch):
    pool().close()
    here = jit(bump)[(1,)](torch.zeros(16), 16)
    with cachetune.configure(dir=tmp_path):
        cachetune.autotune(blocks(32), [])(kernels.bump)[(1,)](torch.zeros(16), 16)
        monkeypatch.setattr("cachetune._triton.stages.run", None)
        there = jit(bump)[(1,)](torch.zeros(16), 16)
    assert (there.hash, there.kernel, counted.jit_compiles) == (here.hash, here.kernel, 2)


def test_an_interrupted_compile_leaves_nothing_to_wait_for(driver, monkeypatch):
    def interrupt(job):
        raise KeyboardInterrupt

    pool().close()
    kernel = cachetune.jit(bump)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cachetune._triton.stages.run", interrupt)
        kernel[(1,)](torch.zeros(16), 16)
    assert cachetune.wait_for_compiles(timeout=0) and kernel[(1,)](torch.zeros(16), 16).name == "bump"


def test_a_thread_that_waits_for_an_interrupted_compile_makes_its_own(driver, monkeypatch):
    def interrupt(job):
        monkeypatch.setattr(stages, "run", run)
        launches.append(threads.submit(kernel[(1,)], torch.zeros(16), 16))
        assert waiting.wait(60)
        raise KeyboardInterrupt

    pool().close()
    kernel, launches, waiting = cachetune.jit(bump), [], threading.Event()
    run, wait = stages.run, Build.wait
    monkeypatch.setattr(stages, "run", interrupt)
    monkeypatch.setattr(Build, "wait", lambda build: waiting.set() or wait(build))
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        kernel[(1,)](torch.zeros(16), 16)
    assert launches[0].result().name == "bump"


def test_a_variable_that_is_set_during_a_compile_spoils_no_key(driver, monkeypatch):
    def set_and_run(job):
        patch.setenv("TRITON_DISABLE_LINE_INFO", "1")
        return run(job)

    pool().close()
    run = stages.run
    with monkeypatch.context() as patch:
        patch.setattr(stages, "run", set_and_run)
        assert ".loc" not in cachetune.jit(bump)[(1,)](torch.zeros(16), 16).asm["ptx"]
    assert ".loc" in cachetune.jit(bump)[(1,)](torch.zeros(16), 16).asm["ptx"]


def test_a_patched_stage_takes_effect_and_stays_out_of_the_store(jit, both, monkeypatch, tmp_path):
    def is_marked():
        return "// marked" in jit(bump)[(1,)](torch.zeros(16), 16).asm["ptx"]

    pool().close()
    make_ptx = CUDABackend.make_ptx
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(CUDABackend, "make_ptx", lambda *given: make_ptx(*given) + "// marked\n")
            assert is_marked()
        assert not is_marked()


def test_the_stages_are_there_although_the_store_cannot_be_written(jit, driver, tmp_path):
    (tmp_path / "file").touch()
    with cachetune.configure(dir=tmp_path / "file" / "store"):
        assert ".entry bump" in jit(bump)[(1,)](torch.zeros(16), 16).asm["ptx"]


def test_threads_share_one_compile(driver, counted):
    kernel = cachetune.jit(bump)
    found = together(4, lambda _: kernel[(1,)](torch.zeros(16), 16).hash)
    assert len(set(found)) == 1 and counted.jit_compiles == 1


def test_do_not_specialize(jit, driver, counted):
    kernel = jit(do_not_specialize=["n"], do_not_specialize_on_alignment=[0])(bump)
    assert len({kernel[(1,)](torch.zeros(32)[n % 4 :], n).hash for n in (1, 16, 17)}) == 1
    assert counted.jit_compiles == 1


@pytest.mark.parametrize(
    ("function", "args", "options"),
    [
        (checked, (24,), {}),
        (checked, (1,), {}),
        (checked, (16,), {"num_warps": 3}),
        (checked, (16,), {"num_wraps": 4}),
        (checked, (16,), {"waves_per_eu": 2}),
        (checked, (16,), {"device": 0}),
    ],
)
def test_errors_are_tritons_own(jit, both, function, args, options):
    def failure(decorate):
        kernel = decorate(function)
        errors = [raised(lambda: kernel[(1,)](torch.zeros(16), *args, **options)) for _ in range(2)]
        errors.append(raised(lambda: kernel.warmup(torch.float32, *args, grid=(1,), **options)))
        return [(type(error), str(error), type(error.__cause__), vars(error).keys()) for error in errors]

    assert failure(jit) == on_stock(failure)


def test_the_interpreter_raises_them_too(jit, device):
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure, match="too small"):
        jit(checked)[(1,)](torch.zeros(16, device=device), 1)


def test_errors_of_the_later_stages_have_tritons_types(jit, both):
    error = raised(lambda: jit(bad_assembly)[(1,)](torch.zeros(1)))
    assert type(error) is triton.runtime.errors.PTXASError
    assert str(error).count("PTXAS error") == 1 and "nonsense" in str(error)

    def cluster_of_three(decorate):
        return type(raised(lambda: decorate(bump)[(1,)](torch.zeros(16), 16, num_ctas=3)))

    assert cluster_of_three(jit) is on_stock(cluster_of_three)


def test_a_kernel_that_is_too_big_warms_up_and_raises_when_loaded(jit, both):
    def outcome(decorate):
        kernel = decorate(kernels.matmul.fn)
        compiled = too_big(kernel, "warmup")
        errors = [raised(compiled._init_handles), raised(lambda: too_big(kernel))]
        shown = [(type(error), error.name, error.required) for error in errors]
        return compiled.name, compiled.metadata.shared, "ttgir" in compiled.asm, shown

    assert outcome(jit) == on_stock(outcome)


def test_tritons_tuner_skips_the_configs_that_fail(both, counted):
    def timer(call, quantiles):
        call()
        return [both.last.block[0]] * 3

    configs = [triton.Config({"BLOCK": size}, num_warps=size) for size in (1, 4, 2)]
    kernel = triton.autotune(configs, [], do_bench=timer)(cachetune.jit(checked))
    kernel[(1,)](torch.zeros(16))
    assert kernel.best_config is configs[2] and (counted.searches, counted.jit_compiles) == (0, 2)


def test_a_parameter_is_an_option_only_by_keyword(jit, both):
    def options(decorate):
        x = torch.zeros(1)
        by_position = decorate(like_an_option)[(1,)](x, 2, False)
        by_keyword = decorate(like_an_option)[(1,)](x, num_warps=2, enable_fp_fusion=False)
        return [
            (each.metadata.num_warps, each.metadata.enable_fp_fusion) for each in (by_position, by_keyword)
        ]

    assert options(jit) == on_stock(options) == [(4, True), (2, False)]


@pytest.mark.parametrize(
    "x", [torch.float32, MockTensor(torch.float32), torch.empty(16, device="meta")], ids=type
)
def test_warmup_gives_the_kernel_that_a_launch_then_uses(jit, driver, counted, x):
    kernel, launches = jit(bump), driver.last.count
    warm = kernel.warmup(x, 16, grid=(1,))
    warm._init_handles()
    assert driver.last.count == launches and warm.n_regs > 0 and ".entry bump" in warm.asm["ptx"]
    assert kernel[(1,)](torch.zeros(16), 16) is warm and counted.jit_compiles == 1


def test_the_returned_kernel_launches_by_itself(jit, both):
    x = torch.zeros(16)
    compiled, passed = jit(bump)[(1,)](x, 16), []
    both.stub.on_launch = passed.append
    compiled[(1, 1, 1)](x, 16, 1, 16)
    assert passed == [(x, 16, 1, 16)]


def test_warmup_gives_futures(jit, driver, counted, monkeypatch):
    kernel, heard = jit(checked), []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **told: heard.append(told["key"]))
    with ThreadPoolExecutor(2) as threads, triton.AsyncCompileMode(threads):
        futures = [kernel.warmup(torch.float32, size, grid=(1,)) for size in (16, 32, 16)]
    assert futures[0] is futures[2] and sorted(heard) == sorted(kernel.device_caches[0][0])
    assert kernel[(1,)](torch.zeros(32), 32).function == futures[1].result().function
    assert (len(heard), counted.jit_compiles) == (2, 2)


def test_hooks_hear_what_they_do_from_triton(jit, both, monkeypatch):
    def heard(decorate):
        def hook(moment, *, key, fn, compile, is_manual_warmup, **rest):
            found = fn.jit_function.device_caches[compile["device"]][0].get(key) if moment == "post" else None
            told.append((moment, key, compile["specialization_data"], is_manual_warmup, found is not None))

        told, kernel = [], decorate(bump)
        kernel.add_pre_run_hook(lambda x, n, **rest: told.append(("run", n)))
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **each: hook("pre", **each))
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **each: hook("post", **each))
        monkeypatch.setattr(knobs.compilation, "listener", lambda **each: told.append(each["cache_hit"]))
        kernel.warmup(torch.float32, 16, grid=(1,))
        for n in (16, 17, 17):
            kernel[(1,)](torch.zeros(32), n, num_warps=4)
        return sorted(told, key=lambda each: isinstance(each, tuple) and each[0] == "run")

    assert heard(jit) == on_stock(heard)


def test_a_post_compile_hook_finds_the_module_that_is_launched(jit, both, monkeypatch):
    def set_up(*, key, fn, **rest):
        compiled = fn.jit_function.device_caches[0][0][key]
        compiled.run  # noqa: B018
        functions.append(compiled.function)

    functions = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", set_up)
    jit(bump)[(1,)](torch.zeros(16), 16)
    assert functions == [both.last.function]


def test_a_cache_hook_can_refuse(jit, driver, monkeypatch):
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **told: True)
    kernel, launches = jit(bump), driver.last.count
    assert kernel[(1,)](torch.zeros(16), 16) is kernel.warmup(torch.float32, 16, grid=(1,)) is None
    assert driver.last.count == launches


def test_launch_hooks_get_the_kernels_metadata(jit, both, monkeypatch):
    kernel, heard = jit(launch_metadata=lambda grid, metadata, args: {"bytes": 4 * args["n"]})(bump), []
    kernel[(1,)](torch.zeros(16), 16)
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda told: heard.append(told.get()["bytes"]))
    kernel[(1,)](torch.zeros(32), 32)
    assert heard == [128]


@pytest.mark.parametrize(
    "clear",
    [
        lambda kernel: kernel.device_caches.clear(),
        lambda kernel: kernel.device_caches[0][0].clear(),
        lambda kernel: setattr(kernel, "device_caches", type(kernel.device_caches)(kernel.create_binder)),
    ],
)
def test_clearing_device_caches_makes_a_variant_new(jit, driver, monkeypatch, clear):
    kernel, heard, x = jit(bump), [], torch.zeros(16)
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **told: heard.append(told["key"]))
    for count in (1, 2):
        compiled = [kernel[(1,)](x, 16) for _ in range(3)]
        assert kernel.device_caches[0][0] == {heard[0]: compiled[-1]} and len(heard) == count
        clear(kernel)


def test_preload_compiles_what_a_hook_was_told(jit, both, counted, monkeypatch, tmp_path):
    texts, x = [], torch.zeros(16)
    monkeypatch.setattr(
        knobs.runtime, "jit_cache_hook", lambda **told: texts.append(told["compile"]["specialization_data"])
    )
    first = jit(bump)[(1,)](x, 16, BLOCK=32, num_warps=2)
    with cachetune.configure(dir=tmp_path):
        kernel = jit(bump)
        preloaded = kernel.preload(texts[0])
        assert list(kernel.device_caches[0][0].values()) == [preloaded] and counted.jit_compiles == 2
        assert kernel[(1,)](x, 16, BLOCK=32, num_warps=2).hash == preloaded.hash == first.hash
    assert (len(texts), counted.jit_compiles) == (2, 2)
    with pytest.raises(RuntimeError, match="trying to preload"):
        jit(checked).preload(texts[0])


def test_repr_names_the_binary_and_is_in_its_key_alone(jit, driver):
    def named(name):
        return jit(repr=name and (lambda known: f"{name}_{known.constants['BLOCK']}"))(bump)

    names = [named(name)[(1,)](torch.zeros(16), 16).name for name in ("a", "b", None, "a")]
    assert names == ["a_16", "b_16", "bump", "a_16"]
    parts = sorted(each.key.parts.get("repr", "") for each in stored(entries.BINARIES))
    assert parts == ["", "a_16", "b_16"]


def test_a_changed_global_is_followed(jit, device, monkeypatch):
    kernel, x = jit(stepped), torch.zeros(1, device=device)
    kernel[(1,)](x)
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(10))
    kernel[(1,)](x)
    assert x.item() == 11


def test_a_callee_has_one_key_whoever_made_or_launched_it(jit, both, counted):
    x, launched, by_triton = torch.zeros(16), jit(bump), triton.jit(bump)
    launched[(1,)](x, 16)
    on_stock(lambda _: by_triton[(1,)](x, 16))
    callees = (triton.jit(bump), launched, by_triton)
    assert len({jit(applying)[(1,)](x, callee).hash for callee in callees}) == 1


def test_it_works_as_a_callee_and_under_every_decorator(device, counted):
    x, kernel = torch.zeros(16, device=device), cachetune.jit(bump)
    cachetune.jit(applying)[(1,)](x, kernel)
    triton.heuristics({"step": lambda args: 2 * args["n"]})(kernel)[(1,)](x, 16)
    triton.autotune(blocks(16), [])(kernel)[(1,)](x, 16)
    cachetune.autotune(blocks(16, 32), [])(kernel)[(1,)](x, 16)
    assert x.tolist() == [35] * 16 and (counted.jit_launches, counted.searches) == (3, 1)


def test_under_triton_interpret_it_is_tritons_interpreted_function(script):
    text = """
        import torch, triton, triton.language as tl, cachetune
        @cachetune.jit
        def doubled(x):
            return 2 * x
        @cachetune.jit(do_not_specialize=["n"])
        def kernel(x, n):
            tl.store(x, doubled(tl.load(x)) + n)
        x = torch.ones(1)
        kernel[(1,)](x, 3)
        print(x.item(), type(kernel).__name__)
    """
    assert script(text, TRITON_INTERPRET="1").stdout.split() == ["5.0", "InterpretedFunction"]


def test_copies_launch_by_themselves(jit, driver, counted):
    kernel, x = jit(bump), torch.zeros(16)
    kernel[(1,)](x, 16)
    duplicate = copy.copy(kernel)
    duplicate.debug = True
    for _ in range(2):
        assert [each[(1,)](x, 16).metadata.debug for each in (kernel, duplicate)] == [False, True]


def test_it_pickles_as_inductor_does_it(jit, simulated):
    kernel = jit(bump)
    kernel[(1,)](torch.zeros(16), 16)
    kernel.fn = kernel.__globals__ = kernel.used_global_vals = kernel._hash_lock = None
    for duplicate in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert type(duplicate) is type(kernel) and duplicate.src == kernel.src


def test_gluon(installed, driver, counted):
    compiled = gluon_bump[(1,)](torch.zeros(64), BLOCK=64, num_warps=2)
    assert "ttir" not in compiled.asm and (driver.last.block[0], counted.jit_compiles) == (64, 1)


def test_dynamo_traces_it_and_its_eager_backend_launches_it(jit, simulated, counted, monkeypatch):
    def doubled(x):
        kernel[(1,)](x, 16, 1, BLOCK=16)
        return 2 * x

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    kernel, x = jit(bump), torch.zeros(16)
    doubled(x)
    torch.compiler.reset()
    assert torch.compile(doubled, backend="eager", fullgraph=True)(x).tolist() == [4] * 16
    assert counted.jit_launches == 2


def test_a_subclass_keeps_its_run(installed, driver):
    class Wide(JITFunction):
        def run(self, *args, **kwargs):
            return super().run(*args, num_warps=8, **kwargs)

    kernel = Wide(bump)
    for _ in range(3):
        kernel[(1,)](torch.zeros(16), 16)
        assert driver.last.block[0] == 256


def test_a_subclass_that_compiles_its_own_way_is_left_to_triton(installed, both, counted, warned):
    class Patching(JITFunction):
        def _do_compile(self, *args):
            compiled = super()._do_compile(*args)
            compiled.patched = True
            return compiled

    assert Patching(bump)[(1,)](torch.zeros(16), 16).patched
    assert (len(both.stub.launched), counted.jit_launches, warned()) == (1, 0, [])
    with cachetune.configure(mode="sealed"):
        Patching(bump)[(1,)](torch.zeros(16), 16)
    [warning] = warned()
    assert "bump is left to Triton" in warning and "_do_compile" in warning


@needs_triton_3_9
def test_keyword_only_parameters(jit, device):
    x = torch.zeros(2, device=device)
    jit(keyword_only)[(1,)](x, value=3.0)
    assert x.tolist() == [3, 3]


@needs_triton_3_9
def test_a_kernel_with_a_star_is_left_to_triton(jit, both):
    kernel = jit(starred)
    for values in ((2.0,), (2.0, 3.0)):
        kernel[(1,)](torch.zeros(1), *values)
    assert len(both.stub.launched) == 2


def test_an_unknown_triton_keeps_its_plain_kernels(jit, both, monkeypatch):
    monkeypatch.setattr(toolchain, "NEWEST_KNOWN", (3, 0))
    jit(bump)[(1,)](torch.zeros(16), 16)
    assert (len(both.stub.launched), stored(entries.BINARIES)) == (1, [])


def test_another_driver_gets_the_launches_from_when_it_is_active(jit, both, monkeypatch):
    class Other(StubDriver):
        pass

    kernel, x = jit(bump), torch.zeros(16)
    for _ in range(3):
        kernel[(1,)](x, 16)
    monkeypatch.setattr(triton.runtime.driver, "_active", other := Other())
    launches = both.last.count
    kernel[(1,)](x, 16)
    assert (len(other.launched), both.last.count) == (1, launches)


def test_the_setting_hands_back_tritons_functions_only(installed, both):
    theirs, ours, x = triton.jit(bump), cachetune.jit(bump), torch.zeros(16)
    for wanted, by_triton in ((True, 0), (False, 3), (True, 3)):
        with cachetune.configure(jit=wanted):
            for _ in range(3):
                theirs[(1,)](x, 16)
                ours[(1,)](x, 16)
        assert len(both.stub.launched) == by_triton


def test_after_uninstall_triton_finds_none_of_cachetunes_kernels(installed, both):
    kernel, x = triton.jit(bump), torch.zeros(16)
    ours = kernel[(1,)](x, 16)
    cachetune.uninstall()
    assert kernel.device_caches[0][0] == {}
    assert type(kernel[(1,)](x, 16)) is triton.compiler.CompiledKernel is not type(ours)


def test_a_tuner_that_is_left_to_triton_still_launches_through_cachetune(installed, both, counted):
    class Wrapper:
        fn = triton.jit(bump)
        arg_names = fn.arg_names

        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs)

    tuner = triton.autotune(blocks(16, 32), [], do_bench=lambda call, quantiles: [call() or 1.0] * 3)
    tuner(Wrapper())[(1,)](torch.zeros(16), 16)
    assert (counted.searches, counted.jit_compiles, both.stub.launched) == (0, 2, [])
