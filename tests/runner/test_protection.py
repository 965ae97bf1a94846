"""A call that tunes has the effect of one launch."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from tests import kernels
from tests.kernels import blocks, covering


def test_atomic_sums_are_not_repeated(device):
    kernel = cachetune.cached_autotune(blocks(16, 32, 64, 128))(kernels.total)
    for _ in range(2):
        out = torch.zeros(1, device=device)
        kernel[covering(120)](torch.ones(120, device=device), out, 120)
        assert out.item() == 120


def test_reset_to_zero_applies_to_trials_only(device, counted):
    first, second = (
        cachetune.autotune(blocks(16, 32), ["n"], reset_to_zero=["x"])(kernels.bump) for _ in range(2)
    )
    for kernel in (first, first, second):
        x = torch.full((16,), 5, device=device)
        kernel[(1,)](x, 16)
        assert x.tolist() == [6] * 16
    assert (counted.searches, counted.store_hits) == (1, 1)


def test_an_output_that_is_also_an_input_is_changed_once(device):
    x, y = torch.randn(2, 100, device=device)
    expected = x + y
    cachetune.cached_autotune(blocks(32, 64))(kernels.add)[covering(100)](x, y, x, 100)
    assert torch.equal(x, expected)


def test_memory_beyond_a_view_is_protected_too(device):
    whole = torch.zeros(64, device=device)
    cachetune.cached_autotune(blocks(32, 64))(kernels.bump)[covering(60)](whole[3:4], 60)
    assert whole.tolist() == [0] * 3 + [1] * 60 + [0]


def test_every_trial_sees_the_original_data_layout_and_aliasing(simulated):
    buffer = np.arange(200, dtype=np.float32)
    x, out = torch.from_numpy(buffer[1:129])[::2], torch.from_numpy(buffer[70:])
    y, seen = torch.zeros(64), []

    def note(program, values):
        offset = values["out"].data_ptr() - values["x"].data_ptr()
        layout = (values["x"].stride(), values["x"].data_ptr() % 512, offset, values["y"] is y)
        seen.append((layout, values["x"].tolist()))

    simulated.on_launch = note
    cachetune.cached_autotune(blocks(32, 64))(kernels.add)[covering(64)](x, y, out, 64)
    assert len(seen) > 4 and all(trial == seen[-1] for trial in seen)
    assert simulated.launched[0]["x"] is not x and simulated.launched[-1]["x"] is x


def test_trials_see_zeros_where_asked(simulated):
    seen = []
    simulated.on_launch = lambda program, values: seen.append(values["x"][0].item())
    cachetune.autotune(blocks(16, 32), [], reset_to_zero=["x"])(kernels.bump)[(1,)](torch.full((16,), 5), 16)
    assert set(seen[:-1]) == {0} and seen[-1] == 5


def test_a_configs_hook_touches_the_callers_data_once(device):
    def scale(values):
        values["y"].mul_(2)

    x, y, out = torch.ones(3, 32, device=device)
    cachetune.autotune(blocks(32, 64, pre_hook=scale), [])(kernels.add)[(1,)](x, y, out, 32)
    assert y.tolist() == [2] * 32 and out.tolist() == [3] * 32


def test_descriptors_are_protected_and_shaped_by_their_hook(device, counted):
    kernel = cachetune.autotune(blocks(16, 32, pre_hook=kernels.set_block_shapes), [])(kernels.double_tiles)
    source, target = torch.ones(64, 32, device=device), torch.ones(64, 32, device=device)
    for expected in (3, 5, 7):
        kernel[covering(64)](*(TensorDescriptor.from_tensor(tensor, [1, 32]) for tensor in (source, target)))
        assert target.unique().tolist() == [expected]
    assert counted.configs_timed == 2


@triton.jit
def bump_pair(pair, sizes, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(pair[1] + index, tl.load(pair[0] + index, index < sizes[0]) + tl.load(pair[1]), index < sizes[1])


def test_tensors_in_tuples_are_protected(device):
    kernel = cachetune.autotune(blocks(16, 32), [])(bump_pair)
    x, out = torch.ones(16, device=device), torch.ones(16, device=device)
    for expected in (2, 3):
        kernel[(1,)]((x, out), (16, 1))
        assert out.tolist() == [expected] + [1] * 15


def test_a_reinterpreted_tensor_is_protected(device):
    x = torch.zeros(16, dtype=torch.int32, device=device)
    kernel = cachetune.autotune(blocks(16, 32), [])(kernels.bump)
    for _ in range(2):
        kernel[(1,)](triton.reinterpret(x, tl.uint32), 16)
    assert x.tolist() == [2] * 16


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autograd_does_not_notice_trials(device, mode):
    x = torch.nn.Parameter(torch.zeros(16, device=device))
    with mode():
        cachetune.autotune(blocks(16, 32), [], restore_value=["x"])(kernels.bump)[(1,)](x, 16)
    assert x.tolist() == [1] * 16 and x.grad_fn is None


def test_a_tensor_that_a_heuristic_or_a_config_supplies_is_protected(device):
    workspace = torch.zeros(16, device=device)
    layer = triton.heuristics({"x": lambda args: workspace})
    cachetune.autotune(blocks(16, 32), [])(layer(kernels.bump))[(1,)](n=16)
    configs = [triton.Config({"x": workspace}, num_warps=warps) for warps in (1, 2)]
    cachetune.autotune(configs, [])(kernels.bump)[(1,)](n=16)
    assert workspace.tolist() == [2] * 16


def test_copies_keep_what_a_program_hung_on_a_tensor(device):
    x = torch.nn.Parameter(torch.zeros(64, device=device))
    x.rows = 64
    kernel = cachetune.autotune(blocks(16, 32), [])(kernels.bump)
    kernel[lambda values: (values["x"].rows // values["BLOCK"],)](x, 64)
    assert x.tolist() == [1] * 64


def test_a_winner_that_does_not_fit_the_call_leaves_no_trace_of_its_hook(driver):
    driver.cost, out = lambda settings: settings["BLOCK"], torch.zeros(1)
    configs = blocks(4, 8, pre_hook=lambda values: values["out"].add_(1))
    kernel = cachetune.cached_autotune(configs)(kernels.mark)
    for n in (8, 8, 262144, 262144):
        kernel[lambda meta: (1, meta["n"] // meta["BLOCK"])](out, n)
    assert out.item() == 4


def test_what_an_override_might_write_is_protected(driver, tmp_path):
    x, seen = torch.zeros(64), []
    plain = cachetune.cached_autotune(blocks(64))(kernels.add)[(1,)](x, x, x, 64)
    (override := tmp_path / "add.ttir").write_text(plain.asm["ttir"])
    configs = [triton.Config({"BLOCK": 64}, num_warps=warps, ir_override=str(override)) for warps in (1, 2)]
    kernel = cachetune.cached_autotune(configs)(kernels.add)
    kernel[lambda values: seen.append(values["x"] is x) or (1,)](x, x.clone(), x.clone(), 64)
    assert False in seen


def test_loaded_pointers_are_noticed_under_tritons_interpret_switch(script):
    text = """
        import torch, triton, triton.language as tl, cachetune
        @cachetune.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], [])
        @triton.jit
        def kernel(table):
            target = tl.load(table).to(tl.pointer_type(tl.float32))
            tl.store(target, tl.load(target) + 1)
        x = torch.zeros(1)
        kernel[(1,)](torch.tensor([x.data_ptr()]))
        print(int(x))
    """
    done = script(text, TRITON_INTERPRET="1")
    assert done.stdout == "1\n" and "is not tuned" in done.stderr
