import pytest
import torch

import cachetune
from cachetune.tools.observe import cycles
from cachetune.tools.observe.profiling import Profile
from tests.conftest import has_gpu

without_gpu = pytest.mark.skipif(has_gpu(), reason="for machines without a GPU")


def passes(done):
    print(done.stdout, done.stderr[-6000:], sep="\n----- stderr\n")
    return done.returncode == 0


@pytest.mark.gpu
def test_proton_on_a_gpu(script):
    assert passes(script("from tests.tools.observe.profile_checks import main; main('cuda')", check=False))


@without_gpu
def test_protons_runtime_on_a_stub_driver(script):
    program = """
        import os, torch, triton, cachetune
        from tests.tools.observe import stub_driver
        stub = stub_driver.plug_in_for_proton()
        from cachetune._triton import proton
        from tests.tools.observe.profile_checks import CONFIGS, main, matmul, problem

        def cycles_are_those_of_each_warp(device):
            grid, arguments = problem(256, device)
            with cachetune.profile("exact") as result:
                matmul[grid](*arguments)
            for row in result.rows:
                steps = 5 if row.scope == ("loop",) else 1
                assert row.cycles == steps * stub_driver.scope_cycles(row.warp), row

        def a_rank_starts_late_and_profiles_only_a_stock_tuners_winner(device):
            times, (grid, arguments) = iter([1.0, 2.0]), problem(256, device)
            stock = triton.autotune(CONFIGS, ["M"], do_bench=lambda run, **_: [run() or next(times)] * 3)
            stub.launched.clear()
            proton.device_is_settled, os.environ["RANK"] = lambda: False, "3"
            with cachetune.profile("stock") as result:
                assert not proton.hooks.profiling()
                stock(matmul.fn)[grid](*arguments)
            assert [launch.profile_scratch_size > 0 for launch in stub.launched] == [False, False, True]
            assert {row.warp for row in result.rows} == {0, 1, 2, 3}
            assert result.files[0].name == "stock-rank3.txt"

        main("cpu", cycles_are_those_of_each_warp, a_rank_starts_late_and_profiles_only_a_stock_tuners_winner)
    """
    assert passes(script(program, check=False))


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("fast", "Unknown mode"),
        ("default:buffer_size", "Malformed"),
        ("default:bufer_size=64", "bufer_size"),
        ("default:buffer_size=big", "big"),
        ("mma:optimizations=magic", "magic"),
        ("default:granularity=cta", "granularity=warp"),
        ("default:sampling_strategy=selective:sampling_options=2,1", "rising order"),
    ],
)
def test_a_bad_mode_is_named(tmp_path, mode, cause):
    with pytest.raises(ValueError, match=f"mode .* is not valid: .*{cause}"):
        cachetune.profile(tmp_path / "p", mode=mode).__enter__()


def test_other_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="launches"):
        cachetune.profile(tmp_path / "p", launches=0).__enter__()
    with pytest.raises(ValueError, match="path must be"):
        cachetune.profile(tmp_path).__enter__()
    with pytest.raises(TypeError, match="autotuned kernel"):
        Profile().compare(print, (1,))


@without_gpu
def test_without_a_gpu_the_error_says_so_and_nothing_stays_on(tmp_path):
    for _ in range(2):
        with pytest.raises(cachetune.CachetuneError, match="needs a GPU"):
            cachetune.profile(tmp_path / "p").__enter__()
    assert not cachetune.core.events.launch_listeners and not list(tmp_path.iterdir())


def test_compare_gives_each_config_fresh_copies_that_keep_their_aliasing(stub, add_kernel):
    import triton

    x, seen = torch.zeros(64), []

    def write(arguments):
        source, target = arguments[:2]
        target += 1
        seen.append((source.sum().item(), target.stride()))

    stub.on_launch, hooked = write, []
    configs = [
        triton.Config({"XBLOCK": size}, pre_hook=lambda given: hooked.append(given["n"])) for size in (16, 64)
    ]
    Profile().compare(cachetune.autotune(configs, ["n"])(add_kernel), (1,), x, x[::2], n=32)
    assert seen == [(32, (2,))] * 2 and hooked == [32, 32] and not x.any()


def test_scopes_nest_by_time_and_average_over_programs_and_launches():
    def event(name, start, length, program, warp=0):
        place = {"pid": f"k Core0 CTA{program}", "tid": f"warp {warp} (line 0)"}
        return {"ph": "X", "cat": "k", "name": name, "ts": start / 1000, "dur": length / 1000, **place}

    trace = [event("in", 10, 20, 0), event("out", 10, 90, 0), event("in", 40, 60, 0), event("in", 100, 8, 0)]
    rows = cycles.add_up([*trace, event("out", 0, 110, 1), event("out", 0, 40, 1, warp=1)], {"k": 2})
    assert [line.split() for line in cycles.tree_text(rows).splitlines()[2:]] == [
        ["out", "0.375", "30", "50", "10"],
        ["in", "0.5", "20", "20", "-"],
        ["in", "0.25", "2", "2", "-"],
    ]
    assert [row.scope for row in rows[:3]] == [("out",), ("out", "in"), ("in",)]
