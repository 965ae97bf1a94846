"""The model of matrix products, and the two tuners that it prunes for."""

import json
import math

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings, strategies as st

import cachetune
from cachetune.core.devices import KNOWN_DEVICES
from cachetune.heuristics import conv_heuristics, matmul_heuristics
from cachetune.heuristics.gemm import CONV_TILES, MATMUL_TILES, Pruner, conv_gemm, matmul_gemm, tile_config
from cachetune.heuristics.gemm_model import Gemm, GemmTile, estimate_ms, shared_memory, viable
from examples.conv2d import conv2d, implicit_gemm
from tests.heuristics import kernels

DEVICES = {device.name: device for device in KNOWN_DEVICES}
H100, LARGE = DEVICES["H100"], Gemm(4096, 4096, 4096, 2)


@matmul_heuristics()
@triton.jit
def with_default(a, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, K=4096):
    tl.store(a, 0)


def favourite(gemm):
    return min(viable(gemm, MATMUL_TILES, H100), key=lambda tile: estimate_ms(gemm, tile, H100))


@pytest.mark.parametrize(
    ("tile", "expected"),  # as Triton 3.6 reports them for the example convolution on sm_90
    [((128, 128, 32, 2, 8), 32768), ((256, 64, 128, 3, 8), 245760), ((64, 64, 64, 4, 2), 49152)],
)
def test_shared_memory(tile, expected):
    assert shared_memory(LARGE, GemmTile(*tile), H100) == expected


def test_pruning_by_shared_memory_follows_device_and_type():
    assert {t[:3] for t in set(CONV_TILES) - set(viable(LARGE, CONV_TILES, H100))} == {
        (256, 64, 128),
        (256, 32, 128),
    }
    assert len(viable(LARGE, CONV_TILES, DEVICES["RTX 3090"])) < 14
    assert len(viable(Gemm(4096, 4096, 4096, 4), CONV_TILES, H100)) < 14


def test_pruning_by_pipeline_depth():
    assert {tile.stages for tile in viable(LARGE, CONV_TILES, DEVICES["V100"])} == {2}
    depths = [GemmTile(64, 64, 32, stages, 4) for stages in (2, 3, 4)]
    assert viable(Gemm(512, 512, 64, 2), depths, H100) == depths[:2]
    assert viable(LARGE, depths, H100) == depths


def test_the_model_matches_tiles_to_the_problem():
    large, small, thin = map(favourite, (LARGE, Gemm(256, 256, 4096, 2), Gemm(16, 8192, 4096, 2)))
    assert large.m * large.n >= 128 * 128
    assert small.m * small.n <= 64 * 32
    assert thin.m <= 32


def test_the_model_uses_the_devices_figures():
    tile, streaming = GemmTile(128, 64, 32, 4, 4), Gemm(2**20, 64, 64, 2)
    assert estimate_ms(streaming, tile, DEVICES["H200"]) < 0.8 * estimate_ms(streaming, tile, H100)
    one_wave, two_waves = (Gemm(128 * count, 256, 4096, 2) for count in (132, 133))
    big = GemmTile(128, 256, 64, 4, 8)
    assert estimate_ms(two_waves, big, H100) > 1.5 * estimate_ms(one_wave, big, H100)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(*[st.integers(0, 2**20)] * 3), st.sampled_from([1, 2, 4, 8]), st.sampled_from(KNOWN_DEVICES))
def test_some_tile_is_always_left_and_ranked(sizes, element_bytes, facts):
    gemm = Gemm(*sizes, element_bytes)
    for tiles in (CONV_TILES, MATMUL_TILES):
        times = [estimate_ms(gemm, tile, facts) for tile in viable(gemm, tiles, facts)]
        assert times and all(0 < time < math.inf for time in times)


def test_a_convolution_as_a_product():
    sizes = {"BATCH": 2, "OUT_H": 5, "OUT_W": 7, "KERNEL_N": 48, "IN_C": 96, "KERNEL_H": 3, "KERNEL_W": 3}
    gemm = conv_gemm({**sizes, "groups": 2}, 2)
    assert gemm == Gemm(70, 24, 432, 2, groups=2, taps=9)
    assert gemm.steps(GemmTile(64, 64, 32, 2, 4)) == 18


def test_the_pruner_reads_the_first_tensors_type_and_keywords():
    configs, prune = list(map(tile_config, MATMUL_TILES)), Pruner(matmul_gemm).early_config_prune
    half, full = (
        prune(configs, {"M": 512, "a": torch.empty(1, dtype=dtype)}, N=512, K=512)
        for dtype in (torch.float16, torch.float32)
    )
    assert set(full) < set(half)


def test_the_model_sees_defaults_and_a_dtype_that_stands_for_a_tensor(tmp_path):
    def declared(tensor):
        cachetune.Manifest(path := tmp_path / "work.jsonl").add(with_default, tensor, 4096, 4096)
        return [config["name"] for config in json.loads(path.read_text().splitlines()[-1])["configs"]]

    assert declared(torch.float32) == declared(torch.empty(4)) != declared(torch.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conv_heuristics()(kernels.matmul), "lacks parameters.*BATCH"),
        (lambda: matmul_heuristics(top_k=0), "top_k"),
        (lambda: matmul_heuristics(configs=[]), "configs is empty"),
        (lambda: matmul_heuristics(configs=[triton.Config({"BLOCK_M": 16})]), "no BLOCK_N"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_matmul(device):
    a, b = torch.randn(40, 50, device=device).half(), torch.randn(50, 30, device=device).half()
    c = torch.empty(40, 30, device=device)
    tuner = matmul_heuristics(top_k=3)(kernels.matmul)
    tuner[lambda v: (triton.cdiv(40, v["BLOCK_M"]), triton.cdiv(30, v["BLOCK_N"]))](a, b, c, M=40, N=30, K=50)
    torch.testing.assert_close(c, a.float() @ b.float(), rtol=1e-3, atol=1e-3)
    assert len(tuner.configs_timings) == 3


def test_conv_times_ten_of_sixteen_once_for_each_shape(device):
    tuner = conv_heuristics()(implicit_gemm)
    x, weight = torch.randn(1, 8, 4, 4, device=device).half(), torch.randn(8, 8, 1, 1, device=device).half()
    before = cachetune.stats().searches
    for stride in (1, 1, 2):
        conv2d(x, weight, stride, kernel=tuner)
    assert (len(tuner.configs), len(tuner.configs_timings)) == (16, 10)
    assert cachetune.stats().searches - before == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 40, 7, 9), (20, 40, 2, 3), {"stride": (1, 2), "padding": (2, 0), "dilation": (2, 1)}),
        ((2, 32, 5, 5), (36, 16, 3, 1), {"groups": 2, "padding": 1}),
        ((1, 4, 6, 6), (4, 1, 3, 3), {"groups": 4, "dilation": 2}),
        ((3, 16, 1, 1), (70, 16, 1, 1), {}),
    ],
)
def test_conv2d_matches_torch(device, layout, image, filters, options):
    x, weight = (
        torch.randn(shape, device=device).half().to(memory_format=layout) for shape in (image, filters)
    )
    result = conv2d(x, weight, **options, kernel=conv_heuristics(top_k=1)(implicit_gemm))
    expected = torch.nn.functional.conv2d(x.double(), weight.double(), **options)
    torch.testing.assert_close(result, expected.half(), rtol=2e-3, atol=2e-3)
    assert result.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("filters", "options", "message"),
    [
        ((4, 3, 1, 1), {}, "do not fit"),
        ((4, 4, 1, 1), {"stride": 0}, "stride"),
        ((4, 4, 3, 3), {"dilation": 3}, "larger than the padded input"),
    ],
)
def test_conv2d_refuses(filters, options, message):
    with pytest.raises(ValueError, match=message):
        conv2d(torch.ones(1, 4, 5, 5), torch.ones(filters), **options)
