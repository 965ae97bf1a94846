"""`torch.compile(backend="cachetune")` on Inductor's own kernels. Without a GPU one is simulated."""

import json
import textwrap

import pytest
import torch

import cachetune
from cachetune.core import CacheMissError
from cachetune.decorators.inductor import generated
from cachetune.store import manage, open_store


def centred(x, weight):
    scaled = x * weight
    return (scaled - scaled.amax(-1, keepdim=True)).t().contiguous().relu() + scaled.sum(-1)


def compiled(function, **keywords):
    return torch.compile(function, backend="cachetune", fullgraph=True, **keywords)


def tunings():
    return [each.record for each in manage.list_entries(open_store()) if hasattr(each.record, "trials")]


def test_outputs_and_gradients_are_eagers_and_every_kernel_is_searched(left_to_inductor, device, counted):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((6, 20), (20,))]
    ours, theirs = compiled(centred)(*inputs), centred(*inputs)
    torch.testing.assert_close(ours, theirs)
    forward = counted.searches
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, theirs)))
    assert 0 < forward < counted.searches
    assert not left_to_inductor


def test_a_kernel_that_updates_its_input_does_so_once(left_to_inductor, device, counted):
    x = torch.zeros(300, device=device)
    compiled(lambda x: x.add_(1))(x)
    assert counted.searches == 1
    assert torch.equal(x, torch.ones_like(x))


def test_inductors_configs_are_candidates_and_come_first(left_to_inductor, device, monkeypatch):
    seen, take = [], generated.take
    monkeypatch.setattr(generated, "take", lambda kernel: seen.append(kernel.configs()) or take(kernel))
    compiled(lambda x: x * 2)(torch.randn(3000, device=device))
    [tuning] = tunings()
    timed = [trial.params for trial in tuning.trials]
    assert timed[: len(seen[0])] == seen[0]
    assert len(timed) > len(seen[0])


def test_compiles_start_before_the_first_call(left_to_inductor, device, monkeypatch):
    from cachetune.runtime.backends import selection

    backend, submitted = selection.select(None, "auto"), []
    submit = backend.submit
    monkeypatch.setattr(backend, "submit", lambda *args: submitted.append(args[1]) or submit(*args))
    monkeypatch.setattr(generated.Taken, "run", lambda *args, stream: None)
    compiled(lambda x: x * 7)(torch.randn(3000, device=device))
    assert len(set(submitted)) > 2


def test_dynamic_shapes_share_one_search(left_to_inductor, device, counted):
    function = compiled(lambda x: (x * 2).sum(-1), dynamic=True)
    for shape in ((6, 20), (17, 33), (32, 48)):
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(function(x), (x * 2).sum(-1))
    assert counted.searches == 1


def test_other_graphs_stay_with_inductor(left_to_inductor, device, counted):
    x = torch.randn(40, device=device)
    compiled(lambda x: x + 1)(x)
    torch.compile(lambda x: x + 1)(x)
    assert (counted.searches, len(left_to_inductor)) == (1, 1)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x.sum(-1), {"deterministic": True}),
        (lambda x: x + 1, {"triton.autotune_pointwise": False}),
        (lambda x: x + 1, {"triton.multi_kernel": 1}),
        (lambda x: torch._foreach_add([x, x + 1], 1.0), {}),
    ],
)
def test_what_we_must_not_or_cannot_tune_stays_with_inductor(left_to_inductor, device, function, options):
    compiled(function, options=options)(torch.randn(6, 20, device=device))
    assert left_to_inductor


def test_a_kernel_that_the_generators_refuse_stays_with_inductor(
    left_to_inductor, device, monkeypatch, counted
):
    from torch._inductor.codegen.triton import TritonKernel

    common = TritonKernel.triton_meta_common
    monkeypatch.setattr(TritonKernel, "triton_meta_common", staticmethod(lambda: common() | {"novel": 1}))
    compiled(lambda x: x + 1)(torch.randn(40, device=device))
    assert (counted.searches, len(left_to_inductor)) == (0, 1)


def test_a_pointer_of_another_type_than_declared_stays_with_inductor(left_to_inductor, device, monkeypatch):
    taken, take = [], generated.take
    monkeypatch.setattr(generated, "take", lambda kernel: taken.append(take(kernel)) or taken[-1])
    x = torch.randn(40, device=device)
    compiled(lambda x: x + 1)(x)
    assert not left_to_inductor
    del taken[0].run
    taken[0].run(x.view(torch.int32), torch.empty_like(x), 40, stream=0)
    assert len(left_to_inductor) == 1


def test_options_reach_inductor_and_the_compiler(left_to_inductor, device, monkeypatch):
    x = torch.randn(40, device=device)
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        compiled(lambda x: x + 1, options={"no_such": 1})(x)
    taken, take = [], generated.take
    monkeypatch.setattr(generated, "take", lambda kernel: taken.append(take(kernel)) or taken[-1])
    compiled(lambda x: x * x + 1, options={"emulate_precision_casts": True})(x)
    tuner = taken[0]._tuner
    options = tuner._tuner.problem(tuner._example_call()).batch().variant(tuner.configs[0]).options
    assert options.enable_fp_fusion is False


def test_coordinate_descent_goes_on_from_the_list(left_to_inductor, device):
    x = torch.randn(3000, device=device)
    compiled(lambda x: x * 2)(x)
    [listed] = tunings()
    with cachetune.configure(dir=open_store().local.label + "-descent"):
        result = compiled(lambda x: x * 2, options={"coordinate_descent_tuning": True})(x)
        [descended] = tunings()
    torch.testing.assert_close(result, x * 2)
    assert {trial.config for trial in listed.trials} <= {trial.config for trial in descended.trials}
    if device == "cpu":  # where the smallest block wins
        assert (listed.winner.split(",")[0], descended.winner.split(",")[0]) == ("XBLOCK=128", "XBLOCK=64")
    assert not left_to_inductor


def test_the_modes_apply(left_to_inductor, device, counted):
    x = torch.randn(300, device=device)
    with cachetune.configure(mode="frozen"):
        torch.testing.assert_close(compiled(lambda x: x - 1)(x), x - 1)
    assert (counted.searches, counted.stand_ins) == (0, 1)
    with cachetune.configure(mode="strict"), pytest.raises(CacheMissError):
        compiled(lambda x: x - 2)(x)


def test_an_unknown_torch_is_plain_inductor_with_one_warning(left_to_inductor, device, monkeypatch, warned):
    from cachetune._torch import inductor

    monkeypatch.setattr(inductor, "KNOWN", ("1.0", "1.1"))
    x = torch.randn(40, device=device)
    compiled(lambda x: x + 1)(x)
    compiled(lambda x: x + 2, mode="max-autotune-no-cudagraphs")(x)
    assert len(left_to_inductor) == 2
    [warning] = warned()
    assert f"left to Inductor: this is torch {torch.__version__}, and not 1.0 to 1.1" in warning


def test_the_setting_takes_over_the_default_backend(left_to_inductor, device, counted, installed):
    x = torch.randn(40, device=device)
    torch.compile(lambda x: x + 1)(x)
    assert (counted.searches, len(left_to_inductor)) == (0, 1)
    with cachetune.configure(inductor=True):
        torch.testing.assert_close(torch.compile(lambda x: x + 2)(x), x + 2)
        cachetune.uninstall()
        torch.compile(lambda x: x + 3)(x)
    assert (counted.searches, len(left_to_inductor)) == (1, 2)


PROGRAM = """
    import json, sys, torch, cachetune
    from tests.doubles import inductor_on_cpu

    left = inductor_on_cpu.plug_in(compiles=True)
    x = torch.randn(6, 20, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    with inductor_on_cpu.configured():
        torch.compile(lambda x: (x * x).sum(-1), backend=sys.argv[1])(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    stats, hits = cachetune.stats(), torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    print(json.dumps([stats.searches, stats.compiles > 0, hits, len(left)]))
"""


def test_a_second_process_searches_and_compiles_nothing(script, tmp_path, command):
    def run(caches, *launcher, backend="cachetune", **variables):
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / caches)
        if launcher:
            (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
            text = "import sys; from cachetune.tools.cli.main import main; sys.exit(main(sys.argv[1:]))"
            return json.loads(script(text, *launcher, "program.py", backend, **variables).stdout)
        return json.loads(script(PROGRAM, backend, **variables).stdout)

    assert run("first") == [2, True, 0, 0]
    assert run("first") == [0, False, 2, 0]
    assert command("export", tmp_path / "warm.zip", "--winners-only").code == 0
    elsewhere = {"CACHETUNE_DIR": str(tmp_path / "node"), "CACHETUNE_MOUNTS": str(tmp_path / "warm.zip")}
    unedited = {"CACHETUNE_MODE": "sealed", "CACHETUNE_INDUCTOR": "1", **elsewhere}
    assert run("second", "run", backend="inductor", **unedited) == [0, False, 0, 0]


def test_its_kernels_are_recorded_precompiled_and_shipped_in_a_table(
    left_to_inductor, device, command, work, tmp_path, counted
):
    x = torch.randn(6, 20, device=device)
    with cachetune.record(work):
        compiled(lambda x: (x * 5).sum(-1))(x)
    done = command("precompile", work, "--target", "sm_80", "--json").data
    assert (done["calls"], done["problems"]) == (1, []) and done["compiled"] > 1
    assert command("table", "export", tmp_path / "table.json").code == 0
    torch.compiler.reset()
    counted.reset()
    with cachetune.configure(dir=tmp_path / "node", tables=[tmp_path / "table.json"]):
        torch.testing.assert_close(compiled(lambda x: (x * 5).sum(-1))(x), (x * 5).sum(-1))
    assert (counted.searches, counted.table_hits > 0) == (0, True)


def test_the_debug_log_names_each_kernel_that_is_taken_or_left(left_to_inductor, device, caplog):
    with cachetune.configure(log="debug"):
        compiled(lambda x: x * 2)(torch.randn(300, device=device))
        compiled(lambda x: x * 3, options={"triton.autotune_pointwise": False})(
            torch.randn(300, device=device)
        )
    assert caplog.text.count("(pointwise) is taken from Inductor") == 1
    assert caplog.text.count("(pointwise) stays with Inductor") == 1
