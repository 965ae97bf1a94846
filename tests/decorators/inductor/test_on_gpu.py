"""Every candidate of many kinds of kernel computes what Inductor's does, and CUDA graphs work."""

import pytest
import torch
from torch.nn import functional

import cachetune
from tests import kernels
from tests.decorators.inductor.test_backend import compiled, tunings
from tests.kernels import blocks, covering

pytestmark = pytest.mark.gpu


def layer_norm_backward(x):
    def normed(x, weight, bias):
        return functional.layer_norm(x, weight.shape, weight, bias)

    _, backward = torch.func.vjp(normed, x, x[0].clone(), x[1].clone())
    return backward(x.roll(1, 0) * 0.01)


CASES = {
    "softmax": (lambda x: torch.softmax(x, -1), (300, 1000)),
    "long rows": (lambda x: torch.var_mean(x, -1), (37, 20000)),
    "columns": (lambda x: (x.amax(0), x.argmax(0)), (3000, 4096)),
    "transpose": (lambda x: x.t().contiguous() + 1, (1024, 6144)),
    "narrow transpose": (lambda x: x.t().contiguous() + 1, (2, 3 * 2**20)),
    "gather": (lambda x: x[(x[:, 0].abs() * 100).long() % 500].tanh(), (500, 130)),
    "scatter": (lambda x: x.new_zeros(7, 130).index_add(0, (x[:, 0] > 0).long(), x.round()), (500, 130)),
    "masks and bytes": (lambda x: ((x > 0).any(1), (x * 9).abs().to(torch.uint8) + 1), (500, 130)),
    "fp8": (lambda x: (x * 2).to(torch.float8_e4m3fn).view(torch.uint8), (512, 256)),
    "scan and sort": (lambda x: (x.round().cumsum(1), x.sort(1).values), (200, 100)),
    "cat": (lambda x: torch.cat([x.sin(), x[:, :7] * 2], 1), (333, 65)),
    "pool": (lambda x: functional.max_pool2d(x, 3, 2, 1), (8, 16, 33, 33)),
    "mixed order": (layer_norm_backward, (32768, 768)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_all_candidates_agree_with_inductor(left_to_inductor, name, dynamic):
    function, shape = CASES[name]
    x = torch.randn(shape, device="cuda")
    with cachetune.configure(verify=True):
        ours = compiled(function, dynamic=dynamic)(x)
    assert tunings()
    assert not [trial.failure for each in tunings() for trial in each.trials if trial.rejected]
    torch.testing.assert_close(ours, torch.compile(function, dynamic=dynamic)(x), rtol=1e-3, atol=1e-3)


def test_y_programs_overflow_onto_z(left_to_inductor):
    function = compiled(lambda x: x.t().contiguous() + 1, dynamic=True)
    for rows in (512, 2**26 + 2**20 + 3):
        x = torch.randn(3, rows, device="cuda", dtype=torch.float16)
        assert torch.equal(function(x), x.t() + 1)
    assert not left_to_inductor


def test_an_index_out_of_range_is_caught(script):
    done = script(
        """
        import torch
        gather = torch.compile(lambda x, index: x[index] + 1, backend="cachetune")
        x, index = torch.randn(64, device="cuda"), torch.zeros(500, dtype=torch.long, device="cuda")
        gather(x, index)
        print(gather(x, index + 70).cpu())
        """,
        check=False,
    )
    assert "index out of bounds" in done.stderr and done.returncode


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_training_with_cuda_graphs(left_to_inductor, counted, mode):
    kernel = cachetune.autotune(blocks(128, 512), ["n"])(kernels.add)
    layers = [torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU()]
    model = torch.nn.Sequential(*layers).cuda()

    def loss(x):
        doubled = torch.empty_like(x)
        kernel[covering(x.numel())](x, x, doubled, x.numel())
        return model(doubled).square().sum(-1).mean()

    def step(function, x):
        model.zero_grad()
        value = function(x)
        value.backward()
        return [each.detach().clone() for each in (value, *(p.grad for p in model.parameters()))]

    function = compiled(loss, mode=mode)
    for _ in range(4):
        x = torch.randn(128, 64, device="cuda")
        counted.reset()
        ours = step(function, x)
        replayed = counted.direct_launches + counted.fallback_launches == 0
        torch.testing.assert_close(ours, step(loss, x), rtol=1e-3, atol=1e-3)
    assert replayed
    assert len(tunings()) > 2


def test_warm_launches_are_from_c(left_to_inductor, counted):
    function, x = (
        compiled(lambda x: torch.softmax(x, -1).t().contiguous()),
        torch.randn(64, 500, device="cuda"),
    )
    function(x)
    counted.reset()
    function(x)
    assert counted.direct_launches > 0 == counted.fallback_launches
