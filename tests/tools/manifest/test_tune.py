import pytest
import torch

import cachetune
from cachetune.store import manage, open_store
from cachetune.tools.manifest import manifest, tasks, tensors
from cachetune.tools.manifest.inputs import Inputs
from cachetune.tools.manifest.tune import Plan
from tests.tools.manifest import kernels
from tests.tools.manifest.conftest import search


def declare_scale(work, *sizes):
    for n in sizes:
        x, out = torch.empty(n, device="meta"), torch.empty(n, device="meta")
        cachetune.Manifest(work).add(kernels.scale, x, out, n, 2.0, grid=kernels.covering(n))


def test_the_program_then_needs_no_search_or_compile(work, tmp_path, simulated, command, counted):
    def step():
        kernels.run_varied()
        kernels.run_described()
        kernels.run_generated()

    simulated.executes = False
    with cachetune.record(work), cachetune.configure(mode="frozen"):
        step()
    simulated.compiles, simulated.cost = True, lambda config: 1 / config["BLOCK"]
    assert [(outcome.status, outcome.reason) for outcome in search(work)] == [("tuned", "")] * 3
    assert [outcome.status for outcome in search(work)] == ["stored"] * 3
    assert command("export", tmp_path / "warm.zip", "--winners-only", "--json").data["binaries"] == 3
    counted.reset()
    with cachetune.configure(dir=tmp_path / "node", mounts=[tmp_path / "warm.zip"], mode="strict"):
        step()
    assert (counted.searches, counted.compiles, counted.store_hits) == (0, 0, 3)
    assert kernels.varied.fn.best_config.kwargs == {"BLOCK": 32}


def test_indices_are_never_made_up(work, simulated):
    cachetune.Manifest(work).add(kernels.gather, *kernels.gather_arguments(), grid=kernels.covering(64))
    [outcome] = search(work)
    assert outcome.status == "skipped" and "integers from index, which" in outcome.reason
    assert not simulated.launched
    assert search(work, "tests.tools.manifest.kernels:valid_inputs")[0].status == "tuned"
    assert simulated.launched[0]["index"].tolist() == list(range(64))


def test_recorded_contents_serve_as_indices(work, simulated):
    arguments = kernels.gather_arguments()
    cachetune.Manifest(work, contents=True).add(kernels.gather, *arguments, grid=kernels.covering(64))
    assert search(work)[0].status == "tuned"
    assert simulated.launched[0]["index"].equal(arguments[1])


def test_a_grid_that_was_not_recorded_is_not_guessed(work, simulated, monkeypatch):
    declare_scale(work, 64)
    monkeypatch.setattr(kernels.scale, "configs", kernels.blocks(16, 32))
    assert "record on this kind of GPU" in search(work)[0].reason


def test_inputs_keep_layout_alignment_and_sharing():
    base, describer, inputs = torch.zeros(8, 6), tensors.Describer(), Inputs(torch.device("cpu"))
    views = [base[1:, 1::2].T, base[2].expand(3, 6), base.view(torch.uint8)[:0], torch.zeros(4) > 0]
    made = [inputs.make(describer.layout(view)) for view in views]
    assert [tensors.outline(t) for t in made] == [tensors.outline(view) for view in views]
    assert made[1].data_ptr() - made[0].data_ptr() == views[1].data_ptr() - views[0].data_ptr()
    assert made[0].std() > 0 and not inputs.blank


@pytest.mark.parametrize("inputs", ["nothing", "no_such_module:f", "tests.tools.manifest.kernels:__name__"])
def test_a_bad_factory_is_named(work, command, inputs):
    declare_scale(work, 64)
    result = command("tune", work, "--inputs", inputs)
    assert result.code == 1 and "--inputs" in result.err


def test_a_process_that_dies_costs_only_its_key(work, command):
    declare_scale(work, 13, 64)
    with cachetune.configure(backend="interpreter"):
        result = command("tune", work, "--inputs", "tests.tools.manifest.kernels:deadly_inputs", "--json")
    assert (result.code, result.data["tuned"], result.data["skipped"]) == (1, 1, 1)
    assert "line 1: scale: its process ended with status 9" in result.err
    assert [winner["key"] for winner in command("ls", "--json").data[0]["winners"]] == [{"n": "64"}]


def test_a_clusters_next_task_leaves_out_a_config_that_crashed(work, simulated, monkeypatch):
    def settle(timeout):
        if simulated.launched[-1]["BLOCK"] == 32:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return True

    declare_scale(work, 64)
    monkeypatch.setattr(simulated, "settle", settle)
    store, statuses = open_store(), []
    for _ in range(2):
        simulated.stuck = False
        known = manage.incidents_of(store, "scale")
        gains, [outcome] = tasks.search(list(manifest.read(work)), Plan([]), {}, b"", known)
        gains.add_to(store)
        statuses.append((outcome.status, outcome.spoils_worker, len(gains.incidents)))
    assert statuses == [("skipped", True, 1), ("tuned", False, 1)]


@pytest.mark.gpu
def test_winners_of_a_gpu_are_stored(work, command):
    arguments = kernels.gather_arguments(4096, "cuda")
    cachetune.Manifest(work, contents=True).add(kernels.gather, *arguments, grid=kernels.covering(4096))
    result = command("tune", work, "--json")
    # Beside other work on the GPU the timings may be noisy.
    assert all("provisional" in problem for problem in result.data["problems"]), result
    [winner] = command("ls", "--json").data[0]["winners"]
    assert winner["key"] == {"n": "4096"} and winner["gpu"] != "interpreter" and winner["ms"] > 0


@pytest.mark.gpu
def test_a_kernel_that_needs_scratch_memory_is_tuned_without_its_programs_allocator(work, library, command):
    module = library("""
        import triton, triton.language as tl, cachetune

        @cachetune.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], key=[])
        @triton.jit
        def double(x):
            tile = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [64, 64])
            tile.store([0, 0], 2 * tile.load([0, 0]))
    """)
    cachetune.Manifest(work).add(module.double, torch.empty(64, 64, device="meta"), grid=(1,))
    result = command("tune", work, "--json")
    assert all("provisional" in problem for problem in result.data["problems"]), result
    assert command("ls", "--json").data[0]["winners"][0]["ms"] > 0
