import ctypes
import inspect
import threading

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from cachetune import prepare
from tests import kernels
from tests.kernels import blocks
from tests.tools.manifest.conftest import calls_in
from tests.tools.prepare.steps import Training, make_double, tuned_scale


def marker(*sizes, **options):
    return cachetune.autotune(blocks(*sizes), ["n"], **options)(kernels.mark)[(1,)]


def compiled(counted):
    assert cachetune.wait_for_compiles(200)
    return counted.compiles, counted.jit_compiles


def test_it_compiles_forward_and_backward_so_that_the_real_step_compiles_nothing(gpu, counted, warned):
    step, batch = Training(), torch.randn(4, 8)
    prepared = prepare(step, batch)
    assert (prepared.calls, prepared.complete, prepared.reason) == (2, True, None)
    assert compiled(counted) == (3, 1) and (gpu.launched, counted.searches, warned()) == ([], 0, [])
    step(batch)
    assert compiled(counted) == (3, 1) and counted.searches == 1


def test_keywords_go_to_the_function_whatever_their_names(gpu):
    assert (
        prepare(lambda function, args: marker(1, 2)(function, args), function=torch.zeros(1), args=5).calls
        == 1
    )


def test_a_warm_call_with_real_tensors_is_not_launched_from_c(driver):
    out, tuned, plain = torch.zeros(1), marker(1, 2), cachetune.jit(kernels.mark.fn)[(1,)]

    def step():
        tuned(out, 5)
        plain(out, 5, 4)

    step(), step()
    launches = driver.last.count
    assert prepare(step).calls == 2 and driver.last.count == launches
    step(), step()
    before = cachetune.stats().direct_launches
    step()
    assert (driver.last.count, cachetune.stats().direct_launches) == (launches + 6, before + 1)


def test_other_threads_go_on_launching_and_lend_it_no_route(driver):
    out, tuned = torch.zeros(1), marker(1, 2)
    tuned(out, 5)
    launches = driver.last.count

    def step():
        other = threading.Thread(target=lambda: [tuned(out, 5) for _ in range(3)])
        other.start()
        other.join()
        tuned(out, 5)

    assert prepare(step).calls == 1 and driver.last.count == launches + 3


def test_without_install_tritons_kernels_are_not_launched_and_stay_tritons(simulated, warned):
    before = (triton.JITFunction.run, triton.runtime.Autotuner.run, torch.nn.Module.__call__)
    assert prepare(Training(), torch.randn(4, 8)).calls == 2 and not simulated.launched
    assert before == (triton.JITFunction.run, triton.runtime.Autotuner.run, torch.nn.Module.__call__)
    assert ["only after install()" in message for message in warned()] == [True]


def test_with_the_jit_setting_off_plain_kernels_are_counted_and_not_compiled(gpu, counted):
    cachetune.configure(jit=False)
    assert prepare(Training(), torch.randn(4, 8)).calls == 2 and compiled(counted) == (3, 0)


def test_repeated_calls_are_counted_and_looked_at_once(gpu, counted, monkeypatch):
    submitted, submit, tuned = [], gpu.submit, marker(1, 2)
    monkeypatch.setattr(gpu, "submit", lambda *args: submitted.append(args) or submit(*args))
    assert prepare(lambda out: [tuned(out, 5) for _ in range(50)], torch.zeros(1)).calls == 50
    assert len(submitted) == 2


def test_a_view_gets_the_binary_of_its_alignment(gpu, counted):
    tuned, out = marker(4), torch.zeros(8)
    prepare(lambda out: tuned(out[1:], 5), out)
    assert compiled(counted) == (1, 0)
    tuned(out[1:], 5)
    assert compiled(counted) == (1, 0)


def test_descriptors_and_their_hooks(gpu, counted):
    tuned = triton.autotune(blocks(8, 16, pre_hook=kernels.set_block_shapes), [])(kernels.double_tiles)

    def step(source, target):
        tuned[kernels.covering(32)](
            *(TensorDescriptor.from_tensor(each, [1, 32]) for each in (source, target))
        )

    tensors = torch.ones(32, 32), torch.zeros(32, 32)
    assert prepare(step, *tensors).complete and compiled(counted) == (2, 0)
    step(*tensors)
    assert compiled(counted) == (2, 0) and tensors[1].eq(2).all()


def test_with_a_stored_winner_only_its_binary_is_compiled(gpu, counted):
    gpu.cost = lambda settings: 1 / settings["BLOCK"]
    marker(1, 2, 4)(torch.zeros(8), 5)
    counted.reset()
    tuned, out = marker(1, 2, 4), torch.zeros(8)[1:]
    prepare(tuned, out, 5)
    assert compiled(counted) == (1, 0)
    tuned(out, 5)
    assert compiled(counted) == (1, 0) and out[0] == 4


@pytest.mark.parametrize(("mode", "count"), [("frozen", (1, 1)), ("strict", (0, 0)), ("sealed", (0, 0))])
def test_it_compiles_no_more_than_the_mode_would(gpu, counted, mode, count):
    cachetune.configure(mode=mode)
    assert prepare(Training(), torch.randn(4, 8)).complete and compiled(counted) == count


def test_a_pinned_config_a_warmup_and_an_empty_grid(gpu, counted):
    pinned, warmed, idle = (triton.autotune(blocks(n, 2 * n), [])(kernels.mark) for n in (1, 4, 16))
    pinned.cache[("torch.float32",)] = pinned.configs[1]

    def step(out):
        pinned[(1,)](out, 5)
        warmed.warmup(out, 5, grid=(1,))
        idle[(0,)](out, 5)
        assert pinned.best_config is pinned.configs[1]

    assert prepare(step, torch.zeros(1)).complete and compiled(counted) == (3, 0)
    assert not hasattr(pinned, "best_config")


def needs_a_value(out):
    return out.sum().item()


def needs_a_shape(out):
    return out.nonzero()


def needs_an_address(out):
    assert out.data_ptr() % 16 == 0 and out[1:].data_ptr() & 15 == 4 and out.data_ptr() == out[:1].data_ptr()
    return ctypes.memset(int(out.data_ptr()), 1, 4)


def needs_a_kernel(out):
    return marker(1, 2)(out, 5).n_regs


def needs_a_time(out):
    return cachetune.cached_autotune(blocks(1, 2))(kernels.mark).autotune_to_one_config(out, 5, grid=(1,))


def nests(out):
    return prepare(print)


def raises(out):
    raise KeyError("no such\nlayer")


def exits(out):
    raise SystemExit(3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (needs_a_value, "needs a tensor's real data"),
        (needs_a_shape, "needs a tensor's real data"),
        (needs_an_address, "needs the address of a tensor"),
        (needs_a_kernel, "reads 'n_regs' of a kernel"),
        (needs_a_time, "times a kernel"),
        (nests, "calls prepare"),
        (raises, "KeyError: 'no such"),
        (exits, "SystemExit: 3"),
    ],
)
def test_it_stops_says_where_and_keeps_what_it_found(gpu, counted, warned, function, cause):
    first, last, out = marker(1, 2), marker(4, 8), torch.zeros(4)
    prepared = prepare(lambda out: (first(out, 5), function(out), last(out, 5)), out)
    lines, start = inspect.getsourcelines(function)
    assert f"{__file__}, line {start + len(lines) - 1}, in {function.__name__}: " in prepared.reason
    assert cause in prepared.reason and not prepared.complete and prepared.reason in warned()[-1]
    assert compiled(counted) == (2, 0) and not gpu.launched
    first(out, 5)
    assert out[0] in (1, 2) and compiled(counted) == (2, 0)


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="takes the function itself and then its arguments, not a Tensor"):
        prepare(torch.zeros(1))


def test_a_compiled_function_runs_eagerly(gpu):
    graphs = []
    double = make_double()
    step = torch.compile(lambda x: double(x + 1), backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert prepare(step, torch.zeros(8)).calls == 1 and not graphs


def test_it_records_the_manifest_that_the_real_step_would(gpu, tmp_path):
    def step(x, index):
        tuned_scale[kernels.covering(100)](x[1:], x + 1, 100)
        kernels.bump[(1,)](index, 4)

    tensors = torch.zeros(101), torch.zeros(4, dtype=torch.int32)
    with cachetune.record(tmp_path / "dry.jsonl", contents=True):
        assert prepare(step, *tensors).complete and not gpu.launched
    with cachetune.record(tmp_path / "real.jsonl", contents=True):
        step(*tensors)
    assert len(calls_in(tmp_path / "dry.jsonl")) == 2
    assert calls_in(tmp_path / "dry.jsonl") == calls_in(tmp_path / "real.jsonl")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_on_a_gpu_it_launches_nothing_and_changes_no_result(counted, warned, options):
    cachetune.install()
    try:
        batch, losses = torch.randn(4, 8, device="cuda"), []
        for prepares in (True, False):
            step = Training("cuda", **options)
            for _ in range(2):
                if prepares:
                    torch.cuda.synchronize()
                    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                        assert prepare(step, batch).complete
                    on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
                    assert not on_gpu and compiled(counted) == (3, 1)
                losses.append(step(batch).item())
    finally:
        cachetune.uninstall()
    assert losses[:2] == losses[2:] and compiled(counted) == (3, 1) and not warned()


@pytest.mark.gpu
def test_on_a_gpu_neither_a_kept_kernel_nor_a_graph_is_launched():
    x = torch.zeros(16, device="cuda")
    kept = triton.jit(kernels.bump.fn)[(1,)](x, 16, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    prepared = prepare(lambda: (kept[(1, 1, 1)](x, 16, 2, 16), graph.replay()))
    assert prepared.calls == 1 and "replays a CUDA graph" in prepared.reason and x.eq(2).all()


@pytest.mark.gpu
def test_on_a_gpu_a_warm_call_with_real_tensors_is_not_launched(counted):
    x = torch.zeros(16, device="cuda")
    tuned, plain = cachetune.autotune(blocks(16, 32), [])(kernels.bump), cachetune.jit(kernels.bump.fn)

    def step():
        tuned[(1,)](x, 16)
        plain[(1,)](x, 16)

    step(), step()
    assert prepare(step).calls == 2 and x.eq(4).all()
    step()
    counted.reset()
    step()
    assert x.eq(8).all() and counted.direct_launches == 1
