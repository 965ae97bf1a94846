import ctypes
import json
import re

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.core.records import Failure, FailureKind, Trial, Tuning
from cachetune.store import manage, open_store
from cachetune.tools.cli.main import main
from cachetune.tools.observe.inspection import resources
from tests.store import samples

META = {"signature": {"x": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}}


@triton.jit
def softened(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n, 0.0)
    tl.store(out + offsets, values / tl.sum(values * values), offsets < n)


CONFIGS = [
    triton.Config({"BLOCK": 128}),
    triton.Config({"BLOCK": 8192}),
    triton.Config({"BLOCK": 8192}, maxnreg=32),
]


@pytest.fixture
def inspect(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        assert main(["inspect", *words]) == code
        return capsys.readouterr()[bool(code)]

    return run


@pytest.fixture(scope="module")
def compiled_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    with cachetune.configure(dir=folder):
        cachetune.cached_autotune(CONFIGS, META)(softened).precompile(90)
    return folder


@pytest.fixture
def compiled(compiled_store, monkeypatch):
    monkeypatch.setenv("CACHETUNE_DIR", str(compiled_store))


@pytest.mark.parametrize(
    ("stage", "mark"),
    [
        ("ttir", "tt.load"),
        ("ttgir", "#ttg.blocked"),
        ("llir", "define "),
        ("ptx", "ld.global"),
        ("sass", "LDG"),
    ],
)
def test_each_stage_and_its_diff(compiled, inspect, stage, mark):
    assert mark in inspect("softened", "BLOCK=128", "--stage", stage)
    diff = inspect("softened", "BLOCK=128", "maxnreg=32", "--stage", stage)
    assert re.search(r"^-[^-]", diff, re.MULTILINE) and re.search(r"^\+[^+]", diff, re.MULTILINE)
    assert not re.search(r"loc\(|!dbg|\.loc\s|/\*0", diff)
    assert inspect("softened", "BLOCK=128", "BLOCK=128", "--stage", stage) == ""


def test_resources_and_options(compiled, inspect):
    free, capped = json.loads(inspect("soft*", "BLOCK=8192,maxnreg=None", "maxnreg=32", "--json"))
    assert free["resources"]["registers"] > 64 and free["resources"]["limited_by"] == "registers"
    assert (capped["resources"]["registers"], capped["resources"]["occupancy"]) == (32, 1.0)
    assert capped["resources"]["spills"] > free["resources"]["spills"]
    assert capped["resources"]["shared_bytes"] > 0
    from triton.backends.nvidia.compiler import CUDAOptions

    assert capped["options"].keys() == vars(CUDAOptions()).keys()
    text = inspect("softened", capped["id"][:6])
    assert re.search(r"occupancy +100%", text) and re.search(r"enable_fp_fusion +True", text)


def test_a_comparison_shows_only_the_options_that_differ(compiled, inspect):
    text = inspect("softened", "BLOCK=8192, num_warps=4, num_stages=3", "maxnreg=32")
    assert re.search(r"maxnreg +None +-> +32", text) and re.search(r"registers +\d+ +-> +32", text)
    assert "enable_fp_fusion" not in text


def test_bad_requests_say_what_is_wrong(compiled, inspect):
    assert "no kernel in" in inspect("missing", code=1)
    assert "no stored config fits 'BLOCK=12'" in inspect("softened", "BLOCK=12", code=1)
    assert "2 stored configs fit" in inspect("softened", "BLOCK=8192", code=1)
    assert "has no amdgcn: it has source, ttir" in inspect(
        "softened", "BLOCK=128", "--stage", "amdgcn", code=1
    )


def test_a_bundle_of_winners_has_sass_but_no_ir(compiled_store, inspect):
    binary = next(manage.list_entries(samples.make_store(compiled_store))).record
    open_store().put_binary(binary, b"")
    assert "LDG" in inspect("softened", "--stage", "sass")
    assert "none of its stages" in inspect("softened", "--stage", "ptx", code=1)


def test_an_amd_binary(inspect):
    cachetune.cached_autotune(CONFIGS[:1], META)(softened).precompile("gfx942")
    [found] = json.loads(inspect("softened", "gfx942", "--json"))
    assert found["resources"]["registers"] > 0 and found["resources"]["waves_per_simd"] > 0
    assert "s_endpgm" in inspect("softened", "--stage", "amdgcn")


def test_winners_are_picked_by_key_value(simulated, inspect):
    simulated.compiles, simulated.executes = True, False
    kernel = cachetune.autotune([triton.Config({"BLOCK": b}) for b in (128, 256)], key=["n"])(softened)
    for n in (128, 256):
        simulated.cost = lambda settings, n=n: 0.001 if settings["BLOCK"] == n else 0.002
        kernel[(1,)](torch.ones(n), torch.ones(n), n)
    assert inspect("softened").count("won 1") == 2
    assert "2 stored configs fit" in inspect("softened", "winner", code=1)
    assert "tensor<256xf32>" in inspect("softened", "winner,n=256", "--stage", "ttir")
    assert re.search(
        r"n=128 +1.00 us \(winner\) +-> +2.00 us", inspect("softened", "winner,n=128", "BLOCK=256")
    )


def test_stored_text_cannot_steer_the_terminal(inspect):
    trials = (
        Trial("A='\x1b[2J'", {}, 1.0),
        Trial("A=2", {}, failure=Failure(FailureKind.COMPILE, "one\n\x1b]0;two")),
    )
    open_store().put_tuning(Tuning(samples.winner_key(), trials[0].config, trials, {}, 0.0))
    shown = inspect("add") + inspect("add", "winner", "A=2")
    assert "\x1b" not in shown and r"\x1b[2J" in shown and r"\x1b]0;two" in shown


def test_a_binary_that_the_tools_refuse_still_shows_the_rest(inspect):
    samples.fill(open_store())
    [found] = json.loads(inspect("add", "winner", "--json"))
    assert found["resources"] == {"shared_bytes": 0} and found["searches"][0]["ms"] == 0.5
    assert "nvdisasm cannot read the binary" in inspect("add", "--stage", "sass", code=1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((90, 4, 32, 0), (16, 1.0, "threads")),
        ((90, 1, 16, 0), (32, 0.5, "blocks")),
        ((90, 8, 168, 0), (1, 0.125, "registers")),
        ((90, 1, 168, 0), (12, 0.1875, "registers")),
        ((90, 4, 32, 114 * 1024), (1, 0.0625, "shared memory")),
        ((90, 4, 32, 113 * 1024), (2, 0.125, "shared memory")),
        ((86, 2, 32, 0), (16, 2 / 3, "blocks")),
        ((100, 4, 32, 0, 256), (2, 0.125, "tensor memory")),
        ((90, 64, 16, 0), (0, 0.0, "threads")),
    ],
)
def test_occupancy(arguments, expected):
    assert resources.occupancy(*arguments) == resources.Occupancy(*expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"BLOCK": 128, "num_warps": 1},
        {"BLOCK": 8192, "num_warps": 4},
        {"BLOCK": 8192, "num_warps": 4, "maxnreg": 32},
    ],
)
def test_resources_agree_with_the_driver(options):
    x = torch.ones(8192, device="cuda")
    kernel = softened[(1,)](x, torch.empty_like(x), 8191, **options)
    blocks, metadata = ctypes.c_int(), kernel.metadata
    status = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor(
        ctypes.byref(blocks),
        ctypes.c_void_p(kernel.function),
        32 * metadata.num_warps,
        ctypes.c_size_t(metadata.shared),
    )
    found = resources.of_cubin(kernel.asm["cubin"], metadata._asdict())
    assert status == 0
    assert (found["registers"], found["spills"]) == (kernel.n_regs, kernel.n_spills)
    assert found["blocks_per_sm"] == blocks.value
